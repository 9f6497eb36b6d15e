"""Folders of `run`, `launch` and `optimize` are anchors."""

import sys

import pytest

from leverbook import InputError
from leverbook.jobs import launch, load_site, load_workload
from leverbook.loop.levers import read_catalog
from leverbook.planning import anchor_errors, calibrate, load_anchors, write_exports
from leverbook.planning.layouts import Layout
from support import leverbook
from support.plans import job_of, search_of

pytestmark = pytest.mark.slow

# A stand-in for Megatron, which needs GPUs: it prints its arguments and memory as Megatron does.
TRAIN = """
import os, sys
words = os.environ["MEGATRON_FLAGS"].split()
print("  world_size ...................................... 8")
print("  seq_length ...................................... 1024")
if words[words.index("--micro-batch-size") + 1] == "4":
    sys.exit("torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB")
print("[Rank 0] (after 1 iterations) memory (MB) | allocated: 1.0 | max reserved: 51200.0")
for step in range(1, 12):
    print(f"step {step} took 0.75")
"""
WORKLOAD = f"""
command: {sys.executable} train.py
log_pattern: 'step (?P<step>\\d+) took (?P<step_time_s>[\\d.]+)'
"""

# It has no attention. It only has as many parameters as PLAIN_SHAPE.
PLAIN_PYTORCH = """
import torch
torch.distributed.init_process_group("gloo")
model = torch.nn.Sequential(torch.nn.Embedding(512, 64), torch.nn.Linear(64, 1024, bias=False))
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
batches = torch.utils.data.DataLoader(torch.randint(512, (400, 32)), batch_size=4)
for number, tokens in enumerate(batches, 1):
    with torch.autocast("cpu", torch.bfloat16):
        model(tokens).float().mean().backward()
    if number % 2 == 0:
        optimizer.step()
        optimizer.zero_grad()
"""
PLAIN_SHAPE = "layers: 1\nhidden: 64\nffn: 84\nheads: 4\nvocab: 512"


@pytest.fixture(scope="module")
def job():
    return job_of(seq_len=2048, global_batch=32)


def load(path, job):
    return load_anchors([str(path)], job)


def test_exported_levers_come_back_as_anchors_through_run_folders(tmp_path, job):
    ranked = search_of(tmp_path, job).simulate([Layout(tp=2, sp=True), Layout(mbs=4)])
    write_exports(job, ranked, tmp_path)
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "workload.yaml").write_text(WORKLOAD)
    workload = load_workload(tmp_path / "workload.yaml")
    for lever in read_catalog(tmp_path / "levers.yaml"):
        folder = tmp_path / "campaign" / "runs" / lever.id
        launch(workload.changed(env=lever.env), load_site(None), folder, profile=False)
    anchors, warnings = load(tmp_path / "campaign", job)
    assert not warnings
    failed, ran = (row for _, row in anchors.sort_values("tp").iterrows())
    assert (failed.status, failed.mbs) == ("oom", 4)
    assert (ran.tp, ran.dp, ran.seq_len, ran.step_time_s, ran.peak_mem_gb) == (2, 4, 1024, 0.75, 50)
    errors = anchor_errors(anchors, calibrate(job, anchors)).set_index("figure").error
    assert abs(errors["step time (s)"]) < 0.03


def test_another_frameworks_run_is_an_anchor_if_its_settings_name_the_axes(tmp_path, job):
    (tmp_path / "train.py").write_text("for n in range(9): print(f'step {n} took 2.5')")
    settings = "settings: {tp: 2, mbs: 4, gpus: 16}\nenv: {LAYOUT: '{tp} {mbs} {gpus}'}"
    for name, text in {"named": WORKLOAD + settings, "unnamed": WORKLOAD}.items():
        (tmp_path / "workload.yaml").write_text(text)
        workload = load_workload(tmp_path / "workload.yaml")
        launch(workload, load_site(None), tmp_path / name, profile=False)
    anchors, warnings = load(tmp_path, job)
    assert anchors[["tp", "mbs", "dp", "step_time_s"]].to_numpy().tolist() == [[2, 4, 8, 2.5]]
    assert "unnamed: has neither Megatron's arguments nor settings" in warnings[0]


def test_a_micro_batch_flag_alone_does_not_make_a_script_megatron(tmp_path, job):
    (tmp_path / "train.py").write_text("for n in range(9): print(f'step {n} took 2.5')")
    text = WORKLOAD.replace("train.py", "train.py --micro-batch-size 4")
    (tmp_path / "workload.yaml").write_text(text)
    workload = load_workload(tmp_path / "workload.yaml")
    launch(workload, load_site(None), tmp_path / "run", profile=False)
    with pytest.raises(InputError, match="neither Megatron's arguments"):
        load(tmp_path / "run", job)


@pytest.mark.slow
@pytest.mark.long
def test_a_folder_from_run_is_an_anchor_with_nothing_more_to_type(tmp_path, job):
    pytest.importorskip("torch")
    (tmp_path / "train.py").write_text(PLAIN_PYTORCH)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr"]
    torchrun += ["127.0.0.1", "--nproc-per-node", 2, tmp_path / "train.py"]
    done = leverbook("run", "--profiler", "none", "--out", tmp_path / "run", "--", *torchrun)
    assert done.returncode == 0, done.stderr
    (tmp_path / "m.yaml").write_text(PLAIN_SHAPE)
    anchors, warnings = load(tmp_path / "run", job_of(tmp_path / "m.yaml"))
    figures = ["mbs", "seq_len", "gbs", "microbatches", "gpus", "zero", "precision"]
    assert anchors[figures].iloc[0].tolist() == [4, 32, 16, 2, 2, 0, "bf16"]
    assert "saw no GPU" in warnings[0]
    with pytest.raises(InputError, match="98,304 parameters, not the planned 8,030,261,248"):
        load(tmp_path / "run", job)
