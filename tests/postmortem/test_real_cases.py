"""Every captured hang, snapshot and log gives its recorded answer."""

import json
import shutil

import pytest

from leverbook import postmortem
from support import SHARED_DATA


def cases(*folders):
    files = [SHARED_DATA / folder / "expected.json" for folder in folders]
    return [
        pytest.param(file.parent / name, expected, id=name)
        for file in files
        if file.exists()
        for name, expected in json.loads(file.read_text()).items()
    ]


def explain(path):
    return postmortem.explain(postmortem.read_evidence(path))


@pytest.mark.parametrize(("path", "expected"), cases("hangs", "failed-logs", "memory-snapshots"))
def test_cause_and_ranks(path, expected):
    finding = explain(path)
    assert (finding.cause, finding.ranks) == (expected["cause"], expected["culprit_ranks"])


@pytest.mark.parametrize(("path", "expected"), cases("memory-snapshots"))
def test_memory_figures(path, expected):
    memory = postmortem.read_evidence(path).memory
    figures, wanted = memory.figures(), dict(expected["memory"])
    for name, value in wanted.pop("oom", {}).items():
        assert figures["oom"][name] == value
    # The reference does not read the stacks of the oldest format, so its one group is our sum.
    if whole := wanted.pop("largest_at_dump", None):
        assert memory.by_line()[["bytes", "blocks"]].sum().tolist() == [
            whole[0]["bytes"],
            whole[0]["blocks"],
        ]
    assert {name: figures[name] for name in wanted} == wanted
    assert memory.by_kind()["bytes"].sum() == memory.by_line()["bytes"].sum() == memory.peak_bytes
    kinds = memory.timeline().filter(postmortem.KINDS)
    assert kinds.sum(axis=1).max() == memory.peak_bytes


def test_adam_keeps_twice_the_parameters_and_the_gradients_match_them(data):
    path = data / "memory-snapshots/training_cache_released.pickle.gz"
    held = postmortem.read_evidence(path).memory.by_kind().set_index("kind")["bytes"]
    assert held["gradients"] == pytest.approx(held["parameters"], rel=0.02)
    assert held["optimizer state"] == pytest.approx(2 * held["parameters"], rel=0.02)


def test_true_need_is_not_called_fragmentation(data):
    finding = explain(data / "memory-snapshots/three_gpus_out_of_memory.pickle.gz")
    assert "true need" in finding.message
    assert finding.remedy.startswith("Checkpoint activations, first around models.py:174")


def test_the_figures_in_a_logged_error_show_fragmentation(data):
    finding = explain(data / "failed-logs/cuda_out_of_memory_then_timeouts.log")
    assert "Rank 5 on gpu02" in finding.message
    assert "expandable_segments" in finding.remedy
    assert str(finding.where) == "model.py:88 in forward"


@pytest.mark.parametrize(("path", "expected"), cases("hangs"))
def test_losing_any_one_dump_never_blames_an_innocent_rank(path, expected, tmp_path):
    files = sorted(path.iterdir())
    for lost in files:
        folder = tmp_path / lost.name
        folder.mkdir()
        for file in set(files) - {lost}:
            (folder / file.name).symlink_to(file)
        assert set(explain(folder).ranks) <= set(expected["culprit_ranks"]), lost.name


def test_a_log_split_by_rank_gives_the_same_answer(data, tmp_path):
    for line in (data / "failed-logs/gloo_size_mismatch.log").read_text().splitlines(True):
        with (tmp_path / f"rank-{line[0]}.log").open("a") as file:
            file.write(line[3:])
    assert explain(tmp_path).ranks == [3]


def test_an_error_in_the_log_explains_the_hang_in_the_dumps(data, tmp_path):
    shutil.copytree(
        data / "hangs/gloo_rank_never_joins", tmp_path / "dumps", copy_function=shutil.copyfile
    )
    shutil.copyfile(data / "failed-logs/torchrun_key_error.log", tmp_path / "slurm-7.out")
    finding = explain(tmp_path)
    assert (finding.cause, finding.ranks, finding.where.line) == ("script_error", [2], 12)
