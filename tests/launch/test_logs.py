"""Figures from logs: real HydraGNN captures, and the faults that broke other parsers."""

import io

import pytest

from leverbook.runs.logs import compile_pattern, log_lines, read_known_lines, read_pattern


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
