"""Weigh the logs, the dumps and the snapshots against each other, for one answer."""

from __future__ import annotations

import re
import signal
from dataclasses import replace

from leverbook.postmortem.evidence import Evidence
from leverbook.postmortem.flight_recorder import Call
from leverbook.postmortem.hangs import Hang, describe, find_hang
from leverbook.postmortem.memory import EXPANDABLE, Memory, Shortage, size_text
from leverbook.postmortem.stacks import is_communicating
from leverbook.postmortem.waits import Waits
from leverbook.runs import (
    CHECK_KILLER,
    LESS_HOST_MEMORY,
    RECORD_NEXT_TIME,
    Finding,
    first_error,
    name_ranks,
    sentence,
    stopped_by_scheduler,
    user_frame,
)

RECORD_MEMORY = (
    "To see what filled the GPU, start the job with leverbook run --memory-history, or call "
    "torch.cuda.memory._record_memory_history() early and _dump_snapshot() at the failure."
)
_BY_THE_SCRIPT = ("host_out_of_memory", "gpu_out_of_memory", "script_error")
_OWN_ERRORS = (*_BY_THE_SCRIPT, "hardware", "network")
_ENDED_BY_US = ("stalled", "time_limit")
_SIZE = r"(\d{1,9}(?:\.\d+)?) (bytes|[KMG]iB)"
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def read_logs(evidence: Evidence) -> Finding | None:
    """Return the first real error in the logs; None if there are no logs."""
    if not evidence.logs.tails:
        return None
    failure = evidence.run and evidence.run.failure
    was_stopped = bool(failure and (failure.blame == "scheduler" or failure.cause in _ENDED_BY_US))
    return first_error(evidence.logs, evidence.stated_world_size, evidence.hosts, was_stopped)


def read_waits(evidence: Evidence) -> Waits:
    """Line up the ranks' collectives."""
    victims = evidence.logs.victims
    return Waits(evidence.dumps, evidence.stated_world_size, victims)


def read_hang(evidence: Evidence, waits: Waits) -> Hang | None:
    """Return what the dumps and stacks show; None if there are neither."""
    return find_hang(waits, evidence.stacks) if evidence.dumps or evidence.stacks else None


def conclude(
    evidence: Evidence, logged: Finding | None, waits: Waits, hang: Hang | None, stuck_s: float = 60
) -> Finding:
    """Return the one cause. A job that was stopped counts as hung after `stuck_s` in one call."""
    finding = (
        _by_the_run(evidence, waits, hang, logged, stuck_s)
        or _own_error(evidence, logged, hang)
        or _mismatch(logged, waits, hang)
        or _vanished(evidence, logged, waits, hang)
        or _hang(evidence, logged, hang)
        or _the_rest(evidence, logged, hang)
    )
    is_alone = evidence.run and evidence.stated_world_size == 1 and evidence.logs.tasks_are_ranks
    if is_alone and not (finding.ranks or any(evidence.hosts)) and finding.cause in _BY_THE_SCRIPT:
        finding = replace(finding, ranks=[0])
    return (
        _explain_memory(finding, evidence.memory)
        if finding.cause == "gpu_out_of_memory"
        else finding
    )


def explain(evidence: Evidence) -> Finding:
    """Take all the steps of the notebook at once."""
    waits = read_waits(evidence)
    return conclude(evidence, read_logs(evidence), waits, read_hang(evidence, waits))


def _by_the_run(
    evidence: Evidence, waits: Waits, hang: Hang | None, logged: Finding | None, stuck_s: float
) -> Finding | None:
    """What the scheduler or Leverbook itself did to the job."""
    if not (run := evidence.run):
        return None
    if run.state == "COMPLETED":
        return Finding("none", "The run completed.", basis="run")
    if not (failure := run.failure):
        return None
    if failure.blame == "node" and not (logged and logged.cause in ("hardware", "network")):
        remedy = "Keep the job off that node, and tell the cluster's administrator."
        return Finding(
            "hardware", failure.message, [], None, remedy, failure.excerpt, failure.nodes
        )
    if failure.cause == "hook" and failure.blame == "workload":
        return Finding("script_error", failure.message, excerpt=failure.excerpt, basis="run")
    if failure.blame in ("site", "refused", "instrumentation") or failure.cause == "no_gpu":
        return Finding("unknown", failure.message, excerpt=failure.excerpt, basis="run")
    if run.state == "OUT_OF_MEMORY" and not (logged and logged.cause == "host_out_of_memory"):
        return Finding("host_out_of_memory", failure.message, remedy=LESS_HOST_MEMORY, basis="run")
    if failure.cause not in ("time_limit", "preempted", "cancelled", "interrupted"):
        return None
    # The ranks of a job that is making steps are always waiting for one another, briefly.
    if (hang and _waited_s(waits) >= stuck_s) or (logged and logged.cause in _OWN_ERRORS):
        return None
    if logged and logged.basis == "timeout":
        return None
    if failure.cause == "interrupted":
        return Finding("unknown", failure.message, basis="cancelled")
    return replace(stopped_by_scheduler(failure.cause), message=failure.message)


def _waited_s(waits: Waits) -> float:
    """Return how long no waiting rank has issued a call."""
    dumps = [waits.dumps[rank] for rank in waits.pending if waits.dumps[rank].process.time_ns]
    ages = [(dump.process.time_ns or 0) - dump.calls[-1].time_ns for dump in dumps]
    return min(ages, default=0) / 1e9


def _own_error(evidence: Evidence, logged: Finding | None, hang: Hang | None) -> Finding | None:
    if logged and logged.cause in _OWN_ERRORS:
        late = hang.finding.ranks if hang and hang.finding.cause == "hang" else []
        # The dumps can name the rank of an error that carries none.
        if (
            not logged.ranks
            and len(late) == 1
            and logged.basis not in ("node_failure", "network", "unreachable")
        ):
            return replace(logged, ranks=late, message=f"{logged.message} It was rank {late[0]}.")
        return logged
    memory = evidence.memory
    # A program can catch the error and go on, which a log would show.
    is_fatal = (
        not logged
        or logged.basis in ("nothing", "echo")
        or (logged.cause == "hang" and set(logged.ranks) <= set(evidence.out_of_memory_ranks))
    )
    if memory and memory.shortage and is_fatal and not (hang and hang.finding.cause == "none"):
        ranks = evidence.out_of_memory_ranks
        message = f"{name_ranks(ranks, 'the job')} ran out of memory on GPU {memory.gpu.device}."
        where = memory.shortage.where
        return Finding("gpu_out_of_memory", sentence(message), ranks, where, basis="snapshot")
    return None


def _mismatch(logged: Finding | None, waits: Waits, hang: Hang | None) -> Finding | None:
    if hang and hang.finding.cause == "collective_mismatch":
        return replace(hang.finding, excerpt=logged.excerpt if logged and logged.ranks else "")
    if not logged or logged.cause != "collective_mismatch":
        return None
    if logged.basis != "received_size" or not waits.dumps:
        return logged
    # The rank with the smaller tensor aborts and leaves no dump, whichever of the two is wrong.
    last = {rank: dump.calls[-1] for rank, dump in waits.dumps.items() if dump.calls}
    newest = _newest_call(waits)
    calls = {rank: call for rank, call in last.items() if newest and call[:2] == newest[:2]}
    odd = [rank for rank, call in calls.items() if waits.departs_from_habit(rank, call)]
    if newest and len(calls) == 1 and odd:
        message = (
            f"Rank {odd[0]} passed {newest.op.inputs or 'a new size'} to {describe(newest, waits)}"
            f", unlike in earlier steps. {sentence(name_ranks(logged.ranks))} had no room for it."
        )
        return replace(logged, message=message, ranks=odd, where=newest.op.where)
    if newest and logged.ranks and not odd:
        at = f" at {logged.where}" if logged.where else ""
        message = (
            f"{name_ranks(logged.ranks)} passed a smaller tensor{at} than the {newest.op.inputs} "
            f"that {name_ranks(calls)} passed to {describe(newest, waits)}."
        )
        return replace(logged, message=sentence(message), where=logged.where or newest.op.where)
    return logged


def _newest_call(waits: Waits) -> Call | None:
    last = (dump.calls[-1] for dump in waits.dumps.values() if dump.calls)
    return max(last, key=lambda call: call.time_ns, default=None)


def _vanished(
    evidence: Evidence, logged: Finding | None, waits: Waits, hang: Hang | None
) -> Finding | None:
    """A rank that died without a word. Its peers' waiting is no hang."""
    run, call = evidence.run, (hang and hang.call) or _newest_call(waits)
    code = (
        run.manifest.exit_code if run and run.failure and run.failure.cause != "stalled" else None
    )
    gone = [r for r in evidence.processes if r not in evidence.dumps and r not in evidence.stacks]
    gone = [rank for rank in gone if rank not in evidence.logs.victims] if code else []
    gone = gone if len(gone) == 1 or 2 * len(gone) < len(evidence.processes) else []
    if logged and logged.basis in ("killed", "worker_killed"):
        finding = replace(logged, ranks=logged.ranks or gone)
    elif (gone and not (logged and logged.cause == "hang")) or code == 128 + signal.SIGKILL:
        who = sentence(name_ranks(gone, "the job"))
        message = f"{who} died without an error or a dump, so it was most likely killed (SIGKILL)."
        if code == 128 + signal.SIGKILL:
            message = f"{who} was killed (SIGKILL), and the logs do not say by whom."
        finding = Finding("unknown", message, gone, None, CHECK_KILLER, basis="killed")
    else:
        return None
    if not (call and finding.ranks):
        return finding
    message = f"{finding.message} The others had reached {describe(call, waits)}."
    return replace(finding, message=message, where=finding.where or call.op.where)


def _hang(evidence: Evidence, logged: Finding | None, hang: Hang | None) -> Finding | None:
    dumped = hang.finding if hang and hang.finding.cause == "hang" else None
    timed_out = logged if logged and logged.cause == "hang" else None
    if logged and logged.cause in ("none", "preempted") and not evidence.run:
        return None
    if dumped and (dumped.ranks or not (timed_out and timed_out.ranks)):
        return replace(dumped, excerpt=timed_out.excerpt if timed_out else "")
    failure = evidence.run and evidence.run.failure
    if timed_out or not (failure and failure.cause == "stalled"):
        return timed_out
    lone = [rank for rank, stack in evidence.stacks.items() if not is_communicating(stack)]
    where = user_frame(evidence.stacks[lone[0]]) if lone else None
    message = failure.message.partition(". ")[0] + "."
    message += f" Rank {lone[0]} was at {where}." if where else ""
    remedy = "If the job was only slow, raise stall_time. Otherwise read the stacks."
    ranks = lone if evidence.stated_world_size == 1 == len(lone) else []
    return Finding("hang", message, ranks, where, remedy, basis="stalled")


def _the_rest(evidence: Evidence, logged: Finding | None, hang: Hang | None) -> Finding:
    run, memory = evidence.run, evidence.memory
    if run and run.failure:
        failure = run.failure
        finding = Finding("unknown", failure.message, excerpt=failure.excerpt, basis="run")
        if failure.cause == "error" and not (logged and logged.basis == "echo"):
            return replace(finding, cause="script_error", remedy="Read the end of the logs.")
        return replace(finding, remedy=RECORD_NEXT_TIME)
    if run:
        message = "The run has not ended, or its launcher was stopped before it did."
        return Finding("unknown", message, remedy="Launch it again to resume it.", basis="run")
    if logged and (logged.basis != "nothing" or not (hang or memory)):
        return logged
    if hang:
        return hang.finding
    if memory and memory.gpu.has_history:
        peak = f"GPU {memory.gpu.device} peaked at {size_text(memory.peak_bytes)}"
        remedy = ""
        if growth := memory.growth:
            peak += f", and each step keeps {size_text(growth.bytes_per_step)} more"
            remedy = f"{memory.remedies().iloc[0]['change']}, or a longer run will fail."
        return Finding("none", f"No allocation failed. {peak}.", remedy=remedy, basis="snapshot")
    message = "The snapshot has no history, so it shows neither a failure nor the peak."
    return Finding("unknown", message, remedy=RECORD_MEMORY, basis="snapshot")


def _explain_memory(finding: Finding, memory: Memory | None) -> Finding:
    """Add why the request failed, and the change that would make room."""
    shortage = (memory and memory.shortage) or _shortage_in_message(finding)
    if not shortage:
        return replace(finding, remedy=f"{finding.remedy} {RECORD_MEMORY}")
    need = f"The request was {size_text(shortage.missing_bytes)} short"
    if not shortage.missing_bytes:
        need = "The GPU had room, so look for a cap such as set_per_process_memory_fraction"
    if memory and memory.shortage and not (changes := memory.remedies()).empty:
        enough = changes[changes["is_enough"].astype(bool)]
        best = (changes if enough.empty else enough).iloc[0]
        remedy = f"{best['change']}: that frees about {size_text(best['saving_bytes'])}. {need}"
        remedy += ", and the rest of the step may need more."
    elif shortage.is_fragmentation:
        remedy = f"{EXPANDABLE}: that frees up to {size_text(shortage.cached_bytes)}. {need}."
    else:
        remedy = f"Lower the batch size, or checkpoint activations. {need}. {RECORD_MEMORY}"
    return replace(finding, message=f"{finding.message} {shortage.describe()}", remedy=remedy)


def _shortage_in_message(finding: Finding) -> Shortage | None:
    def size(before: str, after: str = "") -> int | None:
        found = re.search(before + _SIZE + after, finding.excerpt)
        return round(float(found[1]) * _UNITS[found[2]]) if found else None

    requested, cached = size("Tried to allocate "), size("", " is reserved by PyTorch but unalloc")
    reserved, allocated = size("", " reserved in total"), size("", " already allocated")
    if cached is None and reserved and allocated:
        cached = max(0, reserved - allocated)
    if requested is None or cached is None:
        return None
    return Shortage(requested, size("", "( is)? free"), cached, finding.where)
