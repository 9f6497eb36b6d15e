"""The injected step timer, in real PyTorch scripts that know nothing of it."""

import json
import sys
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from leverbook.onnode.identity import describe_gpu
from leverbook.onnode.timer import StepTimer
from leverbook.runs.journals import read_journals, time_steps
from support.workloads import run_script


def needs_torch(test):
    missing = pytest.mark.skipif(not find_spec("torch"), reason="PyTorch is not installed")
    return pytest.mark.slow(missing(test))


AWKWARD = """
import json, sys, time
import torch
from torch.utils.data import DataLoader

class Clipped(torch.optim.SGD):
    def step(self):
        return super().step()

if __name__ == "__main__":
    a, b = (torch.nn.Parameter(torch.ones(1)) for _ in "ab")
    first, second = Clipped([a], lr=0.01), torch.optim.SGD([b], lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(first, 5)
    scaler = torch.amp.GradScaler("cpu")
    loader = DataLoader(
        range(40), 4, num_workers=1, persistent_workers=True, multiprocessing_context="spawn"
    )
    losses = []
    for epoch in range(3):
        for batch in loader:
            is_profiled = torch.autograd.profiler._is_profiler_enabled
            time.sleep(0.5 if len(losses) == 2 or is_profiled else 0.02)
            for half in batch.chunk(2):
                loss = (a * b).square().sum() / 2
                scaler.scale(loss).backward()
            losses.append(2 * loss.item())
            for optimizer in first, second:
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()
            list(DataLoader(range(2)))
        schedule.step()
    json.dump(losses, open(sys.argv[1] + "/losses.json", "w"))
"""
ENDLESS = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
try:
    for batch in torch.utils.data.DataLoader(torch.ones(4000, 2), 4):
        model(batch).square().mean().backward()
        optimizer.step()
finally:
    print("cleaned up")
"""
PROFILES_ITSELF = """
import os, sys, time, torch
os.environ["LEVER"] = "overridden"
weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight], lr=0.01)

def train(steps, pause):
    for _ in range(steps):
        time.sleep(pause)
        weight.sum().backward()
        optimizer.step()

train(12, 0.01)
assert os.environ["LEVERBOOK_PROFILE"] == "1"
with torch.profiler.profile() as profiler:
    train(2, 0.5)
profiler.export_chrome_trace(sys.argv[1] + "/own.json")
train(5, 0.01)
"""
UNUSUAL = """
import os, torch
from torch.utils.data import DataLoader
weight = torch.nn.Parameter(torch.tensor(3.0))
optimizer = torch.optim.LBFGS([weight], lr=0.1, max_iter=3)
train, validation = DataLoader(range(8), 2), DataLoader(range(3), 3)

def closure():
    optimizer.zero_grad()
    (loss := weight.square()).backward()
    return loss

for epoch in range(3):
    batches = iter(train)
    for _ in range(4):
        list(validation)
        next(batches)
        optimizer.step(closure)
os._exit(0)
"""


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    return run_script(tmp_path_factory.mktemp("awkward"), AWKWARD, samples_per_step=4)


@needs_torch
@pytest.mark.long
def test_a_step_counts_once_through_two_optimizers_a_subclass_and_spawned_workers(awkward):
    assert (awkward.failure, awkward.warnings) == (None, [])
    assert (awkward.steps_done, awkward.steps_per_epoch, len(awkward.journals)) == (30, 10, 1)
    assert awkward.observed["loader_workers"] == 1


@needs_torch
def test_slow_warm_up_and_profiled_steps_stay_out_of_the_figures(awkward):
    steps, foms = awkward.steps.set_index("step"), awkward.foms
    assert list(steps.index[steps["phase"] == "timed"]) == list(range(10, 31))
    assert (steps.loc[[3, 6, 7, 8], "seconds"] >= 0.5).all()
    assert foms["step_time_s"] == pytest.approx(steps.loc[10:, "seconds"].mean())
    assert foms["step_time_s"] >= 0.02
    assert foms["samples_per_s"] == pytest.approx(4 / foms["step_time_s"])
    assert foms["epoch_time_s"] == pytest.approx(10 * foms["step_time_s"])
    assert awkward.window == (steps.loc[9, "end"], steps.loc[30, "end"])


@needs_torch
def test_the_loss_is_the_scripts_own_unscaled_and_summed_over_accumulation(awkward):
    own = json.loads((awkward.folder / "work/losses.json").read_text())
    assert awkward.losses["loss"].tolist() == pytest.approx(own)
    assert (awkward.foms["final_loss"], awkward.losses["samples"].iloc[-1]) == (own[-1], 120)


@needs_torch
def test_the_trace_holds_three_whole_steps(awkward):
    [trace] = awkward.traces
    events = json.loads(trace.read_text())["traceEvents"]
    steps = [event for event in events if event["name"].startswith("ProfilerStep#")]
    updates = [event for event in events if event["name"].startswith("Optimizer.step#Clipped")]
    assert len(steps) == 3
    for update in updates:
        start, end = update["ts"], update["ts"] + update["dur"]
        assert any(step["ts"] <= start and end <= step["ts"] + step["dur"] for step in steps)


@needs_torch
@pytest.mark.long
def test_torchrun_is_stopped_cleanly_with_the_chosen_rank_profiled(tmp_path):
    (tmp_path / "hook.py").write_text("print('hook ran')")
    run = run_script(
        tmp_path,
        ENDLESS,
        command="{python} -m torch.distributed.run train.py",
        ranks_per_node=2,
        samples_per_step=8,
        steps=10,
        hook="../hook.py",
        profile={"ranks": [1], "steps": 2},
    )
    assert (run.state, run.was_stopped, run.manifest["exit_code"]) == ("COMPLETED", True, 0)
    assert (run.timed_steps, run.steps_done, run.samples_per_step) == (10, 18, 16)
    assert [trace.name for trace in run.traces] == ["rank-1.pt.trace.json"]
    log = run.logs[0].read_text()
    assert (log.count("hook ran"), log.count("cleaned up")) == (2, 2)
    assert "`samples_per_step` says 8, and each replica was seen to take 4" in run.warnings[0]
    assert run.witness.is_stated_count
    assert run.witness.samples_per_s == pytest.approx(run.foms["samples_per_s"] / 2)
    assert run.versions["torch"].startswith("2.")


@needs_torch
@pytest.mark.long
def test_a_scripts_own_profile_is_found_and_not_timed(tmp_path):
    run = run_script(tmp_path, PROFILES_ITSELF, traces="{run_dir}/*.json", env={"LEVER": "on"})
    assert run.traces == [run.folder / "work/own.json"]
    assert run.steps.query("phase == 'timed'")["step"].tolist() == list(range(6, 13))
    assert run.not_in_effect(env={"LEVER": "on"}) == ["Rank 0 saw LEVER='overridden', not 'on'."]


@needs_torch
@pytest.mark.long
def test_a_script_that_validates_first_uses_a_closure_and_leaves_abruptly(tmp_path):
    run = run_script(tmp_path, UNUSUAL, profile={"first_step": 100})
    assert (run.steps_done, run.timed_steps) == (12, 7)
    assert (run.steps_per_epoch, run.observed["loader_batch_size"]) == (4, 2)
    assert run.losses["loss"].iloc[0] == 9


@needs_torch
@pytest.mark.long
def test_a_silent_fall_back_to_the_cpu_fails_at_the_first_step(tmp_path):
    (tmp_path / "site.yaml").write_text("scheduler: local\ngpus_per_node: 1")
    run = run_script(tmp_path, ENDLESS, tmp_path / "site.yaml")
    assert (run.state, run.failure.cause, run.steps_done) == ("FAILED", "no_gpu", 0)


@pytest.mark.parametrize(("timed_last", "syncs"), [(25, [5, 25]), (None, [5, 30])])
def test_a_device_is_awaited_only_at_the_ends_of_the_window(tmp_path, timed_last, syncs):
    """With a stand-in for torch.cuda, whose clock says that the timed steps took 50 s."""
    (tmp_path / "ranks").mkdir()
    plan = {"timed_after": 5, "timed_last": timed_last, "stop_after": None, "profile": None}
    torch, waits = MagicMock(), []
    event = torch.cuda.Event.return_value
    event.elapsed_time.return_value = 50_000
    torch.cuda.synchronize = event.synchronize = lambda *_: waits.append(timer.count)
    torch.stack = lambda values: SimpleNamespace(tolist=lambda: [0.5] * len(values))
    torch.cuda.memory_allocated.return_value = 0
    torch.cuda.max_memory_allocated.return_value = 2**30
    timer = StepTimer(
        str(tmp_path), 0, plan, torch, lambda: {"epoch_ends": [], "script_profiles": []}
    )
    for _ in range(30):
        timer.step([MagicMock()], [], None, {})
    timer.finish()
    [journal] = read_journals(tmp_path)
    assert (waits, journal.peak_bytes) == (syncs, 2**30)
    assert journal.losses == dict.fromkeys(range(1, 31), 0.5)
    assert (time_steps([journal], plan, 5).step_time_s == 2) == (timed_last is None)


@pytest.mark.parametrize(
    ("masks", "index"),
    [
        ({}, 1),
        ({"CUDA_VISIBLE_DEVICES": "4,5"}, 5),
        ({"ROCR_VISIBLE_DEVICES": "4,5", "CUDA_VISIBLE_DEVICES": "4,5"}, 5),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6", "HIP_VISIBLE_DEVICES": "0,2"}, 6),
        ({"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"}, None),
    ],
)
def test_a_ranks_gpu_is_numbered_as_the_node_numbers_it(monkeypatch, masks, index):
    monkeypatch.setattr(sys.modules[describe_gpu.__module__].os, "environ", masks)
    device = SimpleNamespace(name="MI300X", pci_domain_id=0, pci_bus_id=197, pci_device_id=0)
    # The script has put its model on the second GPU, and left the first as the current one.
    cuda = SimpleNamespace(current_device=lambda: 0, get_device_properties=lambda _: device)
    cuda.device_count, cuda.memory_allocated = lambda: 2, [0, 2**30].__getitem__
    assert describe_gpu(cuda) == {"gpu": index, "gpu_name": "MI300X", "gpu_pci": "0000:c5:00"}
