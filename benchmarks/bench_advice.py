"""Predicted step times against real ones: public GPU pairs, and CPU pairs that are run here."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import SHARED_DATA, print_table

from leverbook import diagnosis, traces

# Each fault of advice_job.py, and the pattern whose change cures it.
CPU_PAIRS = {name: name for name in ("slow_loader", "unfused_optimizer", "unfused_attention")}
CPU_PAIRS |= {"host_stall": "host_stall", "null": "unfused_optimizer"}
HEADER = ["Pair", "Pattern", "Before (ms)", "Predicted", "After", "Error"]


def saving_ms(path: Path, pattern: str) -> float:
    inputs = diagnosis.find_inputs(str(path), None)
    recording = traces.read_recording(inputs.traces)
    what_if = diagnosis.WhatIf(recording, traces.match_collectives(recording), inputs.timed_step_s)
    return sum(entry.saving_ms for entry in diagnosis.advise(what_if) if entry.pattern == pattern)


def row(name: str, pattern: str, before: float, saving: float, after: float) -> list[str]:
    times = (f"{ms:.4g}" for ms in (before, before - saving, after))
    return [name, pattern, *times, f"{abs(before - saving - after) / before:.1%}"]


def launch(folder: Path, fault: str, side: str) -> float:
    """Run one side of a pair, and return its step in milliseconds, with the profiler off."""
    command = [sys.executable, str(Path(__file__).with_name("advice_job.py")), fault, side]
    workload, out = folder / f"{fault}-{side}.yaml", folder / f"{fault}-{side}"
    workload.write_text(
        json.dumps({"command": command, "steps": 40, "env": {"OMP_NUM_THREADS": 1}})
    )
    flags = ["--out", str(out), *["--no-profile"] * (side == "after")]
    leverbook = [sys.executable, "-m", "leverbook", "launch", str(workload), *flags]
    subprocess.run(leverbook, check=True, capture_output=True)
    return float(json.loads((out / "result.json").read_text())["foms"]["step_time_s"] * 1e3)


def cpu_pair(folder: Path, fault: str) -> list[str]:
    before, after = (launch(folder, fault, side) for side in ("before", "after"))
    saving = saving_ms(folder / f"{fault}-before", CPU_PAIRS[fault])
    return row(f"CPU, {fault}", CPU_PAIRS[fault], before, saving, after)


def main() -> None:
    rows, public = [], SHARED_DATA / "trace-pairs"
    pairs = json.loads((public / "expected.json").read_text()) if public.is_dir() else {}
    for name, pair in pairs.items():
        if pair["scored"]:
            saving = saving_ms(public / pair["before"], pair["pattern"])
            rows.append(row(name, pair["pattern"], pair["before_ms"], saving, pair["after_ms"]))
    with tempfile.TemporaryDirectory() as folder:
        rows += [cpu_pair(Path(folder), fault) for fault in CPU_PAIRS]
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
