"""Figures from journals that are written here: those of a GPU job, and damaged ones."""

import json
import shutil

import pytest
from hypothesis import given

from leverbook import InputError
from leverbook.reports import launch as report
from leverbook.reports.launch.figures import measurement_fields
from leverbook.runs import Manifest, ProfiledSteps, Schedule, WorkloadRecord, create_run, read_run
from leverbook.traces import matrix_tflops, read_recording, sample_folder, summarize
from support.mutations import mutated_bytes, mutated_json


def events(step_s=0.5, samples=4, **facts):
    """A synthetic journal of twelve steps."""
    steps = range(1, 13)
    observed = {"embeddings": True}
    return [
        {
            "event": "training",
            "world_size": 1,
            "rule": "the updates",
            "level": 3,
            "observed": observed,
        }
        | facts,
        {
            "event": "steps",
            "first": 1,
            "ends": [step * step_s for step in steps],
            "losses": [[step, 2.0] for step in steps],
            "epoch_ends": [6],
            "script_profiles": [],
            "batches": [[(step - 0.9) * step_s, step, samples, 40] for step in steps],
            "inputs": [[(step - 0.8) * step_s, step, samples, 40, samples] for step in steps],
            "pauses": [[9, "checkpoint", 0.1]],
            "peak_bytes": 2**31,
            "optimizer_calls": 12,
        },
        {
            "event": "parts",
            "steps": 2,
            "parts": [["forward", "Net", "Net", 0.4], ["loader", None, None, 0.6]],
            "lines": [["train.py:3", "main", "loader", 0.6]],
        },
        {"event": "end", "stopped": False, "device_seconds": None},
    ]


def lines(journal):
    return "".join(json.dumps(event) + "\n" for event in journal).encode()


def run_of(folder, *journals):
    schedule = Schedule(5, profile=ProfiledSteps(3, 4, [0]))
    if not folder.joinpath("ranks").exists():
        create_run(folder, Manifest(WorkloadRecord("w", "w", [], warmup_steps=2), schedule))
    for rank, journal in enumerate(journals):
        (folder / "ranks" / f"{rank}.jsonl").write_bytes(journal)
    return read_run(folder)


@pytest.mark.parametrize(("replicas", "rate"), [(2, 16), (1, 8)])
def test_samples_count_once_for_each_replica(tmp_path, replicas, rate):
    journal = lines(events(world_size=2, replicas=replicas))
    foms = run_of(tmp_path, journal, journal).foms
    assert (foms["samples_per_s"], foms["tokens_per_s"]) == (rate, 10 * rate)
    assert foms["peak_memory_gb"] == 2


def test_steps_that_the_wall_clock_belies_are_no_measurement(tmp_path):
    journal = events()
    journal[-1]["device_seconds"] = 1.75
    run = run_of(tmp_path, lines(journal))
    assert "16.0 samples/s, and the wall clock gives 8.0" in run.measurement_warnings[0]
    assert not run.witness.is_stated_count


def test_mfu_is_the_traces_flops_over_the_timed_step_and_the_peak(tmp_path):
    """The trace is the synthetic sample, whose products are all in BF16."""
    trace = sorted(sample_folder().glob("*.json*"))[0]
    summary = summarize(trace)
    run = run_of(tmp_path, lines(events(2 * summary.step_ms / 1000, gpu_name="MI300X")))
    assert report.run_figures(run)["mfu"] is None
    shutil.copy(trace, tmp_path / "traces")
    traced = matrix_tflops(read_recording(trace)) / summary.peak.matrix_tflops["bf16"]
    foms = report.run_figures(run)
    assert foms["mfu"] == pytest.approx(traced / 2)
    assert "mfu" not in report.run_result(run, foms)["unknown"]


@given(mutated_json(events()).map(lines) | mutated_bytes(lines(events())))
def test_a_damaged_journal_gives_figures_or_is_refused(tmp_path, journal):
    try:
        run = run_of(tmp_path, journal)
        measurement_fields(run), run.steps, run.ranks, run.losses, run.measurement_warnings
    except InputError as error:
        assert "0.jsonl" in str(error)
    else:
        assert run.unknown.keys() == {name for name, value in run.foms.items() if value is None}


def test_the_headline_names_the_rule_the_phases_and_what_slow_steps_cost(tmp_path):
    journal = events()
    journal[1]["ends"][8:] = [end + 1.5 for end in journal[1]["ends"][8:]]
    journal[1]["pauses"] = [[9, "checkpoint", 1.4]]
    said = " ".join(map(" ".join, report.run_points(run_of(tmp_path, lines(journal)))))
    assert "The steps are the updates;" in said
    assert "A step goes to data loading 60%, forward 40%." in said
    assert "A few slow steps take 30% of the time: checkpoint." in said
