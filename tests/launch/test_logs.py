"""Figures from logs: real HydraGNN captures, and the faults that broke other parsers."""

import functools
import io
import json
import math
from unittest import mock

import pytest
import yaml
from hypothesis import given
from tqdm import tqdm

from leverbook.runs.logs import (
    compile_pattern,
    log_lines,
    read_known_lines,
    read_logs,
    read_pattern,
)
from support import SHARED_DATA
from support.mutations import mutated_bytes


def bar(done, total, rate, label="Train", rest=""):
    return f"\r{label}: {100 * done // total:3d}%|███ | {done}/{total} [00:10<00:00, {rate}{rest}]"


def known(text, warmup=5):
    return read_known_lines(io.StringIO(text, newline=None), warmup)


def by_pattern(text, pattern, warmup=2):
    return read_pattern(text.splitlines(), compile_pattern(pattern, "test"), warmup)


def test_a_real_hydragnn_log_without_its_first_and_its_profiled_epoch(data):
    lines = [*log_lines(data / "hydragnn/2rank.stderr"), *log_lines(data / "hydragnn/2rank.stdout")]
    figures = read_known_lines(lines, 5)
    assert figures.step_time_s == pytest.approx((1 / 33.08 + 1 / 40.06) / 2)
    assert (figures.steps_per_epoch, figures.steps_done, figures.timed_steps) == (14, 56, 28)
    assert figures.losses == {1: 7858.67285156, 2: 500.35369873, 3: 109.62846375, 4: 32.12419891}
    assert figures.validation_losses[4] == 23.36638641


def test_a_real_run_log_has_losses_and_no_pace(data):
    figures = read_known_lines(log_lines(data / "hydragnn/1rank.run.log"), 5)
    assert (len(figures.losses), figures.step_time_s) == (4, None)


def test_two_closing_bars_are_one_epoch_and_both_units_are_read():
    def epoch(smoothed, mean):
        return bar(0, 50, "?it/s") + bar(50, 50, smoothed) + bar(50, 50, mean) + "\n"

    text = epoch("9s/it", "9.00s/it") + epoch("7s/it", " 1.50s/it") + epoch("9it/s", "2.00it/s")
    figures = known(text)
    assert (figures.step_time_s, figures.steps_done) == (1.0, 150)


def test_a_line_glued_to_a_bar_is_found():
    glued = bar(50, 50, "1.00s/it") + "0: Epoch: 00, Train Loss: 8.5, Val Loss: 7.5, Test Loss: 9"
    assert known(glued).losses == {1: 8.5}


def test_the_bars_of_two_ranks_count_once():
    epoch = "".join(bar(done, 10, "2.00s/it") for done in (0, 0, 5, 4, 10, 9, 10))
    assert known(epoch * 3).steps_done == 30


def test_a_single_bar_is_read_after_its_warm_up():
    rates = {1: "30.00s/it", 4: "8.00s/it", 20: "2.00s/it", 60: "2.00s/it", 100: "2.50s/it"}
    figures = known("".join(bar(n, 100, r, "Epoch 0", f", loss={1 / n}") for n, r in rates.items()))
    assert (figures.step_time_s, figures.losses[100]) == (2.0, 0.01)


def test_other_bars_are_not_steps():
    labels = ("Loading checkpoint shards", "Validate", "Generating train split", "Epochs")
    assert not known("".join(bar(n, 20, "1.00s/it", label) for label in labels for n in (9, 20)))


def test_a_pattern_through_prefixes_repeats_commas_and_pairs():
    lines = [
        f"[rank{rank}]: step: {step} loss: {9 - step} tps: {rate} ms: {ms}/99.0"
        for step, rate, ms in [(1, "5", 900), (2, "7", 800), (3, "1,000", 10), (4, "3,000", 30)]
        for rank in (0, 1)
    ]
    pattern = (
        r"^step: (?P<step>\d+) loss: (?P<loss>\S+) tps: (?P<samples_per_s>\S+) "
        r"ms: (?P<step_time_ms>\S+)"
    )
    figures = by_pattern("\n".join(lines), pattern)
    assert figures.step_time_s == pytest.approx(0.02)
    assert figures.samples_per_s == pytest.approx(1500)
    assert (figures.steps_done, figures.losses) == (4, {1: 8, 2: 7, 3: 6, 4: 5})


def test_a_line_every_hundred_steps_loses_its_first_mean():
    text = "it 100 9.0 s\nit 200 1.0 s\nit 300 1.0 s"
    assert by_pattern(text, r"it (?P<step>\d+) (?P<step_time_s>\S+) s").step_time_s == 1


def test_a_pattern_that_matches_nothing_gives_nothing():
    assert not by_pattern("throughput 5", r"tps (?P<samples_per_s>\S+)")


@pytest.mark.parametrize("prefixes", [[""], ["[rank0]: ", "[rank1]: "]])
def test_steps_that_are_counted_anew_in_each_epoch(prefixes):
    text = "\n".join(
        f"{prefix}it {step} loss {9 - 4 * epoch - step} in {1 + epoch} s"
        for epoch in (0, 1)
        for prefix in prefixes
        for step in range(4)
    )
    figures = by_pattern(text, r"it (?P<step>\d+) loss (?P<loss>\S+) in (?P<step_time_s>\S+)")
    assert list(figures.losses.values()) == [9, 8, 7, 6, 5, 4, 3, 2]
    assert (figures.steps_done, figures.step_time_s) == (8, pytest.approx(10 / 6))


def test_a_bar_that_counts_images_does_not_count_steps():
    assert not known(bar(640, 1280, "320.00img/s") + bar(1280, 1280, "320.00img/s"))


def test_bars_that_are_wiped_before_they_reach_their_end():
    text = "".join(
        bar(0, 20, "?it/s") + bar(9, 20, rate) + bar(18, 20, rate)
        for rate in ("9.00s/it", "2.00s/it", "2.00s/it")
    )
    figures = known(text)
    assert (figures.steps_done, figures.steps_per_epoch, figures.step_time_s) == (58, 20, 2)


CASES = SHARED_DATA / "reported" / "log"


@pytest.mark.parametrize("name", sorted(path.name for path in CASES.glob("*")) or ["absent"])
def test_a_log_that_users_reported(data, name):
    folder = CASES / name
    text = yaml.safe_load((folder / "workload.yaml").read_text()).get("log_pattern")
    logs = sorted(folder.glob("rank-*.log"))
    figures = read_logs(logs, text and compile_pattern(text, name), 5, len(logs))
    found = {"foms.step_time_s": figures.step_time_s}
    found["foms.final_loss"] = next(reversed(figures.losses.values()), None)
    [checks] = json.loads((folder / "case.json").read_text())["passes_if_any"]
    for check in checks:
        if "near" in check:
            assert found[check["field"]] == pytest.approx(check["near"], rel=check["within"])
        else:
            assert check["min"] <= found[check["field"]] <= check["max"]


def drawn(draw):
    """Return what the real tqdm prints. `draw` gets a maker of bars, and a way to pass time."""
    out, now = io.StringIO(), [0.0]

    def wait(seconds):
        now[0] += seconds

    with mock.patch("tqdm.std.time", lambda: now[0]):
        draw(functools.partial(tqdm, file=out), wait)
    return out.getvalue()


def without_a_total(bar, wait):
    for step in bar(step for step in range(60)):
        wait(0.5 if step else 3)


def means_since_the_start(bar, wait):
    for step in bar(range(100), desc="Epoch 0", smoothing=0):
        wait(0.5 if step else 90)


def means_with_no_label(bar, wait):
    for step in bar(range(400), smoothing=0):
        wait(0.5 if step else 90)


def within_a_bar_of_epochs(bar, wait):
    for _ in bar(range(8)):
        for _ in bar(range(20), leave=False):
            wait(0.5)


def after_preparing_data(bar, wait):
    for _ in bar(range(5000), desc="Map", unit=" examples"):
        wait(0.01)
    for _ in bar(range(30)):
        wait(0.5)
    for _ in bar(range(200), desc="Testing"):
        wait(0.2)


def with_unlabelled_evaluations(bar, wait):
    for step in bar(range(90)):
        wait(0.5)
        for _ in bar(range(150), leave=False) if step % 45 == 40 else ():
            wait(0.1)


def with_a_labelled_evaluation_after_each_epoch(bar, wait):
    for epoch in range(3):
        for _ in bar(range(30), desc=f"Epoch {epoch + 1}/3"):
            wait(0.5)
        for _ in bar(range(300), desc=f"Epoch {epoch + 1}/3 [val]"):
            wait(0.1)


@pytest.mark.parametrize(
    "draw",
    [
        without_a_total,
        means_since_the_start,
        means_with_no_label,
        within_a_bar_of_epochs,
        after_preparing_data,
        with_unlabelled_evaluations,
        with_a_labelled_evaluation_after_each_epoch,
    ],
)
def test_real_bars_around_a_step_of_half_a_second(draw):
    assert known(drawn(draw)).step_time_s == pytest.approx(0.5, rel=0.05)


@pytest.mark.parametrize("stand_in", ["-1.0000", "0.0", "nan"])
def test_a_pipelines_stand_in_for_the_loss_is_passed_over(stand_in):
    text = "".join(f"it {n} loss {stand_in}\nit {n} loss {9 - n}\n" for n in range(1, 6))
    figures = by_pattern(text, r"it (?P<step>\d+) loss (?P<loss>\S+)")
    assert (figures.losses[5], figures.is_pipelined) == (4, True)


@pytest.mark.parametrize("stand_in", ["-1", "nan"])
def test_a_pipelines_ranks_in_logs_of_their_own_are_one_replica(tmp_path, stand_in):
    logs = [tmp_path / "rank-0.log", tmp_path / "rank-1.log"]
    for log, loss in zip(logs, (stand_in, "2.5"), strict=True):
        log.write_text(f"loss {loss} in 9 ms\n" * 9)
    pattern = compile_pattern(r"loss (?P<loss>\S+) in (?P<step_time_ms>\S+)", "test")
    figures = read_logs(logs, pattern, 2, 2)
    assert (figures.losses[9], figures.last_stages) == (2.5, 1)


SAMPLE = "".join(bar(n, 9, "2.00s/it", rest=", loss=1.5") for n in (0, 7, 8, 9)) * 2
SAMPLE += "\nEpoch: 0, Train Loss: 2\n" + "".join(f"it {n} loss 2.5 9 ms\n" for n in range(5))


@given(mutated_bytes(SAMPLE))
def test_a_damaged_log_is_read_as_far_as_it_can_be(damaged):
    text = damaged.decode(errors="replace")
    pattern = r"it (?P<step>\S+) loss (?P<loss>\S+) (?P<step_time_ms>\S+)"
    for figures in known(text), by_pattern(text, pattern):
        assert figures.step_time_s is None or 0 < figures.step_time_s < math.inf
