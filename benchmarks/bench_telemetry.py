"""What analyzing an hour of synthetic telemetry costs, against `json.loads` over its export."""

import json
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from measure import Cost, measure, print_table

from leverbook.telemetry.synthetic import Exported, SyntheticJob, json_lines

TARGET_RATIO, TARGET_MIB = 4, 2048
REPEATS = 3
GAUGES = ("rmsjob", "utilization_percentage", "power", "sclk", "temperature", "vram_used")


def export(path: Path, series: Iterable[Exported]) -> Path:
    with path.open("wb") as file:
        file.writelines(json_lines(series))
    return path


def job(gpus: int, seconds: int, names: tuple[str, ...]) -> Iterable[Exported]:
    """One GPU is throttled, so that there is a claim to verify."""
    hosts = [f"node{number:03d}" for number in range(gpus // 8)]
    for series in SyntheticJob(hosts=hosts, gpus=8, seconds=seconds, noise=0.03).series():
        labels = series.labels
        if not any(name in labels["__name__"] for name in names):
            continue
        is_slow = "sclk" in labels["__name__"] and labels["instance"] + labels["card"] == "node0003"
        yield series._replace(values=(series.values * 0.6).round()) if is_slow else series


def loads_cpu_s(path: Path) -> float:
    started = time.process_time()
    with path.open() as file:
        for line in file:
            json.loads(line)
    return time.process_time() - started


def analyze(path: Path) -> Cost:
    command = [sys.executable, "-m", "leverbook", "analyze", "--telemetry", path]
    costs = [measure([*command, "--out", path.with_suffix("")]) for _ in range(REPEATS)]
    return min(costs, key=lambda cost: cost.cpu_s)


def main() -> int:
    rows, all_met = [], True
    with tempfile.TemporaryDirectory() as scratch:
        for case, names in {"15 series a GPU": ("",), "5 gauges a GPU": GAUGES}.items():
            fixed_s = analyze(export(Path(scratch, "tiny.jsonl"), job(8, 10, names))).cpu_s
            path = export(Path(scratch, "large.jsonl"), job(128, 3600, names))
            loads_s, cost = min(loads_cpu_s(path) for _ in range(REPEATS)), analyze(path)
            ratio = (cost.cpu_s - fixed_s) / loads_s
            all_met &= ratio <= TARGET_RATIO and cost.together_mib <= TARGET_MIB
            seconds = [f"{value:.2f}" for value in (loads_s, fixed_s, cost.cpu_s)]
            size = f"{path.stat().st_size / 1e6:.0f}"
            rows.append([case, size, *seconds, f"{ratio:.1f}", f"{cost.together_mib:.0f}"])
    header = ["128 GPUs, 1 h at 1 s", "MB", "json.loads (s)", "Fixed (s)", "analyze (s)"]
    print_table([*header, f"Ratio (at most {TARGET_RATIO})", f"MiB (at most {TARGET_MIB})"], rows)
    print("Ratio: analyze less the fixed cost (8 GPUs for 10 s), over json.loads, in CPU seconds.")
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
