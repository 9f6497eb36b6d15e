"""Logs of our own making, in the wording of PyTorch, NCCL and SLURM."""

import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leverbook import InputError, postmortem
from leverbook.runs.error_logs import scan

STEPS = "world size 4\nstep 10 loss 3.4\nstep 20 loss 3.3\n"
TIME_LIMIT = "slurmstepd: error: *** JOB 9 ON n1 CANCELLED AT 2026-01-01 DUE TO TIME LIMIT ***\n"
PREEMPTED = TIME_LIMIT.replace("TIME LIMIT", "PREEMPTION")
OOM = "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB."
LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.1]:1"


def raised(rank, error, prefix=None):
    prefix = f"[rank{rank}]: " if prefix is None else prefix
    lines = ["Traceback (most recent call last):", '  File "/job/t.py", line 7, in f', "    g()"]
    return "".join(f"{prefix}{line}\n" for line in [*lines, error])


def timeouts(*ranks, op="ALLREDUCE", size=64, inner=None):
    return "".join(
        f"[rank{r}]:[E1 ProcessGroupNCCL.cpp:632] [Rank {r if inner is None else inner}] Watchdog "
        f"caught collective operation timeout: WorkNCCL(SeqNum=8, OpType={op}, NumelIn={size}, "
        "NumelOut=64, Timeout(ms)=600000) ran for 600046 milliseconds before timing out.\n"
        for r in ranks
    )


def torchrun(*failures):
    head = "E1 torch/distributed/elastic/multiprocessing/api.py:874] failed (exitcode: 1)\n"
    return head + "".join(
        f"  host      : n1\n  rank      : {rank} (local_rank: {rank})\n"
        f"  exitcode  : {code} (pid: {100 + rank})\n"
        for rank, code in failures
    )


def interleaved(*texts):
    return "".join(map("".join, zip(*(text.splitlines(True) for text in texts), strict=True)))


def explain(folder, text):
    (path := folder / "job.out").write_bytes(text if isinstance(text, bytes) else text.encode())
    return postmortem.explain(postmortem.read_evidence(path))


CASES = {
    "victims print first": (timeouts(0, 1, 3) + raised(2, OOM), "gpu_out_of_memory", [2]),
    "interleaved": (interleaved(raised(0, LOST), raised(3, "KeyError: 1")), "script_error", [3]),
    "padded label": (raised(0, "ValueError: x", " 11: "), "script_error", [11]),
    "a task is a node": (raised(0, "ValueError: x", "0: ") + torchrun((2, 1)), "script_error", [2]),
    "own exception class": (raised(1, "data.BadShard: 7"), "script_error", [1]),
    "a download": (
        raised(1, "ConnectionResetError: Connection reset by peer"),
        "script_error",
        [1],
    ),
    "after a bar": ("12%|# | 1/9" + raised(1, "KeyError: 1"), "script_error", [1]),
    "caught, then out of time": (raised(1, OOM) + STEPS + TIME_LIMIT, "time_limit", []),
    "caught, then finished": (raised(1, OOM) + STEPS + "Training finished\n", "none", []),
    "caught, then hung": (raised(1, "OSError: x") + STEPS + timeouts(0, 1, 3), "hang", [2]),
    "caught, then raised": (
        raised(1, OOM) + STEPS + raised(2, "KeyError: 1"),
        "script_error",
        [2],
    ),
    "buffered steps": (raised(2, "KeyError: 1") + raised(0, LOST) + STEPS, "script_error", [2]),
    "ignored at exit": (
        "Training finished\nException ignored in: <f>\n" + raised(0, "TypeError: x", ""),
        "none",
        [],
    ),
    "a handler's error": (
        raised(0, LOST)
        + "[rank0]: During handling of the above exception, another exception occurred:\n"
        + raised(0, "OSError: x"),
        "unknown",
        [],
    ),
    "after the signal": (TIME_LIMIT + raised(1, "OSError: x") + timeouts(0), "time_limit", []),
    "hung until the limit": (timeouts(0, 1, 2) + TIME_LIMIT, "hang", [3]),
    "requeued": (PREEMPTED + STEPS + raised(1, "KeyError: 1"), "script_error", [1]),
    "few reported": (timeouts(0), "hang", []),
    "all waited": (timeouts(0, 1, 2, 3), "hang", []),
    "another op": (timeouts(0, 1, 3) + timeouts(2, op="BROADCAST"), "collective_mismatch", [2]),
    "a tie": (timeouts(0, 1) + timeouts(2, 3, size=9), "collective_mismatch", []),
    "uneven by design": (
        timeouts(0, 1, op="ALLTOALL_BASE") + timeouts(2, op="ALLTOALL_BASE", size=9),
        "hang",
        [3],
    ),
    "two groups": (timeouts(0, 1) + timeouts(2, size=9, inner=0), "hang", [3]),
    "barrier": (
        raised(0, "RuntimeError: Ranks 1, 3 failed to pass monitoredBarrier"),
        "hang",
        [1, 3],
    ),
    "killed": (raised(0, LOST) + torchrun((0, 1), (2, -9)), "unknown", [2]),
    "killed for memory": (
        torchrun((1, -15), (2, -9)) + "slurmstepd: error: Detected 1 oom-kill event(s) in step\n",
        "host_out_of_memory",
        [2],
    ),
    "segfault": (
        "srun: error: n1: task 2: Segmentation fault\nsrun: error: n1: tasks 0-1,3: Killed\n",
        "script_error",
        [2],
    ),
    "off the bus": (
        raised(1, "RuntimeError: CUDA error: unspecified launch failure")
        + "NVRM: Xid (PCI:0000:8a:00): 79, GPU has fallen off the bus.\n",
        "hardware",
        [1],
    ),
    "an old Xid": (
        raised(1, "KeyError: 1") + "NVRM: Xid (PCI:0000:8a:00): 48, pid=1\n",
        "script_error",
        [1],
    ),
    "a link error after a death": (
        raised(1, "KeyError: 1") + "n2:1:2 [0] NCCL WARN NET/IB : Got completion from peer\n",
        "script_error",
        [1],
    ),
    "only echoes": (raised(0, LOST), "unknown", []),
    "cut off": ("", "unknown", []),
}


@pytest.mark.parametrize("case", CASES)
def test_cause_and_ranks(tmp_path, case):
    text, cause, ranks = CASES[case]
    finding = explain(tmp_path, STEPS + text)
    assert (finding.cause, finding.ranks) == (cause, ranks), finding.message


def test_a_failed_node_is_the_one_that_srun_names(tmp_path):
    text = TIME_LIMIT.replace("TIME LIMIT", "NODE FAILURE") + "srun: error: Node failure on n7\n"
    assert explain(tmp_path, text).suspect_hosts == ["n7"]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: gzip.compress(text.encode()),
        lambda text: b"caf\xe9\n" + text.replace("KeyError", "\x1b[31mKeyError\x1b[0m").encode(),
    ],
)
def test_however_a_log_was_saved(tmp_path, save):
    finding = explain(tmp_path, save(raised(2, "KeyError: 1")))
    assert (finding.ranks, str(finding.where)) == ([2], "t.py:7 in f")


def test_the_size_of_the_pieces_changes_nothing(tmp_path, monkeypatch):
    text = STEPS * 50 + raised(2, "KeyError: 1") + timeouts(0, 1) + "x\n" * 99 + TIME_LIMIT
    (path := tmp_path / "job.out").write_text(text)
    whole = scan.scan_logs([path])
    monkeypatch.setattr(scan.read_pieces, "__defaults__", (37,))
    assert scan.scan_logs([path]) == whole
    assert whole.events[-1].line == text.count("\n")


@given(st.lists(st.sampled_from([case[0] for case in CASES.values()]), max_size=4), st.data())
def test_a_damaged_log_gives_an_answer_or_a_sentence(tmp_path, parts, data):
    text = bytearray((STEPS + "".join(parts)).encode())
    for _ in range(3):
        at = data.draw(st.integers(0, len(text)))
        text[at : at + data.draw(st.integers(0, 30))] = data.draw(st.binary(max_size=3))
    try:
        assert explain(tmp_path, bytes(text)).message
    except InputError as error:
        assert "job.out" in str(error)
