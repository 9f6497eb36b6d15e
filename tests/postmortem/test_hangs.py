"""Synthetic flight-recorder dumps and stacks, one mechanism at a time."""

import json
import os
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leverbook import InputError, postmortem
from leverbook.postmortem.sample import dump, entry
from support import leverbook, read_result
from support.browser import open_report

DONE = [entry(number) for number in range(1, 6)]
WAITING = [*DONE, entry(6, retired=False)]
PAIR = ("1", "PAIR")


def write(folder, entries, world=4, **groups):
    groups = {"0": range(world)} | {name[1:]: ranks for name, ranks in groups.items()}
    for rank, calls in entries.items():
        (folder / f"dump_{rank}").write_bytes(pickle.dumps(dump(calls, groups)))
    return folder


def answer(folder):
    finding = postmortem.explain(postmortem.read_evidence(folder))
    return finding.cause, finding.ranks


def everyone(calls, world=4):
    return dict.fromkeys(range(world), calls)


def ending(*last, **keys):
    return [*DONE, entry(*last, retired=False, **keys)]


def batch(number, retired=True):
    """`batch_isend_irecv`, of whose entries NCCL retires only the last."""
    calls = [entry(0, "nccl:send 0->1", PAIR, retired=False), entry(0, "nccl:coalesced", PAIR)]
    calls[1]["retired"] = retired
    return [call | {"p2p_seq_id": number} for call in calls]


CASES = {
    "two are late": (everyone(WAITING) | {1: DONE, 3: DONE}, "hang", [1, 3]),
    "all wait": (everyone(WAITING), "hang", []),
    "another size": (everyone(WAITING) | {2: ending(6, size=9)}, "collective_mismatch", [2]),
    "uneven by design": (
        everyone(ending(6, "nccl:all_to_all")) | {2: ending(6, "nccl:all_to_all", size=9), 3: DONE},
        "hang",
        [3],
    ),
    "half changed their size": (
        everyone(WAITING) | dict.fromkeys([0, 1], ending(6, size=9)),
        "collective_mismatch",
        [0, 1],
    ),
    "a tie with no history": (
        everyone([entry(1, retired=False)]) | {key: [entry(1, size=9)] for key in [0, 1]},
        "collective_mismatch",
        [],
    ),
    "the last has no dump": (everyone(WAITING, 3), "hang", [3]),
    "a node's dumps are lost": (everyone(WAITING, 2), "hang", []),
    "lost dumps beside a late rank": ({0: WAITING, 1: DONE}, "hang", [1]),
    "nobody waits, one is missing": (everyone(DONE, 3), "unknown", []),
    "a receive in a chain": (
        everyone(WAITING) | {2: ending(0, "nccl:recv 0<-1", PAIR), 3: DONE},
        "hang",
        [3],
    ),
    "one timed out, the rest wait": (
        everyone(WAITING) | {0: [*DONE, entry(6)], 3: DONE},
        "hang",
        [3],
    ),
    "a GPU stopped": (
        everyone(WAITING) | {1: [entry(n, retired=n < 4) for n in range(1, 7)]},
        "hang",
        [1],
    ),
    "late after its batches": (everyone(WAITING) | {2: [*batch(1), *DONE]}, "hang", [2]),
    "batches that ended": (everyone(DONE) | {2: [*batch(1), *DONE]}, "none", []),
    "waiting in a batch": (
        everyone(WAITING) | {2: [*DONE, *batch(1), *batch(2, retired=False)], 3: DONE},
        "hang",
        [3],
    ),
    "recorder off": (everyone([]), "unknown", []),
}


@pytest.mark.parametrize("case", CASES)
def test_cause_and_ranks(tmp_path, case):
    entries, cause, ranks = CASES[case]
    assert answer(write(tmp_path, entries, g1=[2, 3])) == (cause, ranks)


def test_a_rank_that_timed_out_is_not_blamed_for_its_lost_dump(tmp_path):
    write(tmp_path, everyone(WAITING, 3))
    timeout = (
        "[rank{0}]:[E ProcessGroupNCCL.cpp:616] [Rank {0}] Watchdog caught collective operation "
        "timeout: WorkNCCL(SeqNum=6, OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600010 "
        "milliseconds before timing out.\n"
    )
    (tmp_path / "job.log").write_text("".join(map(timeout.format, range(3))))
    assert answer(tmp_path) == ("hang", [3])
    (tmp_path / "job.log").write_text("".join(map(timeout.format, range(4))))
    assert answer(tmp_path) == ("hang", [])


def test_in_a_deadlock_the_rank_that_left_the_order_is_blamed_and_not_its_partner(tmp_path):
    steps = [call for n in range(1, 6) for call in (entry(n, group=PAIR, line=9), entry(n))]
    entries = everyone(WAITING) | {
        2: [*steps, entry(6, group=PAIR, line=9, retired=False)],
        3: [*steps, entry(6, retired=False)],
    }
    assert answer(write(tmp_path, entries, g1=[2, 3])) == ("hang", [3])


def test_the_parts_of_a_split_group_share_a_name_and_not_their_calls(tmp_path):
    for rank in range(4):
        pair = [entry(n, group=PAIR, size=rank // 2 + 1) for n in range(1, 4)]
        last = {2: [entry(4, group=PAIR, size=2, retired=False)], 3: []}.get(rank, WAITING[-1:])
        write(tmp_path, {rank: [*DONE, *pair, *last]}, g1=[rank // 2 * 2, rank | 1])
    assert answer(tmp_path) == ("hang", [3])


def test_a_process_id_in_a_name_is_no_rank(tmp_path):
    spy = 'Process 4711: python\nThread 4711 (idle): "MainThread"\n    read (data.py:8)\n'
    (tmp_path / "spy_4711.txt").write_text(spy)
    with pytest.raises(InputError, match="names no rank"):
        postmortem.read_evidence(tmp_path)


def test_stacks_alone_name_the_rank_that_is_outside(tmp_path):
    waits = '  File "/lib/torch/distributed/distributed_c10d.py", line 9 in recv\n'
    for rank in (0, 2):
        stack = f'Thread 0x1 (most recent call first):\n{waits}  File "t.py", line 4 in f\n'
        (tmp_path / f"stack_{rank}.txt").write_text(stack)
    spy = 'Process 7: python\nThread 7 (idle): "MainThread"\n    read (data.py:8)\n'
    (tmp_path / "stack_1.txt").write_text(f'{spy}Thread 8 (idle): "other"\n    wait (x.py:1)\n')
    evidence = postmortem.read_evidence(tmp_path)
    finding = postmortem.explain(evidence)
    assert (finding.cause, finding.ranks, str(finding.where)) == ("hang", [1], "data.py:8 in read")
    assert [ranks for ranks, _ in postmortem.group_stacks(evidence.stacks)] == [[1], [0, 2]]


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("nest", [lambda code: code, lambda code: {"entries": [code]}])
def test_a_pickle_that_asks_for_code_is_refused(tmp_path, protocol, nest):
    (path := tmp_path / "rank_0").write_bytes(
        pickle.dumps(nest(MakesFolder(tmp_path / "ran")), protocol)
    )
    for given_path in (path, tmp_path):
        with pytest.raises(InputError, match=r"rank_0: is refused.*would run code"):
            postmortem.read_evidence(given_path)
    assert not (tmp_path / "ran").exists()


def test_files_that_cannot_be_used_are_named_and_skipped(tmp_path):
    write(tmp_path, everyone(WAITING) | {1: DONE})
    (tmp_path / "dump_3").write_bytes((tmp_path / "dump_3").read_bytes()[:200])
    (tmp_path / "train.py").write_text("print('CUDA out of memory')")
    (tmp_path / "labels.pkl").write_bytes(pickle.dumps([1, 2]))
    # This asks the unpickler for a table of 2**31 places.
    (tmp_path / "dump_9").write_bytes(b"\x80\x04]r\xff\xff\xff\x7f.")
    warnings = " ".join(postmortem.read_evidence(tmp_path).warnings)
    assert all(name in warnings for name in ("dump_3", "train.py", "labels.pkl", "dump_9"))
    assert answer(tmp_path) == ("hang", [1])


def test_the_dumps_of_two_jobs_are_not_mixed(tmp_path):
    for job in "ab":
        (tmp_path / job).mkdir()
        write(tmp_path / job, everyone(DONE))
    with pytest.raises(InputError, match="folder of one job"):
        postmortem.read_evidence(tmp_path)


@given(st.booleans(), st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), max_size=3))
def test_a_damaged_dump_gives_an_answer_or_a_sentence(tmp_path, as_json, changes):
    write(tmp_path, everyone(WAITING) | {1: DONE})
    value = dump(WAITING, {"0": range(4)})
    data = bytearray(json.dumps(value).encode() if as_json else pickle.dumps(value))
    for at, byte in changes:
        data[at % len(data)] = byte
    (tmp_path / "dump_2").write_bytes(data)
    evidence = postmortem.read_evidence(tmp_path)
    assert postmortem.explain(evidence).message
    assert 2 in evidence.dumps or "dump_2" in evidence.warnings[0]


@pytest.mark.slow
@pytest.mark.long
def test_the_report_shows_text_as_text_and_lists_the_suspect_node(tmp_path, browser):
    (job := tmp_path / "job").mkdir()
    write(job, everyone(WAITING) | {1: DONE})
    (job / "slurm-1.out").write_text(
        "[rank1]: RuntimeError: CUDA error: uncorrectable ECC error <img src=x>\n"
        "srun: error: gpu07: task 1: Exited with exit code 1\n"
    )
    assert leverbook("postmortem", job, "--out", tmp_path / "out").returncode == 1
    result = read_result(tmp_path / "out")
    assert (result["cause"], result["culprit_ranks"], result["memory"]) == ("hardware", [1], None)
    assert (tmp_path / "out/exclude.txt").read_text().endswith("\ngpu07\n")
    page = open_report(browser, tmp_path / "out/report.html")
    assert page.locator(".lb-chart").count() == 1
    assert "<img src=x>" in page.locator(".lb-headline").inner_text()
