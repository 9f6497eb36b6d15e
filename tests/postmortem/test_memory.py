"""Synthetic snapshots of a training loop whose every byte is known."""

import pickle
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leverbook import InputError, postmortem
from leverbook.onnode.dumps import MemoryHistory
from leverbook.postmortem.sample import frame

MIB = 2**20
BUILD = [frame("/env/torch/nn/modules/module.py", 1, "_apply"), frame("/job/t.py", 3, "main")]
FORWARD = [frame("/job/model.py", 20, "forward"), frame("/job/t.py", 5, "main")]
LOGGING = [frame("/job/t.py", 9, "main")]
STEP = [frame("/env/torch/optim/adam.py", 1, "step"), frame("/job/t.py", 7, "main")]


def training(steps=5, leak=0, fails=None, reserved=2000, skip=0):
    """Four layers, each with 10 MiB of parameters and 100 of activations. Sizes are in MiB."""
    history, live = [], {}

    def alloc(size, frames):
        live[address := len(history) + 1] = size * MIB
        history.append({"action": "alloc", "addr": address, "size": size * MIB, "frames": frames})
        return address

    def free(address):
        size = live.pop(address)
        for action in ("free_requested", "free_completed"):
            history.append({"action": action, "addr": address, "size": size})

    for _ in range(4):
        alloc(10, BUILD)
    for step in range(steps):
        activations, gradients = [alloc(100, FORWARD) for _ in range(4)], []
        if fails and step == steps - 1:
            history.append({"action": "oom", "size": fails * MIB, "device_free": 20 * MIB})
            break
        for activation in activations:
            free(activation)
            gradients.append(alloc(10, []))
        for _ in range(0 if step else 8):
            alloc(10, STEP)
        free(alloc(5, STEP))
        for gradient in gradients:
            free(gradient)
        if leak:
            alloc(leak, LOGGING)
    blocks = [{"address": a, "size": s, "state": "active_allocated"} for a, s in live.items()]
    segment = {"total_size": reserved * MIB, "blocks": blocks}
    return {"segments": [segment], "device_traces": [history[skip:]]}


def read(folder, snapshot, name="memory-rank-3.pickle"):
    (folder / name).write_bytes(pickle.dumps(snapshot))
    return postmortem.read_evidence(folder / name)


@pytest.mark.parametrize("skip", [0, 40])
def test_the_peak_by_kind_whether_or_not_the_history_starts_late(tmp_path, skip):
    memory = read(tmp_path, training(skip=skip)).memory
    held = (memory.by_kind().set_index("kind")["bytes"] / MIB).to_dict()
    assert held == {"activations": 400, "optimizer state": 80, "parameters": 40}
    assert (memory.peak_bytes, memory.growth) == (520 * MIB, None)
    assert memory.by_line()["where"][0] == "model.py:20 in forward"


def test_growth_has_its_size_and_its_line(tmp_path):
    evidence = read(tmp_path, training(leak=7))
    growth = evidence.memory.growth
    assert (growth.bytes_per_step, growth.where.line) == (7 * MIB, 9)
    assert "t.py:9" in postmortem.explain(evidence).remedy


@pytest.mark.parametrize(
    ("reserved", "words", "remedy"),
    [(530, "true need", "Checkpoint"), (900, "is fragmentation", "expandable_segments")],
)
def test_fragmentation_is_told_from_need(tmp_path, reserved, words, remedy):
    finding = postmortem.explain(read(tmp_path, training(fails=100, reserved=reserved)))
    assert (finding.cause, finding.ranks) == ("gpu_out_of_memory", [3])
    assert words in finding.message
    assert remedy in finding.remedy
    assert "80.0 MiB short" in finding.remedy


def test_a_saving_is_what_the_peak_falls_by(tmp_path):
    changes = read(tmp_path, training()).memory.remedies()
    savings = dict(zip(changes["change"].str[:5], changes["saving_bytes"] / MIB, strict=True))
    assert savings["Halve"] == 200
    # The optimizer's temporaries are not alive at the peak.
    assert "Pass " not in savings


def test_a_step_number_in_the_name_is_no_rank(tmp_path):
    assert postmortem.explain(read(tmp_path, training(fails=100), "oom_500.pickle")).ranks == []


def test_the_snapshot_of_the_moment_of_failure_is_kept(tmp_path, monkeypatch):
    """A stand-in for torch.cuda, which needs a GPU."""
    observers, snapshots = [], [training(), training(fails=100)]
    memory = SimpleNamespace(_record_memory_history=lambda **_: None, _snapshot=snapshots.pop)
    torch = SimpleNamespace(
        cuda=SimpleNamespace(memory=memory),
        distributed=SimpleNamespace(is_available=lambda: False),
        _C=SimpleNamespace(_cuda_attach_out_of_memory_observer=observers.append),
    )
    at_exit = []
    monkeypatch.setattr("atexit.register", at_exit.append)
    monkeypatch.setattr("sys.last_traceback", None, raising=False)
    monkeypatch.setenv("RANK", "2")
    (tmp_path / "dumps").mkdir()
    MemoryHistory(torch, str(tmp_path)).start()
    observers[0](0, 1, 2, 3)
    at_exit[0]()
    assert postmortem.read_memory(tmp_path).out_of_memory_ranks == [2]


@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), max_size=3))
def test_a_damaged_snapshot_gives_an_answer_or_a_sentence(tmp_path, changes):
    data = bytearray(pickle.dumps(training(3, fails=100)))
    for at, byte in changes:
        data[at % len(data)] = byte
    (path := tmp_path / "memory.pickle").write_bytes(data)
    try:
        evidence = postmortem.read_evidence(path)
    except InputError as error:
        assert "memory.pickle" in str(error)
        return
    assert postmortem.explain(evidence).message
    assert not evidence.memory or (evidence.memory.figures() and len(evidence.memory.timeline()))
