"""Why a run failed, and whose fault that is."""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leverbook.jobs.slurm import JobStatus
from leverbook.onnode.container import CONTAINER_SETUP_FAILED
from leverbook.onnode.inject import OUR_FAULT
from leverbook.onnode.records import scrub
from leverbook.runs import Blame, Failure, first_error, ran_hook, scan_logs
from leverbook.text.durations import clock, seconds
from leverbook.text.hosts import collect_hosts

if TYPE_CHECKING:
    from leverbook.runs import Run

TAIL_BYTES = 1 << 16
EXCERPT_LINES = 40
_KILLED_FOR_MEMORY = re.compile(r"oom[-_]kill|Out Of Memory")
# What the other ranks say when one has died, and what torchrun adds.
_ECHO = re.compile(r"Connection (closed|reset) by|remote process exited|Broken pipe|^=+$")
# What the logs' cause means for a run. Any other is an error of the workload.
_BY_CAUSE: dict[str, tuple[Blame, str]] = {
    "gpu_out_of_memory": ("workload", "out_of_memory"),
    "host_out_of_memory": ("workload", "out_of_memory"),
    "hardware": ("node", "node_failure"),
    "network": ("node", "network"),
}
# What the profiler says as it starts and stops.
_PROFILER_LINE = re.compile(r"^(USDT|STAGE):.*\n?", re.M)
_BY_STATE: dict[str, tuple[Blame, str, str]] = {
    "CANCELLED": ("scheduler", "cancelled", "The job was cancelled from outside."),
    "TIMEOUT": ("scheduler", "time_limit", "The job reached its time limit; raise `time`."),
    "DEADLINE": ("scheduler", "time_limit", "The job could not end before its deadline."),
    "PREEMPTED": ("scheduler", "preempted", "The job was preempted."),
    "REVOKED": ("scheduler", "cancelled", "The job was revoked by its federation."),
    "NODE_FAIL": ("node", "node_failure", "A node failed under the job."),
    "BOOT_FAIL": ("node", "node_failure", "A node of the job failed to boot."),
    "OUT_OF_MEMORY": ("workload", "out_of_memory", "The job ran out of host memory."),
}


INTERRUPTED = Failure("scheduler", "interrupted", "You interrupted it, and the job was cancelled.")


def tail(path: Path, lines: int | None = None) -> str:
    """Return the end of a log, with each progress bar as it was last drawn and no secret."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - TAIL_BYTES))
            text = file.read().decode(errors="replace")
    except OSError:
        return ""
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", scrub(_PROFILER_LINE.sub("", text)))
    kept = [line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip().split("\n")]
    return "\n".join(kept[-lines:] if lines else kept)


def by_state(status: JobStatus, log: str) -> Failure | None:
    """Return what the scheduler's word on a job explains, if anything."""
    if status.state not in _BY_STATE:
        return None
    blame, cause, message = _BY_STATE[status.state]
    nodes = status.failed_nodes or sorted(set(re.findall(r"Node failure on ([\w.-]+)", log)))
    if blame == "node" and nodes:
        return Failure(blame, cause, f"{collect_hosts(nodes)} failed under the job.", nodes, log)
    return Failure(blame, cause, message, excerpt=log)


def judge(run: Run, outcome: Mapping[str, Any], status: JobStatus) -> tuple[str, Failure | None]:
    """Return the state and failure of a run that its job began."""
    ending = outcome.get("ending")
    launcher_log = tail(run.folder / "logs" / "launcher.log", EXCERPT_LINES)
    if ending == "time_limit":
        limit = clock(seconds(run.manifest["workload"]["time"]) or 0)
        message = f"The run reached its time limit of {limit}; raise `time`, or set `steps`."
        return "TIMEOUT", Failure("workload", "time_limit", message)
    if ending == "cancelled":
        return "CANCELLED", INTERRUPTED
    if failure := _reported(run, outcome):
        return "FAILED", failure
    if ending == "exited" and (not outcome["exit_code"] or run.was_stopped):
        failure = _unhooked(run)
        return "FAILED" if failure else "COMPLETED", failure
    job_log = tail(Path(outcome["attempt"], "job.log"), EXCERPT_LINES)
    if failure := by_state(status, f"{job_log}\n{launcher_log}".strip()):
        return status.state, failure
    if _KILLED_FOR_MEMORY.search(launcher_log):
        return "OUT_OF_MEMORY", by_state(JobStatus("OUT_OF_MEMORY"), launcher_log)
    if refusal := re.search(r"Unable to create step for job \S+ (.*)", launcher_log):
        message = (
            f"SLURM would not start the ranks in this allocation ({refusal[1]}); compare what it "
            "holds with `ranks_per_node` and the site's `cpus_per_rank`."
        )
        return "FAILED", Failure("site", "setup", message, excerpt=launcher_log)
    if ending == "stalled":
        return "FAILED", _stalled(run)
    if ending == "exited":
        return "FAILED", _crashed(run, outcome["exit_code"], launcher_log)
    if ending == "unprepared":
        silent = outcome["silent"]
        message = f"Nothing could be started on {collect_hosts(silent)}."
        if len(silent) < len(outcome["nodes"]):
            return "FAILED", Failure("node", "node_failure", message, silent, launcher_log)
        return "FAILED", Failure("site", "setup", message, excerpt=launcher_log)
    message = "The job ended in the middle of the run, and left no word why."
    return "FAILED", Failure("scheduler", "lost", message, excerpt=job_log)


def _reported(run: Run, outcome: Mapping[str, Any]) -> Failure | None:
    """Return a failure that our own code in the job wrote down."""
    if outcome.get("ending") == "fault":
        message = "Leverbook's own process in the job failed."
        return Failure("instrumentation", "fault", message, excerpt=outcome["detail"])
    for said in (message for message in outcome["messages"] if "failure" in message):
        host, detail = said["host"], said["detail"]
        if said["failure"] == "refused":
            return Failure("refused", "refused", detail)
        if said["failure"] == "node_files":
            return Failure("node", "node_failure", f"{host} cannot use its files: {detail}", [host])
        message = f"On {host}, {said['name']} could not start: {detail}"
        return Failure("instrumentation", "companion", message)
    for journal in run.journals:
        if event := journal.last("failure"):
            return _rank_failure(journal.rank, event["cause"], scrub(event["detail"]))
    return None


def _rank_failure(rank: int, cause: str, detail: str) -> Failure:
    first, last = detail.splitlines()[0], detail.strip().splitlines()[-1]
    if cause == "hook":
        return Failure("workload", cause, f"The hook {first} failed: {last}", excerpt=detail)
    if cause == "no_gpu":
        message = (
            f"Rank {rank} was training on the CPU ({detail}). Check the PyTorch build, the driver "
            "and LD_LIBRARY_PATH, or set `device: cpu`."
        )
        return Failure("workload", cause, message)
    if cause == "not_started":
        message = f"Rank {rank} could not be started ({detail}); check the site's `setup`."
        return Failure("site", "setup", message)
    return Failure("instrumentation", "fault", f"The step timer failed: {last}", excerpt=detail)


def _unhooked(run: Run) -> Failure | None:
    for hook in run.manifest["workload"]["hooks"]:
        for journal in run.journals:
            if not ran_hook(journal, hook):
                message = (
                    f"Rank {journal.rank} never ran the hook {hook}. The command must start "
                    "Python without -I, -E or -S, and keep PYTHONPATH."
                )
                return Failure("instrumentation", "hook", message)
    return None


def _stalled(run: Run) -> Failure:
    dumps = sorted(run.folder.glob("stacks/*.txt"), key=lambda path: (len(path.name), path.name))
    wait = clock(seconds(run.manifest["workload"]["stall_time"]) or 0)
    message = f"No rank took a step or printed for {wait}, so the run was ended. " + (
        "Each rank's stack is in stacks/." if dumps else "No rank's Python could be asked why."
    )
    excerpt = "\n\n".join(f"== {path.stem} ==\n{tail(path).strip()[:4000]}" for path in dumps[:4])
    return Failure("workload", "stalled", message, excerpt=excerpt)


def _crashed(run: Run, exit_code: int, launcher_log: str) -> Failure:
    # Under torchrun, a node's ranks share a log.
    who = "Rank {}" if len(run.logs) >= run.world_size else "A rank in rank-{}.log"
    texts = {who.format(path.stem.removeprefix("rank-")): tail(path) for path in run.logs}
    if not texts:
        message = "The ranks could not be started; check the site's `mpi` and binding."
        return Failure("site", "setup", message, excerpt=launcher_log)
    for text in texts.values():
        if OUR_FAULT in text:
            return _rank_failure(0, "instrumentation", text.partition(OUR_FAULT)[2].strip())
        is_fatal = exit_code == 255 and re.search("^FATAL: ", text, re.M)
        if is_fatal or CONTAINER_SETUP_FAILED in text:
            message = "The container did not start; check the site's `container`."
            return Failure("site", "setup", message, excerpt=text[-3000:])
    if failure := _logged(run):
        return failure
    message, log = _describe_exit(exit_code), run.logs[0]
    for path, (rank, text) in zip(run.logs, texts.items(), strict=True):
        if (last := text.rpartition("\n")[2].strip()) and not _ECHO.search(last):
            message, log = f"{message} {rank} last printed: {last[:300]}", path
            break
    excerpt = f"{tail(log, EXCERPT_LINES)}\n{launcher_log}".strip()
    return Failure("workload", "error", message, excerpt=excerpt)


def _logged(run: Run) -> Failure | None:
    """Return the first real error in the ranks' logs and srun's."""
    hosts = {j.rank: j.seen["host"] for j in run.journals if j.seen.get("host")}
    scan = scan_logs([*run.logs, *run.folder.glob("logs/launcher.log")])
    # On one node, its name says nothing, unless the node itself is at fault.
    found = first_error(scan, run.world_size, hosts)
    if found.cause not in ("hardware", "network") and len(set(hosts.values())) == 1:
        found = first_error(scan, run.world_size)
    if found.basis in ("nothing", "finished", "echo", "exit", "cancelled"):
        return None
    blame, cause = _BY_CAUSE.get(found.cause, ("workload", "error"))
    message = found.message.removesuffix(".") + "."
    if found.where and str(found.where) not in message:
        message += f" The line is {found.where}."
    if found.cause != "script_error" or "`setup`" in found.remedy:
        message += f" {found.remedy}"
    return Failure(blame, cause, scrub(message), found.suspect_hosts, scrub(found.excerpt[-6000:]))


def _describe_exit(code: int) -> str:
    if code - 128 == signal.SIGKILL:
        return "The workload was killed (SIGKILL), most often for lack of host memory."
    if code - 128 in signal.valid_signals():
        return f"The workload ended with exit code {code} ({signal.strsignal(code - 128)})."
    return f"The workload ended with exit code {code}."
