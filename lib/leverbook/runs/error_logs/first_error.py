"""Weigh what the logs hold. The kind of evidence counts first, since outputs are buffered."""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping
from dataclasses import replace

from leverbook.runs.error_logs import patterns
from leverbook.runs.error_logs.scan import VICTIM_KINDS, Event, LogScan
from leverbook.runs.error_logs.timeouts import RECORD_NEXT_TIME, SAME_CALLS, explain_timeouts
from leverbook.runs.finding import Cause, Finding, minority, name_ranks, sentence, user_frame

MAX_RANKS = 1 << 20
_STOPS = ("time_limit", "preempted", "cancelled")
_ERRORS = (
    "hardware",
    "gpu_out_of_memory",
    "host_out_of_memory",
    "exception",
    "gpu_fault",
    "abort",
)
_GPU_ERROR = re.compile(r"(CUDA|HIP|NCCL|cuDNN) error|CUBLAS|AcceleratorError", re.I)
# For an error of a rank's own: the first row that matches its text gives the remedy.
_REMEDIES = [
    (r"^ModuleNotFoundError", "Activate the script's environment first, or in the site's `setup`."),
    (
        r"Duplicate GPU|invalid device ordinal",
        "Give each rank a GPU of its own: compare the GPUs that a task sees with its LOCAL_RANK.",
    ),
    (
        r"busy or unavailable|No (CUDA|HIP) GPUs|no (CUDA|ROCm)-capable|driver initialization",
        "Check that the job asks for GPUs. If it does, test the node: leverbook fingerprint "
        "--health.",
    ),
    (r"shared memory|/dev/shm|</torch_", "Enlarge /dev/shm, or use fewer loader workers."),
    (r"\[Errno (28|122)\]", "Free space or quota where the job writes."),
    (
        r"\[Errno (5|107|108|116)\]",
        "The file system failed, not the script. Submit the job again, and tell the cluster's "
        "administrator.",
    ),
    (r"EADDRINUSE|[Aa]ddress already in use", "Choose a MASTER_PORT that no other job uses."),
    (
        rf"{_GPU_ERROR.pattern}|HSA_STATUS|access fault",
        "A kernel failed, most often on an index out of range, and the line shown may be a later "
        "one. Run with CUDA_LAUNCH_BLOCKING=1 (AMD_SERIALIZE_KERNEL=3 on ROCm).",
    ),
    (r"", "Fix the error in the script or its input."),
]
_SIGNALS = {signal.strsignal(number): -number for number in range(1, 32)}
_TELL_ADMINISTRATOR = "Keep the job off that node, and tell the cluster's administrator."
LESS_HOST_MEMORY = "Ask for more memory (--mem), or use fewer loader workers and smaller caches."
CHECK_KILLER = (
    "Most often it is the kernel, for lack of host memory: compare MaxRSS with ReqMem in sacct, "
    "or look for oom-kill in the node's dmesg."
)
_STOPPED: dict[str, tuple[Cause, str, str]] = {
    "time_limit": (
        "time_limit",
        "The job reached its time limit.",
        "Ask for more time, or save checkpoints and resume from them.",
    ),
    "preempted": (
        "preempted",
        "The scheduler preempted the job.",
        "Submit it again, with checkpoints and --requeue, or to a queue that is not preempted.",
    ),
    "cancelled": (
        "unknown",
        "The job was cancelled, and the log does not say by whom or why.",
        "sacct -j JOB -o State%30 shows who cancelled it.",
    ),
}


def stopped_by_scheduler(kind: str, excerpt: str = "") -> Finding:
    """`kind` is `time_limit`, `preempted` or `cancelled`."""
    cause, message, remedy = _STOPPED[kind]
    return Finding(cause, message, remedy=remedy, excerpt=excerpt, basis=kind)


def first_error(
    scan: LogScan,
    world_size: int = 0,
    hosts: Mapping[int, str] | None = None,
    was_stopped: bool = False,
) -> Finding:
    """Return the failure that the others followed from.

    `hosts` gives each rank's node. `was_stopped` says that the job was ended from outside.
    """
    logs = _Logs(scan, world_size, hosts or {}, was_stopped)
    for rule in (
        logs.hardware,
        logs.killed_for_memory,
        logs.own_error,
        logs.mismatch,
        logs.silent_death,
        logs.network,
        logs.timeouts,
        logs.scheduler,
        logs.only_echoes,
    ):
        if finding := rule():
            return finding
    if logs.has_finished or any(map(patterns.CLEAN_EXIT.search, scan.tails.values())):
        return Finding("none", "The log shows a job that ended normally.", basis="finished")
    message = "The log holds no error that Leverbook knows, and no sign that the job finished."
    remedy = "Give the job's standard error and SLURM's own output too. " + RECORD_NEXT_TIME
    tail = next(iter(scan.tails.values()), "").splitlines()[-15:]
    return Finding("unknown", message, remedy=remedy, excerpt="\n".join(tail), basis="nothing")


def hosts_of_ranks(scan: LogScan) -> dict[int, str]:
    """Return the node of each rank that the logs place."""
    events = [*scan.events, *_task_exits(scan)]
    return {e.rank: e.host for e in events if e.rank is not None and e.host}


def _task_exits(scan: LogScan) -> list[Event]:
    """Turn each of srun's reports into an exit for every task in it."""
    exits: list[Event] = []
    for event in (event for event in scan.events if event.kind == "task_exit"):
        how = event.fields.get("how", "").replace(" (core dumped)", "")
        code = re.fullmatch(r"Exited with exit code (\d{1,3})", how)
        fields = {"how": how, "code": code[1] if code else str(_SIGNALS.get(how, -signal.SIGKILL))}
        for first, last in re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", event.fields["tasks"]):
            for task in range(int(first), int(last or first) + 1)[: MAX_RANKS - len(exits)]:
                rank = task if scan.tasks_are_ranks else None
                exits.append(replace(event, kind="exit", rank=rank, fields=fields))
    return exits


def _ranks(events: list[Event]) -> list[int]:
    return sorted({event.rank for event in events if event.rank is not None})


def _is_from_collective(event: Event) -> bool:
    return any("distributed_c10d" in frame.file for frame in event.frames[:1])


def _is_same_error(one: Event, other: Event) -> bool:
    """Whether both come from one line of code, or differ only in their numbers."""
    if one.frames and one.frames[:1] == other.frames[:1]:
        return one.text.partition(":")[0] == other.text.partition(":")[0]
    texts = (event.fields.get("error", event.text) for event in (one, other))
    return len({re.sub(r"\w*\d\w*", "", text)[:60] for text in texts}) == 1


class _Logs:
    def __init__(
        self, scan: LogScan, world_size: int, hosts: Mapping[int, str], was_stopped: bool
    ) -> None:
        self.was_stopped = was_stopped
        self.scan, self.hosts = scan, {**hosts_of_ranks(scan), **hosts}
        self.has_finished = any(map(patterns.TRAINING_ENDED.search, scan.tails.values()))
        order = {log: index for index, log in enumerate(scan.tails)}
        events = sorted([*scan.events, *_task_exits(scan)], key=lambda e: (order[e.log], e.line))
        stated = [int(e.fields["size"]) for e in events if e.kind == "world_size"]
        self.world_size = max(world_size, *stated, *(rank + 1 for rank in _ranks(events)), 0)
        self.is_size_stated = self.world_size in (world_size, *stated)
        self.events = self._before_the_stop(self._last_attempt(events))
        self.victims = set(_ranks(self.of(*VICTIM_KINDS)))
        closed = {event.fields["pid"] for event in self.of("closing")}
        self.exits = [
            event
            for event in self.of("exit")
            if int(event.fields["code"]) not in (0, -signal.SIGTERM, 128 + signal.SIGTERM)
            and event.fields.get("pid") not in closed
        ]
        self.errors = self._fatal(self.of(*_ERRORS))

    def of(self, *kinds: str) -> list[Event]:
        return [event for event in self.events if event.kind in kinds]

    def _was_outlived(self, event: Event) -> bool:
        return self.scan.last_progress.get(event.log, 0) > event.line

    def _last_attempt(self, events: list[Event]) -> list[Event]:
        """A requeued or restarted job adds to its log. Only its last start counts."""
        ends = (*_STOPS, "node_failure", "exit")
        ended = {e.log for e in events if e.kind in ends and self._was_outlived(e)}
        later = (*_STOPS, *_ERRORS, "timeout", "oom_kill", "node_failure", "network")
        went_on = {e.log for e in events if e.kind in later and not self._was_outlived(e)}
        restarted = ended if self.has_finished else ended & went_on
        return [e for e in events if e.log not in restarted or not self._was_outlived(e)]

    def _before_the_stop(self, events: list[Event]) -> list[Event]:
        """Whatever follows the scheduler's signal is a consequence of it."""
        failed, stopped, kept = set(), set(), []
        for event in events:
            if event.kind in ("exit", "oom_kill") and event.log not in stopped:
                failed.add(event.log)
            is_own_doing = event.kind == "cancelled" and event.log in failed
            if event.kind in _STOPS and not is_own_doing:
                stopped.add(event.log)
            if event.log not in stopped or event.kind in (*_STOPS, "node_failure", "oom_kill"):
                kept.append(event)
        return kept

    def _fatal(self, errors: list[Event]) -> list[Event]:
        """Leave out the errors that the script caught, printed and trained on from."""
        if final := [error for error in errors if not self._was_outlived(error)]:
            is_bare = not any(error.lines or error.kind == "abort" for error in final)
            return [] if is_bare and self.has_finished and not self.exits else final
        # Other ranks' buffered lines can follow a fatal error, so it takes more to clear one.
        if not (self.exits or self.of(*VICTIM_KINDS)):
            is_explained = self.has_finished or self.was_stopped or self.of(*_STOPS, "node_failure")
            return [] if is_explained else [error for error in errors if error.lines]
        dead = _ranks(self.exits)
        return [
            error
            for error in errors
            if error.lines
            and error.rank not in self.victims
            and (error.rank in dead or not (dead or self.of("timeout")) or self._is_late(error))
        ]

    def _is_late(self, error: Event) -> bool:
        if error.rank is None:
            return not self.of("timeout") and all(e.fields["code"] == "1" for e in self.exits)
        return bool(self.of("timeout")) and len(self.victims) == self.world_size - 1

    def _first_to_exit(self) -> list[Event]:
        """Return the exits of ranks that were not just following another's failure."""
        own = [e for e in self.exits if e.rank is not None and e.rank not in self.victims]
        # srun reports in order, and goes on to kill the rest. torchrun's order says nothing.
        return [e for e in own if "how" not in e.fields or e.line == own[0].line]

    def _blamed(self, events: list[Event]) -> list[int]:
        alone = _ranks(self._first_to_exit())
        return _ranks(events) or (alone if len(alone) == 1 else [])

    def _finding(
        self, cause: Cause, what: str, events: list[Event], ranks: list[int], remedy: str
    ) -> Finding:
        first = next((event for event in events if event.frames), events[0])
        hosts = {self.hosts[rank] for rank in ranks if rank in self.hosts}
        hosts = hosts or {event.host for event in events if event.host}
        on = f" on {', '.join(sorted(hosts))}" if 0 < len(hosts) < 4 else ""
        message = sentence(f"{name_ranks(ranks, 'the job')}{on} {what}")
        suspects = sorted(hosts) if cause in ("hardware", "network") else []
        excerpt = "\n".join(first.lines or [first.text])
        where = user_frame(first.frames)
        return Finding(cause, message, ranks, where, remedy, excerpt, suspects, first.kind)

    def hardware(self) -> Finding | None:
        if failed := self.of("node_failure"):
            hosts = sorted({event.fields["host"] for event in failed if "host" in event.fields})
            message = f"{', '.join(hosts) or 'A node'} failed under the job."
            remedy = _TELL_ADMINISTRATOR if hosts else "sacct -j JOB -o FailedNode names the node."
            text = failed[0].text
            return Finding("hardware", message, [], None, remedy, text, hosts, "node_failure")
        own = [event for event in self.errors if event.kind == "hardware"]
        on_gpu = [event for event in self.errors if _GPU_ERROR.search(event.text)]
        # The kernel's log may be old, so it does not outweigh an error that is not the GPU's.
        has_failed = self.exits or self.of(*VICTIM_KINDS) or not self.has_finished
        reported = self.of("xid") if on_gpu or (has_failed and not self.errors) else []
        if not (own or reported):
            return None
        said = (own or reported)[0].text.strip()[:300]
        remedy = _TELL_ADMINISTRATOR
        if "GPU Hang" in said:
            remedy += " If it happens on other nodes too, a kernel is at fault and not the GPU."
        events = own or [*on_gpu, *reported]
        what = f"met a fault of its GPU: {said}"
        return self._finding("hardware", what, events, self._blamed(events), remedy)

    def killed_for_memory(self) -> Finding | None:
        named = [event for event in self.of("exit") if event.fields.get("how") == "Out Of Memory"]
        if not (events := [*self.of("oom_kill"), *named]):
            return None
        killed = [e for e in self.exits if int(e.fields["code"]) in (-9, 137) and e not in named]
        # srun may put every task of the node down as out of memory.
        ranks = _ranks(self.of("worker_killed")) or [
            rank for rank in _ranks(named) or _ranks(killed) if rank not in self.victims
        ]
        what = "ran out of host memory, and the kernel killed a process."
        finding = self._finding("host_out_of_memory", what, events, ranks, LESS_HOST_MEMORY)
        return replace(finding, basis="oom_kill")

    def own_error(self) -> Finding | None:
        for cause, device, remedy in (
            ("gpu_out_of_memory", "GPU", "Lower the batch size, or checkpoint activations."),
            ("host_out_of_memory", "host", LESS_HOST_MEMORY),
        ):
            if events := [event for event in self.errors if event.kind == cause]:
                what = f"ran out of {device} memory."
                return self._finding(cause, what, events, self._blamed(events), remedy)  # type: ignore[arg-type]
        if killed := self.of("worker_killed"):
            what = "lost a DataLoader worker to SIGKILL, and the log does not say who sent it."
            return self._finding("unknown", what, killed, self._blamed(killed), CHECK_KILLER)
        if not self.errors:
            return None
        # An error from inside a collective may be one more way to say that a peer died.
        first = min(self.errors, key=lambda event: (_is_from_collective(event), not event.lines))
        # Of a chain of exceptions, the last is the one that ended the rank.
        first = [
            event
            for event in self.errors
            if (event.log, event.rank, event.task, event.kind)
            == (first.log, first.rank, first.task, first.kind)
        ][-1]
        alike = [error for error in self.errors if _is_same_error(error, first)]
        said = first.fields.get("error", first.text)[:400]
        what = f"raised {said}" if first.lines else f"failed: {said}"
        remedy = next(text for pattern, text in _REMEDIES if re.search(pattern, first.text))
        return self._finding("script_error", what, [first, *alike], self._blamed(alike), remedy)

    def mismatch(self) -> Finding | None:
        if events := self.of("fingerprint"):
            calls = {e.rank: e.fields.get("call") for e in events if e.rank is not None}
            odd = minority(calls) if len(calls) > 2 else []
            events = [event for event in events if event.rank in odd] or events
            what = f"called another collective than its peers: {events[0].fields.get('call')}"
            return self._finding("collective_mismatch", what[:400], events, odd, SAME_CALLS)
        if events := self.of("other_model"):
            # Each rank holds the others to be wrong, so the one that complains proves nothing.
            what = f"built different models on its ranks: {events[0].fields['error'][:300]}"
            remedy = "Build the same model on every rank, with no collective before DDP wraps it."
            return self._finding("collective_mismatch", what, events, [], remedy)
        if not (events := self.of("received_size")):
            return None
        got, room = events[0].fields["got"], events[0].fields["room"]
        what = (
            f"had room for {room} bytes of a collective and was sent {got}. Its tensor is smaller "
            "than a peer's; the log does not show which of the two sizes is right."
        )
        ranks = self._blamed(events)
        # Several that were sent too much point to the sender, whom they do not name.
        ranks = ranks if len(ranks) == 1 else []
        finding = self._finding("collective_mismatch", what, events, ranks, SAME_CALLS)
        stacks = (e.frames for e in self.of("fatal_signal") if e.rank == events[0].rank)
        return replace(finding, where=user_frame(next(stacks, [])))

    def silent_death(self) -> Finding | None:
        """A rank that died with no exception, before any other gave up on it."""
        earlier: dict[object, int] = {}
        for event in self.of("timeout", "network", "stuck_watchdog"):
            earlier.setdefault(event.log, event.line)
        crashes = [
            event
            for event in self.of("fatal_signal")
            if event.rank not in self.victims
            and not (event.fields.get("signal") == "Aborted" and earlier)
        ]
        if crashes:
            what = f"crashed in native code ({crashes[0].fields.get('signal')})."
            remedy = "Look at the extension or library that this line calls."
            return self._finding("script_error", what, crashes, self._blamed(crashes), remedy)
        exits = [*self._first_to_exit(), *self.of("killed")]
        exits = [e for e in exits if e.line < earlier.get(e.log, e.line + 1)]
        if earlier:
            exits = [e for e in exits if e.fields.get("code") != str(-signal.SIGABRT)]
        if killed := [e for e in exits if int(e.fields.get("code", -9)) in (-9, 137)]:
            what = "was killed (SIGKILL), and the log does not say by whom."
            finding = self._finding("unknown", what, killed, _ranks(killed), CHECK_KILLER)
            return replace(finding, basis="killed")
        # An echo that names no rank may come from any of those that exited.
        if not exits or (len(exits) > 1 and any(e.rank is None for e in self.of("echo"))):
            return None
        code = int(exits[0].fields["code"])
        how = signal.strsignal(-code) if -code in signal.valid_signals() else f"exit code {code}"
        what = f"ended ({how}) with no Python exception."
        remedy = "Read that rank's last lines; PYTHONFAULTHANDLER=1 shows where a crash happens."
        exits = [event for event in exits if int(event.fields["code"]) == code]
        return self._finding("script_error", what, exits, _ranks(exits), remedy)

    def network(self) -> Finding | None:
        events = [e for e in self.of("network", "unreachable") if not self._was_outlived(e)]
        events = events or (self.of("network") if self.exits else [])
        # A rank that aborts on a time-out takes its links down with it.
        gave_up = {e.log: e.line for e in reversed(self.of("timeout")) if "seq" in e.fields}
        if not (events := [e for e in events if e.line < gave_up.get(e.log, e.line + 1)]):
            return None
        ranks = _ranks(events)
        is_link = events[0].kind == "network" and len(ranks) < 2
        what = f"lost its network, with no rank dead before it: {events[0].text[:300]}"
        remedy = (
            "The fault may be at either end of the link, or in a switch. Submit the job again, "
            "and give this line to the cluster's administrator."
        )
        finding = self._finding("network", what, events, ranks if is_link else [], remedy)
        return finding if is_link else replace(finding, suspect_hosts=[])

    def timeouts(self) -> Finding | None:
        if self.of("timeout", "absent"):
            return explain_timeouts(self.events, self.world_size, self.is_size_stated)
        if stuck := [event for event in self.of("stuck_watchdog") if not self._was_outlived(event)]:
            message = (
                f"NCCL's watchdog got stuck on {name_ranks(_ranks(stuck))}, in a call to the GPU's "
                "driver. That also happens to a rank that waits for another."
            )
            return Finding(
                "hang", message, [], None, RECORD_NEXT_TIME, stuck[0].text, [], "timeout"
            )
        return None

    def scheduler(self) -> Finding | None:
        for kind in _STOPS:
            # srun cancels a step itself, once one of its tasks has failed.
            if (events := self.of(kind)) and not (kind == "cancelled" and self.exits):
                return stopped_by_scheduler(kind, events[0].text)
        return None

    def only_echoes(self) -> Finding | None:
        echoes = [e for e in self.of("echo", "launcher") if e.lines or not self._was_outlived(e)]
        if not (events := [*echoes, *self.exits]) or (self.has_finished and not self.exits):
            return None
        message = "The job failed, and the log holds no error of a rank's own."
        if self.victims:
            message = f"{name_ranks(self.victims)} lost a peer, whose own error is not in the log."
        remedy = "Give the logs of every node, and SLURM's own output. " + RECORD_NEXT_TIME
        excerpt = "\n".join(events[0].lines or [events[0].text])
        return Finding("unknown", sentence(message), [], None, remedy, excerpt, basis="echo")
