"""The file readers, on real captures and on files as people and spreadsheets save them."""

import gzip
import shutil
import zlib

import numpy as np
import pytest

from leverbook import InputError
from leverbook.telemetry import (
    gpu_usage,
    host_usage,
    measure_energy,
    read_telemetry,
    reported_figures,
)
from leverbook.telemetry.synthetic import Exported
from support.telemetry import START_S, export, exposition, job, load


@pytest.fixture
def captures(data):
    return data / "telemetry"


def test_omnistats_export_and_its_csv_agree(captures):
    exported = read_telemetry(captures / "omnistat-host.jsonl.gz")
    hosts = [
        host_usage(t, gpu_usage(t)).iloc[0]
        for t in (exported, read_telemetry(captures / "omnistat-csv"))
    ]
    assert (exported.job, exported.hosts, exported.gpus) == ("4242", ["node01"], [])
    assert hosts[0].cpu_busy_cores == pytest.approx(2, abs=0.05)
    for figure in ("cpu_busy_pct", "peak_memory_pct", "io_write_mb_per_s", "network_rx_mb_per_s"):
        assert hosts[1][figure] == pytest.approx(hosts[0][figure], rel=0.01)
    assert reported_figures(exported).to_dict("records")[0]["values"] == 23
    assert measure_energy(exported).energy_j is None


def test_a_marker_can_be_the_window(captures):
    marked = read_telemetry(captures / "omnistat-host.jsonl.gz", window=["epoch2"])
    assert marked.window.start_s == pytest.approx(1798188582.677)
    with pytest.raises(InputError, match="epoch1 and epoch2"):
        read_telemetry(captures / "omnistat-host.jsonl.gz", window=["epoch3"])


def test_three_logs_of_one_mi300x_node_give_the_published_figures(captures, tmp_path):
    for path in captures.glob("mi300x-*.csv"):
        shutil.copy(path, tmp_path)
    telemetry = read_telemetry(tmp_path)
    energy, gpus = measure_energy(telemetry), gpu_usage(telemetry)
    assert energy.energy_j == pytest.approx(3_712_056, abs=1)
    assert energy.gpus.energy_j[0] == pytest.approx(890_775, abs=1)
    assert gpus.utilization_pct[0] == pytest.approx(26.9, abs=0.1)
    assert list(gpus.used) == [True] + [False] * 7


def test_a_log_without_an_index_cycles_through_its_gpus(captures):
    path = captures / "h100x8-training-nvidia-smi.csv.gz"
    rows = gzip.decompress(path.read_bytes()).decode().splitlines()[1:]
    watts = np.array([float(row.split(",")[1][:-2]) for row in rows]).reshape(-1, 8)
    assert list(gpu_usage(read_telemetry(path)).peak_power_w) == list(watts.max(axis=0))


def test_a_log_without_power_has_unknown_energy(captures):
    telemetry = read_telemetry(captures / "a6000x2-nvidia-smi.csv")
    assert list(gpu_usage(telemetry).used) == [True, False]
    assert measure_energy(telemetry).energy_j is None
    assert "power" in measure_energy(telemetry).unknown["energy_j"]


@pytest.mark.parametrize(
    ("name", "count", "watts"),
    [("dcgm-exporter-h100.prom", 8, 113.611), ("amd-device-metrics-exporter-mini.prom", 1, 41)],
)
def test_a_single_scrape_gives_levels_and_no_energy(captures, name, count, watts):
    telemetry = read_telemetry(captures / name)
    gpus = gpu_usage(telemetry)
    assert (len(gpus), gpus.power_w[0]) == (count, watts)
    assert measure_energy(telemetry).energy_j is None


def test_omnistats_report_card_has_no_samples_to_read(captures):
    with pytest.raises(InputError, match="omnistat-query --export"):
        read_telemetry(captures / "omnistat-query-report-tuolumne.txt")


NVIDIA = "timestamp, index, power.draw [W], utilization.gpu [%], memory.used [MiB]\n" + "".join(
    f"2026/03/14 10:00:0{second}.500, {gpu}, {300.25 + gpu} W, 90 %, 20480 MiB\n"
    for second in range(5)
    for gpu in range(2)
)
BARE = NVIDIA.replace(" W,", ",").replace(" %,", ",").replace(" MiB\n", "\n")
GERMAN = BARE.replace(", ", ";").replace(".25", ",25").replace("20480", "20.480")
SAVED = {
    "as written": NVIDIA.encode(),
    "no units": BARE.encode(),
    "mark and CRLF": NVIDIA.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16 with tabs": NVIDIA.replace(", ", "\t").encode("utf-16"),
    "decimal commas": GERMAN.encode(),
    "units keep their points": NVIDIA.replace(", ", ";").encode(),
    "quoted commas": "\n".join(
        '"' + row.replace(";", '","') + '"' for row in GERMAN.splitlines()
    ).encode(),
    "thousands": BARE.replace(" 20480", '"20,480"').encode(),
    "day first": GERMAN.replace("2026/03/14", "14.03.2026").replace(".500", ",500").encode(),
    "month first": BARE.replace("2026/03/14", "3/14/2026").replace(".500", ".500 AM").encode(),
    "title and blanks": (
        "sep=;\nLäufe, März;;;;\n;;;;\n" + GERMAN.replace("\n", "\n;;;;\n")
    ).encode("cp1252"),
    "cut off": (NVIDIA + "2026/03/14 10:00:05.500, 0, 3").encode(),
    "two logs joined": (NVIDIA + NVIDIA).encode(),
    "compressed": gzip.compress(NVIDIA.encode()),
    "compressed in parts": gzip.compress(NVIDIA[:99].encode())
    + gzip.compress(NVIDIA[99:].encode()),
    "compressed and padded": gzip.compress(NVIDIA.rstrip().encode()) + bytes(99),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_log_reads_the_same_however_it_was_saved(form, tmp_path):
    (tmp_path / "log.csv").write_bytes(SAVED[form])
    telemetry = read_telemetry(tmp_path / "log.csv")
    assert str(telemetry.span) == "2026-03-14 10:00:00 to 2026-03-14 10:00:04 UTC"
    assert measure_energy(telemetry).energy_j == pytest.approx(4 * (300.25 + 301.25))
    assert list(gpu_usage(telemetry).peak_memory_gib) == [20, 20]
    assert not telemetry.warnings


def test_amd_smis_watch_output(tmp_path):
    header = "timestamp,gpu,gfx_activity,vcn_activity,socket_power,gfx_0_clk,edge,hotspot,mem\n"
    ticks = [
        f"{header}{1786553852 + second},0,80,\"['N/A', 'N/A']\",{watts},2100,N/A,71,55\n\n"
        for second, watts in enumerate(["700", "N/A", "700"])
    ]
    (tmp_path / "log.csv").write_text("'CTRL' + 'C' to stop watching output:\n" + "".join(ticks))
    gpu = gpu_usage(read_telemetry(tmp_path / "log.csv")).iloc[0]
    assert (gpu.power_w, gpu.busy_clock_mhz, gpu.peak_temperature_c) == (700, 2100, 71)


def test_omnistats_gpu_csv_from_a_spreadsheet(tmp_path):
    power = "rocm_average_socket_power_watts"
    rows = [
        "Job 7;;",
        f"metric;{power};{power}",
        "instance;node01;node02",
        "card;0;0",
        "timestamp;;",
    ]
    rows += [
        f"14.03.2026 10:00:0{second};500,5;{'' if second == 2 else 400}" for second in range(5)
    ]
    (tmp_path / "omnistat-rocm.gpu.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    telemetry = read_telemetry(tmp_path, "7")
    assert list(gpu_usage(telemetry).power_w) == [500.5, 400]
    assert "names no jobs" in telemetry.warnings[0]


def test_logs_of_several_hosts_are_named_after_their_files(tmp_path):
    for host in ("gpu10", "gpu9"):
        (tmp_path / f"{host}.csv").write_text(NVIDIA)
    (tmp_path / "notes.csv").write_text("a,b\n1,2\n")
    telemetry = read_telemetry(tmp_path)
    assert telemetry.hosts == ["gpu9", "gpu10"]
    assert "notes.csv" in telemetry.warnings[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"index, power.draw [W]\n0, 70 W\n", "'timestamp' column"),
        (NVIDIA.splitlines()[0].encode(), "no samples"),
        (b"timestamp,index,power.draw\n" + b"3/14/2026 10:00,0,70\n" * 9, "lost their seconds"),
        (b"timestamp,gpu,socket_power\n" + b"1.78655E+09,0,70\n" * 9, "lost their seconds"),
        (b"timestamp,index,power.draw\n00:01.5,0,70\n00:02.5,0,70\n", "have no date"),
        (BARE.replace(".25", ",25").encode(), "more cells in a row than headings"),
        (gzip.compress(NVIDIA.encode(), mtime=0)[:20], "cannot be read"),
        (gzip.compress(NVIDIA.encode(), mtime=0)[:-8] + bytes(8), "cannot be read"),
        (b"PK\x03\x04", "save it as CSV"),
        (b'{"traceEvents": []}', "not a VictoriaMetrics export"),
        (b'{"metric":{"__name__":"up"},"values":[1],"timestamps":[1]}', "any metric that"),
        (b'{"format": 2, "host": "a"}', "later release"),
        (bytes(range(256)) * 9, "header row"),
    ],
)
def test_bad_files_are_refused_with_their_cause(content, cause, tmp_path):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(InputError, match=f"bad: .*{cause}"):
        read_telemetry(tmp_path / "bad")


def test_an_export_survives_a_cut_line_nulls_and_duplicates(tmp_path):
    path = export(tmp_path, job(seconds=10) * 2)
    stale = (
        b'{"metric":{"__name__":"rocm_sclk_clock_mhz"},"values":[null,"Inf"],"timestamps":[1,2]}\n'
    )
    path.write_bytes(stale + path.read_bytes()[:-30])
    telemetry = read_telemetry(path)
    assert measure_energy(telemetry).energy_j == pytest.approx(8 * 600 * 10)
    assert "damaged lines were skipped (1;" in telemetry.warnings[0]


@pytest.mark.parametrize("name", ["h100x8-training-nvidia-smi.csv.gz", "omnistat-host.jsonl.gz"])
@pytest.mark.parametrize("kept", [0.6, 0.9])
def test_a_cut_off_gzip_file_gives_its_whole_lines(captures, tmp_path, name, kept):
    packed = (captures / name).read_bytes()
    (tmp_path / name).write_bytes(packed := packed[: int(kept * len(packed))])
    lines = zlib.decompressobj(31).decompress(packed).rpartition(b"\n")[0]
    (tmp_path / "plain").write_bytes(lines + b"\n")
    telemetry = read_telemetry(tmp_path / name)
    assert telemetry.table().equals(read_telemetry(tmp_path / "plain").table())
    assert f"{name}: is cut off" in telemetry.warnings[0]


def test_the_text_format_gives_the_same_table_as_json_lines(tmp_path):
    samples = job(seconds=5, noise=0.1)
    (tmp_path / "scrapes.prom").write_text("".join(map(exposition, samples)))
    assert read_telemetry(tmp_path / "scrapes.prom").table().equals(load(tmp_path, samples).table())


@pytest.mark.parametrize(
    ("labels", "power", "energy", "per_joule"),
    [
        (
            {"instance": "n1:8001", "card": "3"},
            "rocm_average_socket_power_watts",
            "rocm_energy_joules",
            1,
        ),
        (
            {"instance": "10.0.0.7:9400", "Hostname": "n1.example.org", "gpu": "3", "hpc_job": "9"},
            "DCGM_FI_DEV_POWER_USAGE",
            "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION",
            1e3,
        ),
        (
            {"hostname": "n1", "gpu_id": "3"},
            "amd_gpu_package_power",
            "amd_gpu_energy_consumed",
            1e6,
        ),
    ],
)
def test_each_exporters_names_and_units(labels, power, energy, per_joule, tmp_path):
    seconds = np.arange(11.0)
    values = {power: np.full(11, 500.0), energy: (7e6 + 510 * seconds) * per_joule}
    samples = [Exported(labels | {"__name__": n}, START_S + seconds, v) for n, v in values.items()]
    gpu = measure_energy(load(tmp_path, samples)).gpus.iloc[0]
    assert (gpu["name"], gpu.energy_j, gpu.integrated_j) == ("n1 GPU 3", pytest.approx(5100), 5000)
