"""What the SMI tools and servers print. The layouts follow their sources; the numbers are ours."""

import gzip
import json
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leverbook import InputError
from leverbook.telemetry import (
    data_warnings,
    find_gaps,
    gpu_usage,
    host_usage,
    json_lines,
    measure_counters,
    measure_energy,
    read_telemetry,
)
from leverbook.telemetry.sources import files
from support.mutations import mutated_bytes
from support.telemetry import job

pytestmark = pytest.mark.slow


def ticks(template, header=""):
    """Five samples, a second apart. `@` stands for the second."""
    return header + "".join(template.replace("@", str(second)) for second in range(5))


BANNER = "'CTRL' + 'C' to stop watching output:\n"
ROCM_HEADER = (
    "device,Temperature (Sensor junction) (C),sclk clock speed:,Max Graphics Package Power (W),"
    "Average Graphics Package Power (W),GPU use (%),VRAM Total Used Memory (B)\n"
)
ROCM_ROW = "card0,70.0,(1700Mhz),750.0,500.0,35,68719476736\n"
DMON = "gpu pwr gtemp mtemp sm mem enc dec jpg ofa mclk pclk fb bar1\n"
DMON_ROW = "0 500 70 - 35 12 0 0 - - 2619 1700 65536 3\n"
LOGS = {
    "monitor, ROCm 6.3": ticks(
        "178000000@,0,500,70,47,35,1700,12,1300,65536,196592\n",
        "timestamp,gpu,power_usage,hotspot_temperature,memory_temperature,gfx,gfx_clock,mem,"
        "mem_clock,vram_used,vram_total\n",
    ),
    "monitor, ROCm 7": ticks(
        "timestamp,gpu,xcp,power_usage,hotspot_temperature,memory_temperature,gfx_clk,gfx,mem,"
        "encoder,decoder,vram_used,vram_total\n178000000@,0,0,500,70,47,1700,35,12,N/A,0,64.0,192.0\n",
        BANNER,
    ),
    "monitor as a table": ticks(
        " TIMESTAMP  GPU  POWER   GPU_T   MEM_T   GFX_CLK   GFX%   MEM%   ENC%      VRAM_USAGE\n"
        "178000000@    0  500 W   70 °C   47 °C  1700 MHz   35 %   12 %    N/A   64.0/ 96.0 GB\n",
        BANNER,
    ),
    "metric, whose columns change": ticks(
        "timestamp,gpu,gfx_activity,socket_power,gfx_0_clk,hotspot,mem,used_vram\n"
        "178000000@,0,35,500,1700,70,47,65536\n"
    )
    .replace("gpu,gfx_activity,socket_power", "gpu,socket_power,gfx_activity", 1)
    .replace("35,500", "500,35", 1),
    "rocm-smi": ticks("2026-05-28 20:26:4@," + ROCM_ROW, "timestamp," + ROCM_HEADER),
    "rocm-smi after date": ticks("Thu May 28 20:26:4@ CEST 2026\n" + ROCM_HEADER + ROCM_ROW + "\n"),
    "rocm-smi through sed": ticks("178000000@," + ROCM_HEADER + "178000000@," + ROCM_ROW),
    "dmon": ticks("20260528 20:26:4@ " + DMON_ROW, "#Date Time " + DMON + "#YYYYMMDD HH:MM:SS\n"),
    "dmon without dates": ticks("20:26:4@ " + DMON_ROW, "#Time " + DMON),
    "through srun --label": ticks(
        " 0: 2026/05/28 20:26:4@.000, 0.0, 500 W, 35 %, 70, 1700 MHz, 65536 MiB\n",
        " 0: timestamp, index, power.draw, utilization.gpu, temperature.gpu, clocks.sm, "
        "memory.used\n",
    ),
    "other units": ticks(
        "2026-05-28,20:26:4@,0,500000,35,70,1700,64 GiB\n",
        "Date,Time,index,power.draw [mW],utilization.gpu,temperature.gpu,clocks.sm,memory.used\n",
    ),
}


def read(folder, content):
    (folder / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_telemetry(folder / "log")


@pytest.mark.parametrize("form", LOGS)
def test_every_tools_log_gives_the_same_figures(form, tmp_path):
    telemetry = read(tmp_path, LOGS[form])
    [gpu] = gpu_usage(telemetry).itertuples()
    assert measure_energy(telemetry).energy_j == pytest.approx(4 * 500)
    assert (gpu.utilization_pct, gpu.clock_mhz, gpu.peak_temperature_c) == (35, 1700, 70)
    assert gpu.peak_memory_gib == 64
    assert not gpu.peak_memory_temperature_c < 47
    assert bool(telemetry.warnings) == (form == "dmon without dates")


@pytest.mark.parametrize(
    ("content", "remedy"),
    [
        ("# " + DMON + DMON_ROW, "nvidia-smi dmon -o DT"),
        ("GPU  POWER   GPU_T\n  0  500 W   70 °C\n", "amd-smi monitor --csv --watch 1"),
        (BANNER + '[\n {"gpu": 0}]', "have the SMI tool write CSV"),
        ('{"status": "error", "error": "parse error"}', "not the answer to a Prometheus query"),
    ],
)
def test_output_that_cannot_be_used_names_the_command_to_run(content, remedy, tmp_path):
    with pytest.raises(InputError, match=remedy):
        read(tmp_path, content)


def test_an_unknown_column_that_looks_needed_is_named(tmp_path):
    log = ticks("178000000@,0,35,500,7\n", "timestamp,gpu,gfx,Board watts,fan\n")
    [warning] = read(tmp_path, log).warnings
    assert "were left out: Board watts." in warning


SCRAPE = """# TYPE DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION counter
DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{gpu="0",modelName="H100 \\"a, b}\\"",} 1e+06 1780000000000
DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{gpu="0",modelName="H100 \\"a, b}\\"",}\t3e+06 1780000004000
DCGM_FI_DEV_GPU_UTIL{gpu="0"} NaN 1780000000.0
DCGM_FI_DEV_GPU_UTIL{gpu="0"} 35 1780000004.0 # {trace="a"} 1
"""
POINTS = [[1780000000 + second, "500"] for second in range(5)]
RESULT = [{"metric": {"__name__": "DCGM_FI_DEV_POWER_USAGE", "gpu": "0"}, "values": POINTS}]
ANSWER = json.dumps({"status": "success", "data": {"resultType": "matrix", "result": RESULT}})


def test_the_text_format_with_escapes_exemplars_and_both_kinds_of_time(tmp_path):
    telemetry = read(tmp_path, SCRAPE)
    [gpu] = gpu_usage(telemetry).itertuples()
    assert (gpu.model, gpu.utilization_pct) == ('H100 "a, b}"', 35)
    assert (measure_energy(telemetry).energy_j, telemetry.warnings) == (2000, [])


def test_a_saved_range_query(tmp_path):
    assert measure_energy(read(tmp_path, ANSWER)).energy_j == 2000


def test_an_export_whose_times_are_seconds(tmp_path):
    line = {
        "metric": RESULT[0]["metric"],
        "values": [500] * 5,
        "timestamps": [p[0] for p in POINTS],
    }
    assert measure_energy(read(tmp_path, json.dumps(line))).energy_j == 2000


def test_four_gib_in_a_small_gzip_are_refused_before_any_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_parse", None)
    packed = gzip.compress(b"2026/03/14 10:00:00.500, 0, 300.25 W\n" * 2**19, 6)
    with pytest.raises(InputError, match="log: unpacks to over"):
        read(tmp_path, packed * 222)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("limit", ["MAX_LOG_BYTES", "MAX_EXPORT_BYTES"])
def test_a_file_past_a_limit_is_refused(limit, pack, tmp_path, monkeypatch):
    monkeypatch.setattr(files, limit, 2**17)
    with pytest.raises(InputError, match=r"log: holds over 0\.125 MiB"):
        read(tmp_path, pack(LOGS["rocm-smi"].encode() * 400))


PROC = '{"format": 1, "host": "n1", "ticks_per_s": 100}\n' + ticks(
    '{"time": 178000000@, "cores": 2, "stat": "cpu 1@ 0 5 9 1 0 0", "net/dev": "", '
    '"meminfo": "MemTotal: 16 kB", "diskstats": "8 0 sda 1 0 8@ 0 0 0 9 0"}\n'
)
OMNISTAT = ticks(
    "2026-05-28 20:26:4@,500\n",
    "metric,rocm_average_socket_power_watts\ninstance,n1\ncard,0\ntimestamp,\n",
)
EXPORT = b"".join(json_lines(job(hosts=["n1"], gpus=1, seconds=3)))
SAMPLES = [*LOGS.values(), SCRAPE, ANSWER, PROC, OMNISTAT, EXPORT, gzip.compress(EXPORT, mtime=0)]


@settings(max_examples=200)
@given(content=st.sampled_from(SAMPLES).flatmap(mutated_bytes))
def test_a_damaged_file_gives_figures_or_a_refusal(content, tmp_path):
    with suppress(InputError):
        telemetry = read(tmp_path, content)
        gpus = gpu_usage(telemetry)
        assert len(host_usage(telemetry, gpus)) == len(telemetry.hosts)
        data_warnings(telemetry, gpus, find_gaps(telemetry))
        measure_counters(telemetry)
        assert not (measure_energy(telemetry).energy_j or 0) < 0


def test_reading_files_loads_no_http_client():
    program = "import sys, leverbook.telemetry; print({'httpx', 'tenacity'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
