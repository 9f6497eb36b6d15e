"""A small input for every stage, with secrets planted wherever that stage can meet one."""

import gzip
import json
import shlex
import sys
from dataclasses import dataclass, field
from importlib import import_module

import yaml

from leverbook.cli import command_names
from support.amd_node import StandInNode
from support.traces import planted
from support.workloads import write_workload

# Every planted secret holds this.
MARK = "Zx9pLanted"
URL = f"https://me:p@ss{MARK}1@files.invalid/data.tar?sig={MARK}2"
# Prints the secret that it was given, and only runs if that is the real one.
LOOP = f"""
import os, sys, time
key = os.environ["WANDB_API_KEY"]
print("logging in with", key, sys.argv[1:], os.environ.get("COMET_API_KEY"), flush=True)
assert key == {MARK[:3]!r} + {MARK[3:]!r} + "3"
for step in range(1, 13):
    time.sleep(0.004)
    print(f"step {{step}} | {{2 if 'COMET_API_KEY' in os.environ else 4}}.{{step}} ms", flush=True)
if "crash" in sys.argv:
    raise RuntimeError(f"the key {{key}} was refused")
"""


@dataclass
class Case:
    parameters: dict
    env: dict = field(default_factory=dict)
    notebook: str = None
    # A second notebook that the command line runs, given the same workload and folder.
    then: str = None
    exit_code: int = 0
    # Its result holds a measurement, an id or a time, and so differs from run to run.
    measured: bool = False


def stage_names():
    """The commands that take the options of a stage."""
    commands = {n: import_module(f"leverbook.commands.{n}").command for n in command_names()}
    return [n for n, c in commands.items() if "notebooks" in [p.name for p in c.params]]


def _traces(folder, **job):
    planted(folder, ranks=2, **job)
    for path in folder.glob("*.gz"):
        text = gzip.decompress(path.read_bytes()).replace(b"decode", f"get {URL}".encode())
        path.write_bytes(gzip.compress(text))
    return str(folder)


def _workload(home, ending="", **keys):
    keys |= {
        "command": f"{{python}} train.py --hf-token {MARK}4 {ending}",
        "env": {"WANDB_API_KEY": f"{MARK}3"},
        "log_pattern": r"step (?P<step>\d+) \| (?P<step_time_ms>\S+) ms",
        "samples_per_step": 8,
        "warmup_steps": 2,
    }
    return str(write_workload(home, LOOP, **keys))


def analyze(home):
    return Case({"path": _traces(home / "traces", loader_ms=60)})


def compare(home):
    return Case({"before": _traces(home / "a", loader_ms=60), "after": _traces(home / "b")})


def fingerprint(home):
    names = ("BMC_PASSWORD", "HSA_API_KEY", "NCCL_AUTH_TOKEN")
    return Case({}, {name: f"{MARK}{n}" for n, name in enumerate(names, 5)}, measured=True)


def history(home):
    (home / "old" / "a").mkdir(parents=True)
    result = {"format": 1, "stage": "analyze", "summary": f"Read {URL} in 3 s.", "warnings": []}
    (home / "old" / "a" / "result.json").write_text(json.dumps(result))
    return Case({"path": str(home / "old")})


def launch(home):
    return Case({"workload": _workload(home, "crash")}, exit_code=1, measured=True)


def optimize(home):
    levers = [{"id": "comet", "env": {"COMET_API_KEY": f"{MARK}8"}}]
    parameters = {"workload": _workload(home, levers=levers), "max_iterations": 1}
    return Case(parameters, notebook="iter", then="story", measured=True)


def plan(home):
    parameters = {"model": "llama3-8b", "gpu": "MI300X", "pin": ["tp=1", "pp=1"], "finalists": 2}
    return Case(parameters | {"adviser_url": f"http://me:p@ss{MARK}9@127.0.0.1:9/v1"})


def postmortem(home):
    error = f'  File "train.py", line 3, in <module>\nValueError: cannot open {URL}\n'
    (home / "slurm-1.out").write_text(f"Traceback (most recent call last):\n{error}")
    return Case({"path": str(home / "slurm-1.out")}, exit_code=1)


def run(home):
    _workload(home)
    command = [
        sys.executable,
        str(home / "workload" / "train.py"),
        "--api-key",
        f"{MARK}4",
        "crash",
    ]
    env = {"WANDB_API_KEY": f"{MARK}3"}
    return Case({"command": shlex.join(command)}, env, exit_code=1, measured=True)


def scaling(home):
    return Case({"workload": _workload(home), "nodes": [1]}, measured=True)


def sweep(home):
    script = 'echo "$@"; stand-in-benchmark "$0"'
    command = f"sh -c {shlex.quote(script)} {{output_dir}} --api-key {MARK}10"
    parameters = {"gpu": 0, "modes": ["SPX"], "repeats": 1, "benchmark_command": command}
    return Case(parameters, StandInNode(home / "node").env, measured=True)


def case(stage, home):
    """Make a stage's input under `home`, and its parameters as `home/parameters.yaml`."""
    assert stage in globals(), f"add a function named {stage} to {__file__}"
    made = globals()[stage](home)
    made.notebook = made.notebook or stage
    (home / "parameters.yaml").write_text(yaml.safe_dump(made.parameters))
    return made
