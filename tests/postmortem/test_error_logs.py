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


def before_each_line(prefix, text):
    return "".join(prefix + line for line in text.splitlines(True))


def quoted(rank, error):
    """What torchrun's table holds of a script that is decorated with `record`."""
    first, *rest = raised(rank, error, "  ").splitlines(True)
    table = f"  host      : n1\n  rank      : {rank} (local_rank: {rank})\n  exitcode  : 1 (pid: 9)"
    return f"[{rank}]:\n{table}\n  error_file: e.json\n  traceback :{first[1:]}{''.join(rest)}  \n"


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
    "after a time stamp": (
        before_each_line("2026-01-05T10:00:00.5Z ", raised(0, "KeyError: 1", " 3: ")),
        "script_error",
        [3],
    ),
    "after a job's name": (
        before_each_line("ft/0 [default1]:", raised(5, "KeyError: 1") + raised(4, LOST)),
        "script_error",
        [5],
    ),
    "only in torchrun's table": (
        torchrun() + quoted(0, LOST) + quoted(3, "KeyError: 1") + quoted(1, LOST),
        "script_error",
        [3],
    ),
    "in a box": (
        "[rank2]: ╭─ Traceback (most recent call last) ─╮\n[rank2]: │ /job/t.py:7 in f │\n"
        + "[rank2]: │ code │\n" * 50
        + "[rank2]: ╰──╯\n[rank2]: KeyError: 1\n",
        "script_error",
        [2],
    ),
    "an echo in new words": (
        raised(0, "RuntimeError: peer is gone").replace("/job/t.py", "/torch/distributed_c10d.py")
        + raised(2, "RuntimeError: shapes cannot be multiplied"),
        "script_error",
        [2],
    ),
    "a fault in ROCm's queue": (
        "2: :0:rocdevice.cpp :2984: 15 us: Callback: Queue 0x7e aborting with error : "
        "HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION: code: 0x29\n" + timeouts(0, 1),
        "script_error",
        [2],
    ),
    "one GPU for two ranks": (
        raised(1, "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275")
        + "[rank1]: Last error:\n[rank1]: Duplicate GPU detected : rank 1 and rank 0 both on 1a\n",
        "script_error",
        [1],
    ),
    "another model": (
        raised(0, "RuntimeError: DDP expects same model across all ranks, but Rank 0 has 9 params"),
        "collective_mismatch",
        [],
    ),
    "DeepSpeed names its last rank": (
        "[ERROR] [launch.py:3:sigkill_handler] ['t.py', '--local_rank=3'] exits with return code "
        "= -9\n[INFO] [launch.py:2:sigkill_handler] Killing subprocess 7\n"
        "srun: error: n1: task 1: Exited with exit code 247\n",
        "unknown",
        [],
    ),
    "Lightning's child": (
        "[rank: 2] Child process with PID 5 terminated with code -9. Forcefully terminating\n"
        "srun: error: n1: task 0: Killed\n",
        "unknown",
        [2],
    ),
    "Cray's mpiexec": (
        "x1.hsn.site: rank 2 died from signal 11\nx2.hsn.site: rank 3 died from signal 15\n",
        "script_error",
        [2],
    ),
    "a step ended for its task": (
        "[2026-01-05T10:00:00.1] error: *** STEP 9.0 ON n1 CANCELLED AT 2026 DUE TO TASK FAILURE "
        "***\nsrun: error: n1: task 2: Segmentation fault\n",
        "script_error",
        [2],
    ),
    "a link error after the time-outs": (
        timeouts(0, 1, 3) + "[rank3]: NET/IB: Got completion from peer 10.0.0.1<1> status=12\n",
        "hang",
        [2],
    ),
    "a limit on locked memory": (
        "1: n2:1:2 [0] NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory\n",
        "network",
        [],
    ),
    "a stuck watchdog": (
        "[rank1]:[E1 x.cpp:1] ProcessGroupNCCL's watchdog got stuck for 480 seconds\n"
        + torchrun((1, -6)),
        "hang",
        [],
    ),
    "ended before they reported": ("world size 8\n" + timeouts(0, 1, 3, 4, 7), "hang", []),
    "the size from NCCL": (
        "n1:1:2 [0] NCCL INFO comm 0x1 rank 0 nranks 5 cudaDev 0\n" + timeouts(0, 1, 2, 3),
        "hang",
        [4],
    ),
    "repeated without a prefix": (
        timeouts(0, 1)
        + timeouts(2, inner=0)
        + timeouts(2, inner=0).replace("[rank2]:", "  what():  [PG ID 1 PG GUID 4 Rank 0] "),
        "hang",
        [3],
    ),
    "only echoes": (raised(0, LOST), "unknown", []),
    "cut off": ("", "unknown", []),
}


@pytest.mark.parametrize("case", CASES)
def test_cause_and_ranks(tmp_path, case):
    text, cause, ranks = CASES[case]
    finding = explain(tmp_path, STEPS + text)
    assert (finding.cause, finding.ranks) == (cause, ranks), finding.message


def test_the_watchdogs_stack_gives_the_line(tmp_path):
    stack = (
        "[rank2]:[E1 ProcessGroupNCCL.cpp:733] Stack trace of the failed collective: \n"
        "#0 all_reduce from /env/site-packages/torch/distributed/distributed_c10d.py:2968\n"
        "#1 log_loss from /job/t.py:31\n"
    )
    finding = explain(tmp_path, timeouts(0, 1, 3) + timeouts(2, size=1) + stack)
    assert (finding.ranks, str(finding.where)) == ([2], "t.py:31 in log_loss")


def test_the_network_is_not_suspected_while_the_number_of_ranks_is_unknown(tmp_path):
    assert "network" not in explain(tmp_path, timeouts(0, 1, 2)).message
    assert "network" in explain(tmp_path, STEPS + timeouts(0, 1, 2, 3)).message


@pytest.mark.parametrize(
    ("error", "words"),
    [
        ("OSError: [Errno 116] Stale file handle", "file system failed"),
        ("RuntimeError: HIP error: invalid device ordinal", "a GPU of its own"),
        ("RuntimeError: CUDA error: an illegal memory access", "CUDA_LAUNCH_BLOCKING"),
    ],
)
def test_the_remedy_fits_the_error(tmp_path, error, words):
    assert words in explain(tmp_path, raised(1, error)).remedy


def test_submitit_names_its_logs_after_the_task(tmp_path):
    (tmp_path / "4711_0_log.err").write_text(raised(0, LOST, ""))
    (tmp_path / "4711_3_log.err").write_text(raised(0, "KeyError: 1", ""))
    assert postmortem.explain(postmortem.read_evidence(tmp_path)).ranks == [3]


def test_srun_cancelling_its_own_step_is_not_the_first_error(tmp_path):
    ended = "srun: error: n1: task 0: Exited with exit code 1\n*** STEP 9.0 ON n1 CANCELLED AT 1\n"
    assert "lost a peer" in explain(tmp_path, raised(0, LOST) + ended).message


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
