"""Setting modes and running benchmarks, against the stand-in node's executables."""

import pytest

from leverbook.hardware.partitions import Sweep, commands, processes
from support.amd_node import BENCHMARK, CARD, plan, run_sweep, wait_until

pytestmark = pytest.mark.slow


def starts(node, mode):
    return sorted((s for s in node.log("starts") if s["mode"] == mode), key=lambda s: s["hsa"])


@pytest.mark.parametrize("release", [7, 6.4, 6.2])
@pytest.mark.long_after_first
def test_a_load_in_proportion_to_units_gives_equal_totals(stand_in, release):
    node = stand_in(release=release, prompt=True)
    _, rows = run_sweep(node, "SPX,DPX,QPX")
    figures = [(row["throughput"], row["latency_ms"]) for row in rows.values()]
    assert figures == [(2560, 1000), (2560, 2000), (2560, 4000)]
    assert node.modes_set() == ["DPX", "QPX", "SPX"]


def test_partitions_are_masked_in_hsa_order_whatever_was_inherited(stand_in, monkeypatch):
    for mask in commands.MASKS:
        monkeypatch.setenv(mask, "3")
    node = stand_in()
    run_sweep(node, "DPX,CPX", streams_per_partition=3)
    assert [start["hsa"] for start in starts(node, "DPX")] == [7, 8]
    cpx = starts(node, "CPX")
    assert [(s["hsa"], s["bdf"]) for s in cpx] == [(7 + i, f"{CARD}.{i}") for i in range(8)]
    assert cpx[2]["env"] == {
        "ROCR_VISIBLE_DEVICES": "9",
        "LEVERBOOK_PARTITION_MODE": "CPX",
        "LEVERBOOK_PARTITION_COUNT": "8",
        "LEVERBOOK_PARTITION_INDEX": "2",
        "LEVERBOOK_PARTITION_CU": "32",
        "LEVERBOOK_PARTITION_STREAMS_PER_PARTITION": "3",
        "LEVERBOOK_PARTITION_TOTAL_STREAMS": "24",
        "LEVERBOOK_PARTITION_PORT": "8002",
        "LEVERBOOK_PARTITION_OUTPUT_DIR": str(node.folder / "out/runs/CPX/repeat1/partition2"),
    }


def test_placeholders_are_filled_within_words_and_no_shell_runs(stand_in):
    node = stand_in()
    words = """{mode}:{partitions}:{partition_index}:{cu}:{device}:{port} {run_dir}
        '{"a": {"b": {cu}}}' {{mode}} ${HOME} '$(id)' * ;"""
    sweep, _ = run_sweep(node, "DPX", command=f"{BENCHMARK} {words}", base_port=9000)
    folder, *arguments = starts(node, "DPX")[1]["arguments"]
    filled = ["DPX:2:1:128:0:9001", folder, '{"a": {"b": 128}}']
    assert arguments == [*filled, "{mode}", "${HOME}", "$(id)", "*", ";"]
    assert any("';' is passed to it as an argument" in warning for warning in sweep.warnings)


def test_the_card_is_found_again_after_others_are_renumbered(stand_in):
    # The same bus in two domains, and a neighbour whose partitions have as many units as ours.
    node = stand_in(cards={CARD: "SPX", "0001:05:00": "SPX", "0001:15:00": "DPX"})
    sweep = plan(node, "DPX", gpu=1)
    node.put(CARD, "CPX")
    with sweep.holding_card() as held, held.trying("DPX"):
        held.run_benchmark(held.switch_to("DPX"))
    assert {entry["card"] for entry in node.log("sets")} == {"0001:05:00"}
    assert [start["bdf"] for start in starts(node, "DPX")] == ["0001:05:00.0", "0001:05:00.1"]


@pytest.mark.parametrize(
    ("name", "units", "profiles", "release"),
    [
        ("MI300A", 228, {"SPX": 1, "TPX": 3, "CPX": 6}, 7),
        ("MI308X", 80, {"SPX": 1, "CPX": 4}, 6.2),
        ("unheard of", 200, {"SPX": 1, "CPX": 5}, 6.2),
    ],
)
@pytest.mark.long_after_first
def test_cpx_is_not_always_eight(stand_in, name, units, profiles, release):
    node = stand_in(name=name, compute_units=units, profiles=profiles, release=release)
    row = run_sweep(node, "CPX")[1]["CPX"]
    assert (row["partitions"], row["throughput"]) == (profiles["CPX"], 10 * units)


def test_a_fit_that_could_not_be_forecast_is_tested_after_the_set(stand_in):
    node = stand_in(name="unheard of", release=6.2)
    row = run_sweep(node, "CPX", per_stream_gib=20.7)[1]["CPX"]
    assert (row["status"], node.log("starts")) == ("skipped", [])


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"set": {"DPX": ["STAGED"]}}, "the card reads SPX, not DPX"),
        ({"set": {"DPX": ["NOT_SUPPORTED"]}}, "NOT_SUPPORTED"),
        ({"set": {"DPX": ["SETTING_UNAVAILABLE"]}}, "memory mode rules it out"),
        ({"set": {"DPX": ["PermissionError: Command requires elevation"]}}, "pass --sudo"),
        ({"hidden": [f"{CARD}.1"]}, "1 of its 2 partitions"),
        ({"benchmark": {"DPX/1": "fail", "DPX": "hang"}}, "1 exited with 1 after printing: HIP"),
        ({"benchmark": {"DPX/1": "silent"}}, "Partition 1 left no result"),
        ({"benchmark": {"DPX/1": "repartition"}}, "Something else repartitioned"),
    ],
)
@pytest.mark.long_after_first
def test_an_expected_failure_costs_only_its_mode(stand_in, fault, reason):
    node = stand_in(**fault)
    sweep, rows = run_sweep(node, "DPX,SPX")
    assert (rows["DPX"]["status"], rows["DPX"]["throughput"]) == ("unmeasured", None)
    assert reason in rows["DPX"]["reason"]
    assert node.modes_set().count("DPX") == 1
    assert (rows["SPX"]["throughput"], node.mode(), node.running()) == (2560, "SPX", [])
    assert sweep.exit_code(anything_measured=True) == 0


def test_a_partition_that_times_out_is_killed_even_if_it_ignores_sigterm(stand_in):
    node = stand_in(benchmark={"DPX/1": "stubborn"})
    sweep, rows = run_sweep(node, "DPX", timeout_s=1)
    assert "timed out after 1 s" in rows["DPX"]["reason"]
    assert (rows["DPX"]["throughput"], node.log("sets")[-1]["running"]) == (None, [])
    assert sweep.exit_code(anything_measured=False) == 1


def test_a_server_that_detached_itself_is_stopped_with_its_run(stand_in):
    node = stand_in(benchmark={"SPX": "detach"})
    _, rows = run_sweep(node, "SPX")
    assert (rows["SPX"]["status"], len(node.log("starts")), node.running()) == ("measured", 2, [])


def test_a_busy_set_is_retried_and_late_devices_are_awaited(stand_in, monkeypatch):
    monkeypatch.setattr(commands, "SETTLE_S", 60)
    monkeypatch.setattr(commands, "BUSY_PATIENCE_S", 60)
    node = stand_in(set={"DPX": ["BUSY", "BUSY", "OK"]}, stale_reads=1)
    assert run_sweep(node, "DPX")[1]["DPX"]["partitions"] == 2
    assert node.modes_set() == ["DPX", "DPX", "DPX", "SPX"]


@pytest.mark.parametrize(
    ("choices", "reason"),
    [("S, P, X, ,,  , D, P, X", "use another release"), ("'SPX', 'CPX'", "does not support it")],
)
def test_a_mode_that_amd_smis_parser_rejects_needs_no_restore(stand_in, choices, reason):
    said = "amd-smi set: error: argument -C/--compute-partition: invalid choice: 'DPX'"
    node = stand_in(set={"DPX": [f"{said} (choose from {choices})"]})
    assert reason in run_sweep(node, "DPX")[1]["DPX"]["reason"]
    assert node.modes_set() == ["DPX"]


def test_a_failed_reading_after_a_run_is_tried_again(stand_in):
    node = stand_in()
    sweep = plan(node, "SPX")
    with sweep.holding_card() as held, held.trying("SPX"):
        layout = held.switch_to("SPX")
        for failed_reads in (1, 99):
            node.change(failed_reads=failed_reads)
            held.run_benchmark(layout)
    (trial,) = sweep.trials
    assert len(trial.runs) == 1 and "could not be read after the run" in trial.reason


def test_a_tool_that_hangs_is_ended_with_what_its_wrapper_started(tmp_path):
    script = 'trap "" TERM; sleep 300 & echo $! >"$0"; wait'
    said, succeeded = commands._run(("sh", "-c", script, str(tmp_path / "pid")), 1)
    assert (said, succeeded) == ("it did not answer within 1 s", False)
    pid = int((tmp_path / "pid").read_text())
    wait_until(lambda: not any(map(processes._is_alive, processes.identify([pid]))))


@pytest.mark.parametrize("backend", ["module://matplotlib_inline.backend_inline", "agg"])
def test_the_kernels_own_variables_do_not_reach_the_benchmark(monkeypatch, backend):
    monkeypatch.setenv("MPLBACKEND", backend)
    assert ("MPLBACKEND" in commands.unmasked_environment()) == (backend == "agg")


def test_a_job_that_arrives_during_the_sweep_is_not_evicted(stand_in):
    node = stand_in()
    sweep = plan(node, "DPX")
    with sweep.holding_card() as held, held.trying("DPX"):
        node.change(busy={f"{CARD}.0": [4242]})
        held.switch_to("DPX")
    assert "pid 4242" in sweep.trials[0].reason and node.log("sets") == []


def test_sudo_is_used_for_sets_and_profiles_only(stand_in):
    node = stand_in(needs_root=True)
    sweep, rows = run_sweep(node, "DPX")
    assert "pass --sudo" in rows["DPX"]["reason"] and not sweep.not_restored
    assert run_sweep(node, "DPX", sudo=True)[1]["DPX"]["throughput"] == 2560
    as_root = {tuple(call[3:5]) for call in node.log("calls") if call[0] == "sudo"}
    assert as_root == {("partition", "-a"), ("set", "-g")}


def test_an_earlier_result_in_the_folder_is_kept_and_not_read_again(stand_in):
    node = stand_in()
    first, _ = run_sweep(node, "SPX")
    assert run_sweep(node, "SPX", command="true")[1]["SPX"]["status"] == "unmeasured"
    assert Sweep.load(node.folder / "out" / f"earlier-{first.sweep_id}").trials == first.trials


def test_energy_is_known_only_where_the_card_reports_power(stand_in):
    node = stand_in(power_samples=6)
    row = run_sweep(node, "DPX")[1]["DPX"]
    assert row["power_w"] == pytest.approx(1090)
    assert row["per_joule"] == pytest.approx(2560 / 1090)

    node.change(power_samples=0, replies={"metric": '[{"gpu": 0, "power": "N/A"}]'})
    row = run_sweep(node, "SPX")[1]["SPX"]
    assert (row["throughput"], row["power_w"], row["energy_j"]) == (2560, None, None)
