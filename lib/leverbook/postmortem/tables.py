"""The state of the ranks, as tables."""

from __future__ import annotations

from collections import defaultdict

import pandas as pd

from leverbook.postmortem.evidence import Evidence
from leverbook.postmortem.flight_recorder import Call
from leverbook.postmortem.hangs import Hang, describe
from leverbook.postmortem.waits import Waits
from leverbook.runs import Finding, rank_list, user_frame

STATES = [
    "finished",
    "waiting",
    "other call",
    "never ended here",
    "never arrived",
    "no dump",
    "not recorded",
]
_LOGGED = {
    "echo": "lost a peer",
    "timeout": "timed out",
    "gpu_fault": "GPU fault",
    "received_size": "size mismatch",
    "other_model": "models differ",
    "fingerprint": "collectives differ",
    "task_exit": "exit",
    "xid": "driver error",
    "absent": "timed out",
    "gpu_out_of_memory": "out of GPU memory",
    "host_out_of_memory": "out of host memory",
    "oom_kill": "out of host memory",
}
# SLURM writes these into the output of whichever task comes first.
_OF_THE_JOB = ("cancelled", "time_limit", "preempted", "node_failure", "oom_kill")
_NOT_SHOWN = ("world_size", "closing", "torchrun", "status", "launcher", "spawned_error")


def call_grid(waits: Waits, hang: Hang | None, width: int = 12) -> pd.DataFrame:
    """Return the `state` of each rank in the last collectives of the group that is stuck.

    Ranks that are alike share their rows, under `ranks`.
    """
    columns = ["ranks", "collective", "state", "op"]
    if not (hang and (stuck := hang.call) and stuck.number is not None):
        return pd.DataFrame(columns=columns)
    numbers = range(max(1, stuck.number - width + 4), stuck.number + 4)
    newest = max(dump.issued.get(stuck.group, 0) for dump in waits.dumps.values())
    numbers = range(numbers.start, min(numbers.stop, newest + 1))
    is_mismatch = hang.finding.cause == "collective_mismatch"
    alike = defaultdict(list)
    for rank in sorted({*waits.members(stuck.group), *hang.finding.ranks}):
        is_odd = is_mismatch and rank in hang.finding.ranks
        alike[tuple(_cell(waits, rank, stuck, n, is_odd) for n in numbers)].append(rank)
    rows = [
        (rank_list(ranks, 4), number, *cell)
        for cells, ranks in alike.items()
        for number, cell in zip(numbers, cells, strict=True)
    ]
    return pd.DataFrame(rows, columns=columns)


def _cell(waits: Waits, rank: int, stuck: Call, number: int, is_odd: bool) -> tuple[str, str]:
    if not (dump := waits.dumps.get(rank)):
        return "no dump", ""
    call = next((c for c in dump.calls if c[:2] == (stuck.group, number)), None)
    if call is None:
        is_due = number >= (stuck.number or 0) and dump.issued.get(stuck.group, -1) < number
        is_past = number <= dump.passed.get(stuck.group, -1)
        return "never arrived" if is_due else "finished" if is_past else "not recorded", ""
    if is_odd and number == stuck.number:
        return "other call", call.op.signature
    if call in waits.stale.get(rank, []):
        return "never ended here", call.op.signature
    is_waiting = not call.is_finished or call in waits.pending.get(rank, [])
    return "waiting" if is_waiting else "finished", call.op.signature


def rank_table(evidence: Evidence, waits: Waits, finding: Finding) -> pd.DataFrame:
    """Return each rank's `host`, its `state`, and `where` it was in the user's code."""
    hosts, rows = evidence.hosts, []
    for rank in sorted({*range(waits.world_size if waits.dumps else 0), *evidence.stacks}):
        state = "not in a collective" if rank in waits.dumps else "no dump"
        if stale := waits.stale.get(rank):
            state = f"never finished {describe(stale[0], waits)}, which others did"
        elif pending := waits.pending.get(rank):
            state = f"waits in {describe(pending[0], waits)}"
            if rank in evidence.stacks:
                state = state.removesuffix(f" at {user_frame(evidence.stacks[rank])}")
        elif rank in waits.dumps and waits.dumps[rank].process.reason == "exited":
            state = state if rank in evidence.stacks else "had ended"
        where = user_frame(evidence.stacks.get(rank, ()))
        rows.append((rank, rank in finding.ranks, hosts.get(rank), state, where and str(where)))
    table = pd.DataFrame(rows, columns=["rank", "is_culprit", "host", "state", "where"])
    return table.sort_values("is_culprit", ascending=False, kind="stable")


def log_table(evidence: Evidence) -> pd.DataFrame:
    """Return the errors in the logs in their order, with those that are alike in one row."""
    alike = defaultdict(list)
    for event in evidence.logs.events:
        if event.kind not in _NOT_SHOWN:
            is_echo = event.kind in ("echo", "timeout")
            alike[event.kind, "" if is_echo else event.text].append(event)
    is_single = len(evidence.logs.tails) == 1
    rows = [
        (
            events[0].line if is_single else f"{events[0].log.name}:{events[0].line}",
            rank_list(e.rank for e in events if e.rank is not None and kind not in _OF_THE_JOB),
            _LOGGED.get(kind, kind.replace("_", " ")),
            events[0].text.strip(),
        )
        for (kind, _), events in alike.items()
    ]
    return pd.DataFrame(rows, columns=["at", "ranks", "kind", "text"])
