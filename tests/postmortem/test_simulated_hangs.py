"""Random hangs of a simulated job with tensor, data and pipeline groups."""

import random
from collections import Counter
from pathlib import Path

import pytest

from leverbook import postmortem
from leverbook.postmortem.flight_recorder import read_dump
from leverbook.postmortem.hangs import find_hang
from leverbook.postmortem.sample import dump, entry
from leverbook.postmortem.waits import Waits

WORLD = 8


def groups_of(rank):
    stage = rank // 4 * 4
    return {
        "0": list(range(WORLD)),
        str(10 + rank // 2): [rank // 2 * 2, rank | 1],
        str(20 + stage + rank % 2): [stage + rank % 2, stage + rank % 2 + 2],
        str(30 + rank % 4): [rank % 4, rank % 4 + 4],
    }


def program(rank):
    """Return the calls of six steps, as their group, their count in it and their name."""
    world, tensor, data, pipeline = groups_of(rank)
    there, back = ("send 0->1", "recv 0<-1") if rank < 4 else ("recv 1<-0", "send 1->0")
    gather, reduce = (tensor, "_all_gather_base"), (tensor, "_reduce_scatter_base")
    step = [gather, (pipeline, there), reduce, gather, (pipeline, back)]
    counts, calls = Counter(), []
    for group, name in [*step, (data, "all_reduce"), (world, "all_reduce")] * 6:
        counts[group] += 1
        calls.append((group, counts[group], name))
    return calls


def simulate(culprit, stop, ahead, gpu_stops, kept):
    """The culprit stops before call `stop`. Each host queues `ahead` calls beyond its GPU."""
    programs, done = [program(rank) for rank in range(WORLD)], [0] * WORLD
    for _ in programs[0]:
        for rank in range(WORLD):
            head = programs[rank][done[rank]][:2]
            members = groups_of(rank)[head[0]]
            if all(programs[m][done[m]][:2] == head for m in members) and not (
                culprit in members and done[culprit] == stop
            ):
                for member in members:
                    done[member] += 1
    for rank in range(WORLD):
        issued = stop if rank == culprit and not gpu_stops else done[rank] + ahead
        entries = [
            entry(count, f"nccl:{name}", (group, "x"), retired=index < done[rank])
            for index, (group, count, name) in enumerate(programs[rank][:issued])
        ]
        yield rank, read_dump(Path(str(rank)), dump(entries[-kept:], groups_of(rank)))


def explain(dumps):
    return postmortem.explain(postmortem.Evidence(Path(), dumps=dumps))


@pytest.mark.parametrize("gpu_stops", [False, True])
def test_no_innocent_rank_is_ever_named(gpu_stops):
    chance = random.Random(0)
    for _ in range(100):
        culprit, stop = chance.randrange(WORLD), chance.randrange(7, 28)
        case = culprit, stop, chance.choice([1, 2, 9]), gpu_stops, chance.choice([10, 99])
        dumps = dict(simulate(*case))
        assert explain(dumps).ranks in ([culprit], [] if gpu_stops else None), case
        lost = chance.sample(range(WORLD), chance.choice([1, 1, 2, 4]))
        left = {rank: one for rank, one in dumps.items() if rank not in lost}
        timed_out = set(range(WORLD)) - (set() if gpu_stops else {culprit})
        with_log = find_hang(Waits(left, gave_up=timed_out), {}).finding
        assert set(with_log.ranks) <= {culprit}, (case, lost)
        # With no log, a lost dump can look like a dead rank, and the answer must say so.
        finding = explain(left)
        if set(finding.ranks) - {culprit}:
            assert gpu_stops and finding.ranks == lost, (case, lost)
            assert finding.basis == "missing_dump" and "only lost" in finding.message


def test_a_dead_rank_leaves_the_same_dumps_as_a_stopped_gpu_beside_a_lost_dump():
    dead, stopped = dict(simulate(1, 14, 2, False, 99)), dict(simulate(0, 14, 2, True, 99))
    del dead[1], stopped[1]
    assert dead == stopped
    assert explain(dead).message.startswith("Rank 1 probably never reached")
