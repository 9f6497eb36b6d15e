import json
import traceback
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from leverbook.onnode import frameworks
from leverbook.onnode.watch import Watch
from leverbook.runs import Manifest, ProfiledSteps, Schedule, WorkloadRecord, create_run, read_run


@pytest.fixture
def watched(tmp_path):
    """The step timer in this process, where a loop costs no start of PyTorch. Steps 3 on count."""

    @contextmanager
    def watch(profile=False, **keys):
        folder, faults = tmp_path / f"run-{len(list(tmp_path.glob('run-*')))}", []
        schedule = Schedule(6, profile=ProfiledSteps(3, 5, [0])) if profile else Schedule(2)
        workload = WorkloadRecord("loop", "loop", [], warmup_steps=2, **keys)
        create_run(folder, Manifest(workload, schedule))
        plan = json.loads((folder / "ranks/plan.json").read_text())
        seen = SimpleNamespace(run=None)
        timer = Watch(str(folder), plan, lambda: faults.append(traceback.format_exc()))
        frameworks.install(timer)
        try:
            yield seen
        finally:
            timer.finish()
            timer.patches.undo()
        assert not faults, faults[0]
        seen.run = read_run(folder)

    return watch
