"""Planted faults give the right figures."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leverbook import InputError
from leverbook.telemetry import (
    data_warnings,
    dropped_kernels,
    find_gaps,
    find_outliers,
    gpu_usage,
    host_usage,
    measure_counters,
    measure_energy,
    missing_metrics,
    read_telemetry,
    start_up_note,
    top_kernels,
)
from leverbook.telemetry.series import Series
from leverbook.telemetry.synthetic import MATRIX_COUNTER, Exported
from leverbook.telemetry.totals import increase, integral
from support.telemetry import START_S, changed, job, load, silenced, two_jobs, without

POWER, ENERGY, COUNTER = "socket_power", "rocm_energy", "hardware_counter"
WHOLE_J = 8 * 600 * 120
RATES = {
    "matrix_tflops": 400,
    "vector_tflops": 8,
    "hbm_read_gb_per_s": 1500,
    "hbm_write_gb_per_s": None,
}


def test_a_steady_job(tmp_path):
    telemetry = load(tmp_path, job())
    gpus, energy = gpu_usage(telemetry), measure_energy(telemetry, samples=1000)
    gpu, host = gpus.iloc[0], host_usage(telemetry, gpus).iloc[0]
    assert (gpu.utilization_pct, gpu.peak_memory_gib, gpu.uncorrectable_errors) == (96, 120, 0)
    assert gpu.xgmi_read_gb_per_s == pytest.approx(20)
    assert (host.cpu_busy_pct, host.network_rx_mb_per_s, host.io_read_mb_per_s) == (12.5, 3000, 20)
    assert energy.foms == {"energy_j": WHOLE_J, "mean_power_w": 4800, "energy_per_sample_j": 576}
    assert set(energy.gpus.method) == {"counter"}
    assert (
        not data_warnings(telemetry, gpu_usage(telemetry), find_gaps(telemetry)) + energy.warnings
    )


def test_what_was_not_measured_is_unknown_and_never_zero(tmp_path):
    samples = without(without(without(without(job(), POWER), ENERGY), COUNTER), "ras")
    telemetry = load(tmp_path, samples)
    assert gpu_usage(telemetry)[["power_w", "uncorrectable_errors"]].isna().all(axis=None)
    for figures in (measure_energy(telemetry), measure_counters(telemetry)):
        assert set(figures.foms.values()) == {None}
        assert figures.unknown.keys() == figures.foms.keys()
    assert "RAS errors" in missing_metrics(telemetry)


def test_the_next_job_on_the_same_node_stays_out(tmp_path):
    first, second = (load(tmp_path, two_jobs(), name) for name in ("4242", "4243"))
    assert measure_energy(first).energy_j == WHOLE_J
    assert (second.hosts, measure_energy(second).energy_j) == (["node02"], 4 * 200 * 120)
    with pytest.raises(InputError, match="4243 and 4242; choose one with --job"):
        load(tmp_path, two_jobs())


def test_a_requeued_job_counts_its_last_attempt(tmp_path):
    again = job(hosts=["node02"], start_s=START_S + 242, power_w=500.0, seconds=60)
    telemetry = load(tmp_path, without(two_jobs(), instance="node01") + again, "4242")
    assert measure_energy(telemetry).energy_j == 4 * 500 * 60
    assert "more than once" in telemetry.warnings[0]


def test_a_dead_exporter_is_a_gap_and_not_idle_time(tmp_path):
    telemetry = load(tmp_path, silenced(job(), 60, 999, instance="node02"))
    gaps, energy = find_gaps(telemetry), measure_energy(telemetry, samples=1000)
    assert gaps[["name", "seconds", "never_resumed"]].values.tolist() == [["node02", 60, True]]
    assert set(gpu_usage(telemetry).utilization_pct) == {96}
    assert energy.foms == {
        "energy_j": 0.75 * WHOLE_J,
        "mean_power_w": 4800,
        "energy_per_sample_j": None,
    }
    assert "lower bound: it covers 75%" in energy.warnings[0]
    assert "node02 stop" in data_warnings(telemetry, gpu_usage(telemetry), gaps)[0]


def test_a_node_that_never_reported_is_noticed(tmp_path):
    telemetry = load(tmp_path, without(job(), instance="node02"))
    assert (
        "2 nodes and only 1"
        in data_warnings(telemetry, gpu_usage(telemetry), find_gaps(telemetry))[0]
    )
    assert measure_energy(telemetry, samples=1000).energy_per_sample_j is None


def test_the_energy_counter_bridges_a_gap_and_power_does_not(tmp_path):
    samples = silenced(job(), 30, 60, instance="node01", card="2")
    assert list(find_gaps(load(tmp_path, samples)).name) == ["node01 GPU 2"]
    assert measure_energy(load(tmp_path, samples)).energy_j == WHOLE_J
    assert measure_energy(load(tmp_path, without(samples, ENERGY))).energy_j == WHOLE_J - 600 * 30


@pytest.mark.parametrize(
    ("factor", "trusted", "warned"),
    [(1.03, 1.03, False), (1.2, 1.2, True), (15.3, 1, True), (0, 1, True)],
)
def test_the_energy_counter_is_checked_against_power(factor, trusted, warned, tmp_path):
    energy = measure_energy(load(tmp_path, changed(job(), lambda _, v: v * factor, ENERGY)))
    assert energy.energy_j == pytest.approx(trusted * WHOLE_J)
    assert bool(energy.warnings) == warned


@pytest.mark.parametrize(
    ("model", "odd_watts"), [("Instinct MI250X", 0), ("Instinct MI250X", 600), ("", 0)]
)
def test_an_mi250x_modules_sensor_counts_once(model, odd_watts, tmp_path):
    samples = job(model=model)
    for card in "13":
        samples = changed(samples, lambda *_: odd_watts, POWER, card=card)
    telemetry = load(tmp_path, samples)
    energy, gpus = measure_energy(telemetry), gpu_usage(telemetry)
    assert (energy.energy_j, energy.warnings) == (WHOLE_J / 2, [])
    assert gpus.power_w.mean() == 600
    assert find_outliers(gpus, {"power_w": 0}).empty


def test_one_silent_sensor_is_not_a_shared_one(tmp_path):
    samples = changed(without(job(), ENERGY), lambda *_: 0, POWER, instance="node01", card="1")
    assert "missing for node01 GPU 1" in measure_energy(load(tmp_path, samples)).warnings[0]


@pytest.mark.parametrize(
    "window", [[40, 100], ["2026-01-01T00:00:40Z", "2026-01-01T01:01:40+01:00"]]
)
def test_a_window_leaves_out_the_start_up(window, tmp_path):
    watts = np.where(np.arange(121) < 30, 150.0, 600.0)
    assert measure_energy(load(tmp_path, job(power_w=watts), window=window)).energy_j == WHOLE_J / 2


@pytest.mark.parametrize("window", [[50, 20], [500, 600], ["soon", "later"], [1, 2, 3]])
def test_a_bad_window_is_refused(window, tmp_path):
    with pytest.raises(InputError, match="window: "):
        load(tmp_path, job(), window=window)


def test_outliers_are_named_and_noise_is_not(tmp_path):
    samples = changed(job(noise=0.05), lambda _, v: v * 0.6, "sclk", instance="node02", card="1")
    figures = {"busy_clock_mhz": 0, "power_w": 0}
    [outlier] = find_outliers(gpu_usage(load(tmp_path, samples)), figures).itertuples()
    assert (outlier.name, outlier.figure) == ("node02 GPU 1", "busy_clock_mhz")
    assert outlier.difference == pytest.approx(-0.4, abs=0.01)


@pytest.mark.parametrize("dip", [[], [50], [50, 51], range(50, 60), [0], [0, 1], [120]])
def test_counter_rates_survive_dips_to_zero(dip, tmp_path):
    samples = changed(job(), lambda t, v: np.where(np.isin(t, dip), 0, v + 1e15), COUNTER)
    counters = measure_counters(load(tmp_path, samples))
    assert (counters.mode, counters.foms) == ("constant", pytest.approx(RATES))


def test_a_counter_that_is_reset_keeps_its_rate(tmp_path):
    samples = changed(job(), lambda t, v: np.where(t < 70, v, v - v[70]), COUNTER)
    assert measure_counters(load(tmp_path, samples)).foms == pytest.approx(RATES)


def test_gpu_id_mode_lets_each_card_stand_for_the_rest(tmp_path):
    samples = [
        s
        for s in job()
        if "name" not in s.labels
        or (s.labels["name"] == "FETCH_SIZE") == (s.labels["card"] in "13")
    ]
    counters = measure_counters(load(tmp_path, samples))
    assert (counters.mode, counters.foms) == ("gpu-id", pytest.approx(RATES))
    assert counters.gpus.matrix_tflops.count() == 4


@pytest.mark.parametrize(("noise", "sets"), [(0, 2), (0.05, 2), (0.05, 3)])
def test_periodic_mode_is_recognized_and_never_differenced(noise, sets, tmp_path):
    def held(_, totals):
        return np.diff(totals)[np.arange(len(totals)) // sets * sets - 1]

    samples = changed(job(noise=noise, interval_s=2, seconds=240), held, COUNTER)
    counters = measure_counters(load(tmp_path, samples))
    assert counters.mode == "periodic"
    assert counters.foms["matrix_tflops"] == pytest.approx(400, rel=0.02)
    assert counters.foms["hbm_read_gb_per_s"] == pytest.approx(1500, rel=0.02)


def test_counters_that_seldom_rise_are_still_cumulative(tmp_path):
    counters = measure_counters(load(tmp_path, changed(job(), lambda t, _: 5 + t // 30, COUNTER)))
    assert counters.mode == "constant"


def test_one_flat_counter_needs_its_mode_to_be_given(tmp_path):
    samples = [s for s in job() if s.labels.get("name") in (None, MATRIX_COUNTER)]
    samples = changed(samples, lambda *_: 1e12 / 512, COUNTER)
    assert "set counter_mode" in measure_counters(load(tmp_path, samples)).unknown["matrix_tflops"]
    told = load(tmp_path, samples, counter_mode="periodic")
    assert measure_counters(told).foms["matrix_tflops"] == pytest.approx(1)


def test_counters_that_read_only_zeros_are_unknown(tmp_path):
    counters = measure_counters(load(tmp_path, changed(job(), lambda *_: 0, COUNTER)))
    assert counters.foms["matrix_tflops"] is None
    assert "reads 0 throughout" in counters.warnings[0]


def test_the_older_counter_name_and_the_factor_512(tmp_path):
    labels = {
        "__name__": "omnistat_rocprofiler",
        "instance": "a",
        "card": "0",
        "counter": MATRIX_COUNTER,
    }
    samples = [Exported(labels, START_S + np.arange(5.0), 1e9 * np.arange(5.0))]
    assert measure_counters(load(tmp_path, samples)).foms["matrix_tflops"] == pytest.approx(0.512)


def test_top_kernels_count_from_zero_and_only_in_the_window(tmp_path):
    def traced(metric, kernel, seconds, values):
        labels = {"__name__": f"omnistat_kernel_{metric}", "instance": "node01", "card": "0"}
        return Exported(labels | {"kernel": kernel}, START_S + np.array(seconds), np.array(values))

    samples = [
        *job(),
        traced("total_duration_ns", "gemm", [10, 50, 90], [2e9, 5e9, 9e9]),
        traced("dispatch_count", "gemm", [10, 50, 90], [20, 50, 90]),
        traced("total_duration_ns", "setup", [5], [1e9]),
        traced("dropped_dispatches", "", [60], [7]),
    ]
    whole, late = load(tmp_path, samples), load(tmp_path, samples, window=[20, 120])
    assert list(top_kernels(whole).share) == pytest.approx([0.9, 0.1])
    assert top_kernels(late)[["kernel", "gpu_s", "calls"]].values.tolist() == [["gemm", 7, 70]]
    assert "dropped 7 dispatches" in dropped_kernels(whole)[0]


@given(
    st.lists(st.tuples(st.floats(0.7, 1.9), st.integers(0, 900)), min_size=2, max_size=40),
    st.lists(st.floats(0, 80), max_size=5),
)
def test_windows_add_up_to_the_whole_for_uneven_samples(samples, cuts):
    steps, values = np.array(samples).T
    gauge = Series("power_w", "a", "0", "", steps.cumsum(), values)
    counter = Series("energy_j", "a", "0", "", steps.cumsum(), 1 + values.cumsum())
    edges = sorted([0, *cuts, 80])
    assert integral(gauge, edges).amount.sum() == pytest.approx(np.trapezoid(values, gauge.times_s))
    assert increase(counter, edges).amount.sum() == pytest.approx(values[1:].sum())


def test_start_up_is_pointed_out_when_nothing_marks_the_window(tmp_path):
    samples = job(utilization_pct=np.where(np.arange(121) < 30, 0.0, 96.0))
    [note] = start_up_note(load(tmp_path, samples))
    assert f"{8 * 600 * 90:,} J" in note
    assert "window=30,120" in note
    assert not start_up_note(load(tmp_path, samples, window=[30, 120]))


def test_real_gpus_that_spin_during_checkpoints_are_not_taken_for_busy(data):
    telemetry = read_telemetry(data / "telemetry" / "h100x8-training-nvidia-smi.csv.gz")
    warnings = data_warnings(telemetry, gpu_usage(telemetry), find_gaps(telemetry))
    assert "overstates the work of 7 of 8 GPUs" in warnings[-1]
    assert "waiting for host GPU 0, which is busy only 31%" in warnings[-1]


@pytest.mark.parametrize(("name", "blank"), [(POWER, 65_535), (COUNTER, 9.2e18)])
def test_a_sensors_all_ones_is_no_reading(tmp_path, name, blank):
    samples = changed(without(job(), ENERGY), lambda t, v: np.where(t == 50, blank, v), name)
    telemetry = load(tmp_path, samples)
    assert measure_energy(telemetry).energy_j == pytest.approx(WHOLE_J)
    assert measure_counters(telemetry).foms["matrix_tflops"] == pytest.approx(400)


def test_a_critical_temperature_is_pointed_out(tmp_path):
    hot = changed(job(), lambda t, v: 103, "rocm_temperature_celsius", instance="node01", card="1")
    telemetry = load(tmp_path, hot)
    [warning] = data_warnings(telemetry, gpu_usage(telemetry), find_gaps(telemetry))
    assert warning.startswith("node01 GPU 1 reached 103")


def test_impossible_parameters_are_refused(tmp_path):
    with pytest.raises(InputError, match="clock_offset_s"):
        load(tmp_path, job(), clock_offset_s=1e12)
    with pytest.raises(InputError, match="samples: is -5"):
        measure_energy(load(tmp_path, job()), samples=-5)
