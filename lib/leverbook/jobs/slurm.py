"""SLURM's commands, and what their answers mean."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from leverbook.errors import InputError
from leverbook.text.durations import seconds
from leverbook.text.hosts import expand_hosts

COMMAND_SECONDS = 120
TERMINAL_STATES = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "DEADLINE", "OUT_OF_MEMORY"}
TERMINAL_STATES |= {"NODE_FAIL", "BOOT_FAIL", "PREEMPTED", "REVOKED", "SPECIAL_EXIT"}
# The controller says that it has no such job, and accounting does not have it either.
GONE = "GONE"
# Nobody answered.
UNKNOWN = "UNKNOWN"
_UNUSABLE_NODE = re.compile(r"down|drain|fail|future|inval|unknown|.*\*")
_NO_ANSWER = re.compile(r"timed out|Unable to contact|Zero Bytes|Communication|try again", re.I)


@dataclass(frozen=True)
class JobStatus:
    state: str
    job_id: str | None = None
    nodes: list[str] = field(default_factory=list)
    reason: str = ""
    failed_nodes: list[str] = field(default_factory=list)

    @property
    def has_ended(self) -> bool:
        return self.state in TERMINAL_STATES


@dataclass(frozen=True)
class Node:
    name: str
    partition: str
    is_default: bool
    partition_is_up: bool
    limit_s: float | None
    state: str
    cpus: int | None
    gpus: int
    reason: str

    @property
    def is_usable(self) -> bool:
        return not _UNUSABLE_NODE.match(self.state)


class Rejected(Exception):
    """sbatch refused the job, so it certainly does not exist."""


def submit(
    flags: Sequence[str], script: Path, env: dict[str, str]
) -> tuple[str | None, str | None] | None:
    """Return the job's id and cluster, as far as sbatch gave them; None if there may be no job."""
    done = _call(["sbatch", "--parsable", *flags, str(script)], env, script.parent)
    if found := parse_submission(done.stdout):
        return found
    if done.returncode == 0:
        return None, None
    if done.returncode > 0 and not _NO_ANSWER.search(done.stderr):
        raise Rejected(done.stderr.strip() or f"sbatch ended with {done.returncode}")
    return None


def parse_submission(text: str) -> tuple[str, str | None] | None:
    # Sites print their own lines around the id.
    ids = re.findall(r"^(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?\s*$", text, re.M)
    return (ids[-1][0], ids[-1][1] or None) if ids else None


def status(name: str, job_id: str | None, cluster: str | None = None) -> JobStatus:
    """Ask the controller, then accounting, then the completion log. `name` is unique to the job."""
    where = [f"--clusters={cluster}"] if cluster else []
    which = [f"--jobs={job_id}"] if job_id else [f"--name={name}"]
    queue = _call(["squeue", "-h", "--states=all", "-o", "%i|%j|%T|%N|%r", *which, *where])
    queued = parse_status(queue.stdout, name)
    # COMPLETING hides how a job ended, for as long as a dead node does not answer.
    if queued and queued.state != "COMPLETING":
        return queued
    columns = ["-n", "-P", "-o", "JobID,JobName,State,NodeList", *which, *where]
    since = [] if job_id else ["--starttime=now-7days"]
    for source in ["-X"] if queued else ["-X", "-c"]:
        recorded = parse_status(_call(["sacct", source, *columns, *since]).stdout, name)
        # Accounting lags, so only its word that the job has ended counts.
        if recorded and recorded.has_ended:
            return recorded
    is_absent = queue.returncode == 0 or "Invalid job id" in queue.stderr
    return queued or JobStatus(GONE if is_absent else UNKNOWN, job_id, reason=queue.stderr.strip())


def parse_status(text: str, name: str) -> JobStatus | None:
    for line in reversed(text.splitlines()):
        job_id, *fields = line.strip().split("|", 4)
        if len(fields) >= 3 and fields[0] == name and fields[1]:
            state, nodes = fields[1].split()[0].rstrip("+"), fields[2]
            hosts = [] if nodes in ("None assigned", "(null)") else expand_hosts([nodes])
            return JobStatus(state, job_id, hosts, "".join(fields[3:]))
    return None


def cancel(name: str, cluster: str | None = None) -> bool:
    """Cancel by the job's unique name, which is known even when its id is not."""
    where = [f"--clusters={cluster}"] if cluster else []
    return _call(["scancel", f"--name={name}", *where]).returncode == 0


def terminate_step(step_id: str) -> bool:
    """Send SIGTERM to the tasks of a step. srun would send SIGKILL, were it terminated itself."""
    return _call(["scancel", "--signal=TERM", step_id]).returncode == 0


def nodes(cluster: str | None = None) -> list[Node]:
    """Return each node once for each partition that it is in."""
    where = [f"--clusters={cluster}"] if cluster else []
    done = _call(["sinfo", "--all", "-N", "-h", "-o", "%N|%P|%a|%l|%T|%c|%G|%E", *where])
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or ["no answer"])[-1]
        raise InputError(
            f"SLURM cannot be reached ({reason}); run this on a login node, or leave out --site."
        )
    return parse_nodes(done.stdout)


def release() -> tuple[int, ...]:
    """Return the year and month of the SLURM on PATH, or nothing if there is none."""
    found = re.search(r"(\d+)\.(\d+)", _call(["srun", "--version"]).stdout)
    return tuple(map(int, found.groups())) if found else ()


def down_nodes(hosts: Sequence[str]) -> list[str]:
    try:
        down = {node.name for node in nodes() if not node.is_usable}
    except InputError:
        return []
    return [host for host in hosts if host in down]


def parse_nodes(text: str) -> list[Node]:
    rows = (line.split("|", 7) for line in text.splitlines() if line.count("|") >= 7)
    return [
        Node(
            name=name,
            partition=partition.rstrip("*"),
            is_default=partition.endswith("*"),
            partition_is_up=availability == "up",
            limit_s=seconds(limit),
            state=state,
            cpus=int(cpus) if cpus.isdigit() else None,
            gpus=sum(map(int, re.findall(r"\bgpu(?::[^:,()]+)?:(\d+)(?![\w:])", gres))),
            reason="" if reason == "none" else reason,
        )
        for name, partition, availability, limit, state, cpus, gres, reason in rows
    ]


def _call(
    argv: list[str], env: dict[str, str] | None = None, cwd: Path | None = None
) -> subprocess.CompletedProcess[str]:
    # The user's own defaults for these commands would filter or reshape the answers.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SINFO_"))}
    try:
        return subprocess.run(
            argv,
            env=env or inherited,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=COMMAND_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(argv, 1, "", f"{argv[0]} timed out")
    except OSError as error:
        return subprocess.CompletedProcess(argv, 127, "", f"{argv[0]}: {error.strerror}")
