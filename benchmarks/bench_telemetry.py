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


def job(gpus: int, seconds: int) -> Iterable[Exported]:
    """One GPU is throttled, so that there is a claim to verify."""
    hosts = [f"node{number:03d}" for number in range(gpus // 8)]
    for series in SyntheticJob(hosts=hosts, gpus=8, seconds=seconds, noise=0.03).series():
        labels = series.labels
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
    cases = {
        "128 GPUs, 1 h, all metrics": job(128, 3600),
        "128 GPUs, 1 h, five gauges": (
            s for s in job(128, 3600) if any(name in s.labels["__name__"] for name in GAUGES)
        ),
    }
    with tempfile.TemporaryDirectory() as scratch:
        fixed_s = analyze(export(Path(scratch, "tiny.jsonl"), job(8, 10))).cpu_s
        for name, series in cases.items():
            path = export(Path(scratch, "large.jsonl"), series)
            loads_s, cost = min(loads_cpu_s(path) for _ in range(REPEATS)), analyze(path)
            ratio = (cost.cpu_s - fixed_s) / loads_s
            all_met &= ratio <= TARGET_RATIO and cost.together_mib <= TARGET_MIB
            figures = [f"{path.stat().st_size / 1e6:.0f}", f"{loads_s:.2f}", f"{cost.cpu_s:.2f}"]
            rows.append([name, *figures, f"{ratio:.1f}", f"{cost.together_mib:.0f}"])
    header = ["Export", "MB", "json.loads (s)", "analyze (s)", f"Ratio (at most {TARGET_RATIO})"]
    print_table([*header, f"MiB (at most {TARGET_MIB})"], rows)
    print(f"CPU seconds. The ratio leaves out the fixed cost, {fixed_s:.2f} s for 8 GPUs and 10 s.")
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
