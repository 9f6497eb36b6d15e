"""Every GPU counts once, whatever it is called and however it is split. All data is synthetic."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from leverbook.telemetry import (
    Exported,
    data_warnings,
    find_gaps,
    gpu_usage,
    measure_energy,
    read_telemetry,
)
from support.telemetry import START_S, export, job, judged, load, read_again

SECONDS = np.arange(61.0)
POWER, BUSY = "DCGM_FI_DEV_POWER_USAGE", "DCGM_FI_DEV_GPU_UTIL"


def sampled(name, values, when=slice(None), **labels):
    values = np.broadcast_to(values, SECONDS.shape).astype(float)
    return Exported({"__name__": name, **labels}, START_S + SECONDS[when], values[when])


def noisy(watts, seed):
    return (watts + np.random.default_rng(seed).normal(0, 12, len(SECONDS))).round()


def watts_of(telemetry):
    energy = measure_energy(telemetry)
    assert read_again(telemetry).energy_j == pytest.approx(energy.energy_j, rel=0.002)
    assert energy.coverage > 0.97
    return pytest.approx(energy.mean_power_w, rel=0.02)


EARLY, LATE, WHOLE = slice(0, 31), slice(31, None), slice(None)
NAMES = {
    "a pod restarts": ([("pod-a", "GPU-1", EARLY), ("pod-b", "GPU-1", LATE)], ["pod-a"]),
    "two exporters": ([("n1", "GPU-1", WHOLE), ("10.0.0.1:9400", "GPU-1", WHOLE)], ["n1"]),
    "two racks": ([("n1.a.org", "", WHOLE), ("n1.b.org", "", WHOLE)], ["n1.a", "n1.b"]),
    "a new domain": ([("n1.a.org", "", EARLY), ("n1.b.org", "", LATE)], ["n1"]),
    "short and full": ([("n1", "", WHOLE), ("n1.a.org:9400", "", WHOLE)], ["n1"]),
    "one name": ([("n1", "GPU-1", WHOLE), ("n1", "GPU-2", WHOLE)], ["n1", "n1#2"]),
    "virtual machines": ([("a", "74b5-1", WHOLE), ("b", "74b5-1", WHOLE)], ["a", "b"]),
}


@pytest.mark.parametrize("case", NAMES)
def test_nodes_are_told_apart_by_their_gpus_and_times(case, tmp_path):
    sources, hosts = NAMES[case]
    samples = [sampled(POWER, 500, when, Hostname=h, gpu="0", UUID=u) for h, u, when in sources]
    telemetry = load(tmp_path, samples)
    assert (telemetry.hosts, watts_of(telemetry)) == (hosts, 500 * len(hosts))


def rows_of(watts, offsets_s, every_s=2.0):
    return [
        (START_S + every_s * tick + offset_s + gpu / 1000, gpu, power[tick] + gpu)
        for node, (level, offset_s) in enumerate(zip(watts, offsets_s, strict=True))
        for power in [noisy(level, node)]
        for tick in range(40)
        for gpu in range(2)
    ]


def log_of(folder, rows, digits=3):
    lines = [f"{time_s:.{digits}f},{gpu},{watts}" for time_s, gpu, watts in rows]
    (folder / "log.csv").write_text("\n".join(["timestamp,index,power.draw", *lines]))
    return read_telemetry(folder / "log.csv")


@pytest.mark.parametrize(
    ("watts", "offsets_s", "arrange", "digits"),
    [
        ([650, 300], [0, 0.011], sorted, 3),
        ([600, 600], [0, 0.7], sorted, 3),
        ([600, 600, 600, 300], [0, 0.05, 0.1, 0.3], sorted, 3),
        ([600, 400], [0, 0], sorted, 0),
        ([600, 600, 200], [0, 1, 0.4], list, 3),
    ],
)
def test_nodes_that_wrote_one_log_without_names(watts, offsets_s, arrange, digits, tmp_path):
    telemetry = log_of(tmp_path, arrange(rows_of(watts, offsets_s)), digits)
    assert measure_energy(telemetry).mean_power_w == pytest.approx(2 * sum(watts), rel=0.02)
    assert f"read as {len(watts)} nodes" in telemetry.warnings[0]


def test_evenly_staggered_nodes_cannot_be_split_and_are_pointed_out(tmp_path):
    assert "may hold 2 nodes" in log_of(tmp_path, sorted(rows_of([650, 300], [0, 1]))).warnings[0]


@pytest.mark.parametrize(
    ("arrange", "every_s", "digits"),
    [(list, 1.5, 0), (list, 0.5, 0), (reversed, 1, 3), (lambda rows: sorted(rows * 2), 1, 3)],
)
def test_one_node_is_not_taken_for_two(arrange, every_s, digits, tmp_path):
    rows = [(int(t) if not digits else t, *rest) for t, *rest in rows_of([600], [0], every_s)]
    assert len(log_of(tmp_path, arrange(rows), digits).hosts) == 1


def partitions(each, labels, cards=2, repeats=True):
    """Cards at 600 W, each split into `each` GPUs that repeat its power or read 0 W."""
    samples = []
    for index in range(cards * each):
        card, part = divmod(index, each)
        own = {"instance": "n1", "card": str(index), **labels(card, part)}
        watts = noisy(600, card) + part % 2 if repeats or not part else 0
        samples += [
            sampled("rocm_average_socket_power_watts", watts, **own),
            sampled("rocm_energy_joules", 1e6 + 600 * SECONDS, **own),
            sampled("rocm_utilization_percentage", 95, **own),
            sampled("rocm_version_info", 1, **own),
        ]
    return samples


@pytest.mark.parametrize("repeats", [True, False])
@pytest.mark.parametrize(
    ("each", "labels"),
    [
        (4, lambda card, part: {"pci_bus_id": f"0000:0{card}:00.{part}"}),
        (4, lambda card, _: {"serial": f"69225100{card}"}),
        (4, lambda _, part: {"gpu_partition_id": str(part)}),
        (4, lambda *_: {"gpu_compute_partition_type": "qpx"}),
        (6, lambda *_: {"type": "AMD Instinct MI300A"}),
    ],
)
def test_a_partitioned_card_counts_once(each, labels, repeats, tmp_path):
    telemetry = load(tmp_path, partitions(each, labels, repeats=repeats))
    assert (len(telemetry.gpus), watts_of(telemetry)) == (2 * each, 1200)


def test_whole_cards_with_equal_readings_and_blank_serials_all_count(tmp_path):
    own = {"instance": "n1", "serial": "000000000000", "card_model": "AMD Instinct MI300X"}
    samples = [sampled("gpu_power_usage", 750, card=str(index), **own) for index in range(8)]
    assert watts_of(load(tmp_path, samples)) == 8 * 750


def test_mig_instances_have_their_own_utilization_and_one_power(tmp_path):
    samples = [
        sampled(name, value, Hostname="n1", gpu=gpu, GPU_I_ID=instance)
        for gpu in "01"
        for instance, busy in {"0": 0.2, "7": 0.4}.items()
        for name, value in {POWER: 240, "DCGM_FI_PROF_GR_ENGINE_ACTIVE": busy}.items()
    ]
    telemetry = load(tmp_path, samples)
    assert list(gpu_usage(telemetry).utilization_pct) == pytest.approx([20, 40, 20, 40])
    assert watts_of(telemetry) == 480


@pytest.mark.parametrize(
    ("codes", "when", "alert", "warning"),
    [
        (np.where(SECONDS < 30, 0, 79), WHOLE, "Xid 79 (the GPU fell off the bus)", ""),
        (np.where(SECONDS < 30, 31, 48), WHOLE, "Xid 48", ""),
        (48, LATE, "Xid 48", ""),
        (48, WHOLE, "", ""),
        (np.where(SECONDS < 30, 48, 0), WHOLE, "", ""),
        (np.where(SECONDS < 30, 0, 31), WHOLE, "", "Xid 31 (a bad memory address)"),
    ],
)
def test_only_a_new_hardware_xid_is_an_alert(codes, when, alert, warning, tmp_path):
    gpu = {"Hostname": "n1", "gpu": "0"}
    samples = [sampled(BUSY, 95, **gpu), sampled("DCGM_FI_DEV_XID_ERRORS", codes, when, **gpu)]
    telemetry = load(tmp_path, samples)
    found = [(c["kind"], c["verdict"], alert in c["evidence"][0]) for c in judged(telemetry)]
    assert found == [("hardware_errors", "verified", True)] * bool(alert)
    warnings = data_warnings(telemetry, gpu_usage(telemetry), find_gaps(telemetry))
    assert [warning in said for said in warnings] == [True] * bool(warning)


def test_xids_that_the_exporter_counts_by_code(tmp_path):
    gpu, counts = {"Hostname": "n1", "gpu": "0"}, {"48": 1, "79": SECONDS > 30}
    samples = [sampled("DCGM_EXP_XID_ERRORS_COUNT", n, xid=x, **gpu) for x, n in counts.items()]
    [claim] = judged(load(tmp_path, [*samples, sampled(BUSY, 95, **gpu)]))
    assert claim["evidence"] == ["n1 GPU 0: Xid 79 (the GPU fell off the bus)"]
    assert claim["verdict"] == "verified"


def test_partitions_in_amd_smis_log_are_told_by_their_readings(tmp_path):
    cards = [noisy(600, card) for card in range(2)]
    rows = [f"{START_S + t:.0f},{gpu},{cards[gpu // 8][t]}" for t in range(60) for gpu in range(16)]
    (tmp_path / "log.csv").write_text("\n".join(["timestamp,gpu,socket_power", *rows]))
    telemetry = read_telemetry(tmp_path / "log.csv")
    assert watts_of(telemetry) == 1200
    assert "read as partitions" in telemetry.warnings[0]


def run_on(nodes, ranks=()):
    ranks = pd.DataFrame(ranks, columns=["rank", "host", "gpu", "gpu_pci"])
    return SimpleNamespace(job_id=None, started=None, window=None, nodes=nodes, ranks=ranks)


def test_both_derivations_count_the_jobs_nodes_whichever_collector_saw_them(tmp_path):
    export(tmp_path, job(hosts=["node01", "spare"], seconds=60))
    rows = "".join(f"{START_S + second:.0f},0,500\n" for second in SECONDS)
    (tmp_path / "node02.amd-smi.csv").write_text(f"timestamp,gpu,socket_power\n{rows}")
    telemetry = read_telemetry(tmp_path, run=run_on(["node01.example.org", "node02"]))
    assert (telemetry.hosts, watts_of(telemetry)) == (["node01", "node02"], 4 * 600 + 500)


def test_ranks_find_their_gpus_by_pci_address(tmp_path):
    # amd-smi sorts by address, while HIP puts whole cards before partitions.
    addresses = ["0000:05:00.0", "0000:05:00.1", "0000:65:00.0", "0001:05:00.0"]
    listing = [{"gpu": index, "bdf": address} for index, address in enumerate(addresses)]
    (tmp_path / "n1.amd-smi.list.json").write_text(json.dumps(listing))
    rows = "".join(f"{START_S + t:.0f},{gpu},500,90\n" for t in SECONDS for gpu in range(4))
    (tmp_path / "n1.amd-smi.csv").write_text(f"timestamp,gpu,socket_power,gfx_activity\n{rows}")
    by_hip = ["0001:05:00", "0000:65:00", "0000:05:00", "0000:05:00", None]
    run = run_on(["n1"], [(index, "n1", index, pci) for index, pci in enumerate(by_hip)])
    telemetry = read_telemetry(tmp_path, run=run)
    assert telemetry.rank_gpus == {0: ("n1", "3"), 1: ("n1", "2"), 2: ("n1", "0"), 3: ("n1", "1")}
    assert watts_of(telemetry) == 1500
