"""Real scripts in every framework, held against their own wall clocks."""

import json
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from leverbook import jobs

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).parent / "scripts"
ENV = {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
# The script with its arguments, the package that it needs, and a word of the rule to be found.
CASES = {
    "plain": ("plain.py", "torch", "optimizer"),
    "accumulation": ("plain.py --accumulate 2", "torch", "optimizer"),
    "optimizers": ("plain.py --way optimizers", "torch", "optimizer"),
    "fsdp2": ("plain.py --way fsdp", "torch", "optimizer"),
    "compiled": ("plain.py --way compiled", "torch", "optimizer"),
    "by_hand": ("plain.py --way by_hand --accumulate 2", "torch", "weights"),
    "inference": ("plain.py --way inference", "torch", "DataLoader"),
    "pipeline": ("pipeline.py --way schedule", "torch", "optimizer"),
    "pipeline_by_hand": ("pipeline.py --way by_hand", "torch", "optimizer"),
    "tensor_parallel": ("pipeline.py --way tensor", "torch", "optimizer"),
    "trainer": ("with_trainer.py --accumulate 2", "transformers", "Hugging Face"),
    "accelerate": ("with_accelerate.py --accumulate 2", "accelerate", "Accelerate"),
    "lightning": ("with_lightning.py --accumulate 2", "lightning", "Lightning"),
    "megatron": ("with_megatron.py --accumulate 2", "megatron", "Megatron"),
    **{
        f"zero{stage}": (f"with_deepspeed.py --stage {stage} --accumulate 2", "deepspeed", "DeepSp")
        for stage in range(4)
    },
}
IN_CI = {
    ("pipeline", 2, "launch"),
    ("trainer", 1, "run"),
    ("lightning", 2, "run"),
    ("zero2", 1, "launch"),
}


def matrix():
    for name, (script, _, _) in CASES.items():
        fewest = 2 if script.startswith("pipeline") or name == "fsdp2" else 1
        for case in ((name, n, door) for n in range(fewest, 3) for door in ("run", "launch")):
            yield pytest.param(*case, marks=() if case in IN_CI else pytest.mark.long)


def workload_for(name, ranks, door, folder):
    script, *flags = shlex.split(CASES[name][0])
    words = [str(SCRIPTS / script), str(folder), *flags]
    if name == "lightning":
        words += ["--devices", str(ranks)]
    if door == "launch":
        keys = {"command": [sys.executable, *words], "ranks_per_node": ranks, "env": ENV}
        (folder / "workload.yaml").write_text(json.dumps(keys))
        return jobs.load_workload(folder / "workload.yaml")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = [sys.executable, *(launcher if ranks > 1 and name != "lightning" else []), *words]
    return jobs.workload_from_command(command, folder).changed(env=ENV)


def own_pace(folder, steps, replicas):
    """Return the seconds a step and the samples a second, by the script's own record."""
    clocks = [
        [json.loads(line) for line in path.read_text().splitlines()]
        for path in sorted(folder.glob("clock-*.jsonl"))
    ]
    spans = [(clock[steps[0] - 2], clock[steps[-1] - 1]) for clock in clocks]
    seconds = max(end[0] - start[0] for start, end in spans)
    samples = sum(end[1] - start[1] for start, end in spans[:replicas])
    return seconds / len(steps), samples / seconds, len(clocks[0])


@pytest.mark.parametrize(("name", "ranks", "door"), list(matrix()))
def test_the_figures_are_the_scripts_own(tmp_path, name, ranks, door, record_property):
    script, package, rule = CASES[name]
    if not find_spec(package):
        pytest.skip(f"{package} is not installed")
    workload = workload_for(name, ranks, door, tmp_path)
    run = jobs.launch(workload, jobs.load_site(None), tmp_path / "run")
    assert run.failure is None
    replicas = 1 if script.startswith(("pipeline", "with_megatron")) else ranks
    timed = sorted(set(run.steps.query("phase == 'timed'")["step"]))
    step_s, rate, steps = own_pace(tmp_path, timed, replicas)
    record_property("errors", (run.foms["step_time_s"] / step_s, run.foms["samples_per_s"] / rate))
    assert (run.steps_done, run.world_size, run.replicas) == (steps, ranks, replicas)
    assert rule in run.step_rule
    assert run.foms["step_time_s"] == pytest.approx(step_s, rel=0.05)
    assert run.foms["samples_per_s"] == pytest.approx(rate, rel=0.05)
    assert run.witness.samples_per_s == pytest.approx(rate, rel=0.05)
    assert (run.measurement_warnings, len(run.traces)) == ([], ranks)
    assert {"backward" if name != "inference" else "forward"} <= set(run.breakdown.phases["phase"])
    if name != "inference":
        # The targets are noise with a variance of 1, and no scale or sum may hide that.
        assert 0.7 < run.losses["loss"].mean() < 1.6
