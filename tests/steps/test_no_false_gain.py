"""A campaign over changes that alter only how a step is cut up, beside one that is real."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from leverbook import loop

SCRIPT = Path(__file__).parent / "scripts" / "with_deepspeed.py"
SETTINGS = {"stage": 0, "batch": 8, "accumulate": 2, "groups": 2, "cost": 0.02}
# A sample's cost dwarfs all else, so by the wall clock only the last of these is a gain.
LEVERS = {
    "zero_2": {"stage": 2},
    "zero_3_in_four_groups": {"stage": 3, "groups": 4},
    "no_accumulation": {"accumulate": 1},
    "cheaper_samples": {"cost": 0.002},
}


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.skipif(not find_spec("deepspeed"), reason="deepspeed is not installed")
def test_zero_stages_accumulation_and_groups_are_no_gain(tmp_path):
    flags = [f"--{name}={{{name}}}" for name in SETTINGS]
    workload = {
        "command": [sys.executable, str(SCRIPT), "{run_dir}", *flags],
        "settings": SETTINGS,
        "env": {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"},
        # It does not follow `accumulate`, so by this count `no_accumulation` doubles the rate.
        "samples_per_step": "{batch} * 2",
        "warmup_steps": 2,
        "steps": 12,
        "profile": False,
        "levers": [{"id": name, "settings": settings} for name, settings in LEVERS.items()],
    }
    (tmp_path / "workload.yaml").write_text(json.dumps(workload))
    rule, budget = loop.Rule(max_pairs=3), loop.Budget(try_all=True)
    path, out = str(tmp_path / "workload.yaml"), str(tmp_path / "campaign")
    campaign = loop.open_campaign(path, None, out, rule=rule, budget=budget)
    try:
        with campaign.allocation():
            campaign.check_workload()
            for _ in LEVERS:
                iteration = campaign.begin()
                while trial := campaign.undecided_trial():
                    campaign.measure_pair(trial)
                    campaign.settle(iteration, trial.check() or trial.decide())
                campaign.end_iteration()
    finally:
        campaign.close()
    assert len(campaign.history.iterations) == len(LEVERS)
    assert [lever.id for lever in campaign.history.best.levers] == ["cheaper_samples"]
