"""A stateful stand-in for an AMD node: `amd-smi`, `rocminfo` and `sudo` executables for PATH."""

import json
import os
import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from leverbook.files import plain
from leverbook.hardware.partitions import Benchmark, Sweep, compare_modes, find_target, stand_in

CARD = "0000:05:00"
BENCHMARK = "stand-in-benchmark {output_dir}"


class StandInNode:
    """Eight MI355X in SPX, unless `state` says otherwise; `amd_tools.py` reads its keys."""

    def __init__(self, folder, **state):
        self.folder = Path(folder)
        self._state = self.folder / "node.json"
        (self.folder / "bin").mkdir(parents=True)
        stand_in.save(stand_in.MI355X_NODE | state, str(self._state))
        # Imported, not run, so that hundreds of calls share its bytecode.
        program = f"import sys; sys.path.append({os.path.dirname(__file__)!r}); import amd_tools"
        script = [sys.executable, "-IS", "-c", program]
        for name in ("amd-smi", "rocminfo", "sudo", "stand-in-benchmark"):
            command = shlex.join([*script, str(self._state), name.removeprefix("stand-in-")])
            (self.folder / "bin" / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (self.folder / "bin" / name).chmod(0o755)
        self.env = {
            "PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}",
            "XDG_STATE_HOME": str(self.folder / "state"),
        }

    @property
    def state(self):
        return json.loads(self._state.read_text())

    def change(self, **state):
        stand_in.save(self.state | state, str(self._state))

    def put(self, card, mode):
        self.change(cards=self.state["cards"] | {card: mode})

    def mode(self, card=CARD):
        return self.state["cards"][card]

    def log(self, name):
        """Return the `calls` of any tool, the `sets`, or the benchmarks' `starts`."""
        path = self.folder / f"{name}.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def modes_set(self):
        return [entry["mode"] for entry in self.log("sets")]

    def records(self):
        return list((self.folder / "state").glob("leverbook/cards/*/[!.]*.json"))

    def running(self):
        alive = []
        for start in self.log("starts"):
            with suppress(psutil.NoSuchProcess):
                if (process := psutil.Process(start["pid"])).status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)


def plan(node, modes="SPX,DPX", gpu=0, command=BENCHMARK, sudo=False, **benchmark):
    """Plan a sweep of a stand-in that is on PATH."""
    target, gpu, command = find_target(gpu, command, sudo)
    modes = modes and modes.split(",")
    return Sweep.plan(node.folder / "out", target, gpu, modes, Benchmark(command, **benchmark))


def run_sweep(node, *arguments, allow_busy=False, **options):
    """Do what the notebook does, with one run a mode; return the sweep and its rows by mode."""
    sweep = plan(node, *arguments, **options)
    with sweep.holding_card(allow_busy) as held:
        for mode in sweep.planned_modes:
            with held.trying(mode):
                held.run_benchmark(held.switch_to(mode))
    assert sweep.fault is None, sweep.fault
    return sweep, {row["mode"]: row for row in plain(compare_modes(sweep, 0.95).modes)}
