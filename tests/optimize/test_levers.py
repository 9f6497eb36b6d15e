import os
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec

import pytest
from hypothesis import given

from leverbook import InputError
from leverbook.files import shipped
from leverbook.jobs import load_workload
from leverbook.loop.levers import Finding, read_catalog, read_levers, write_catalog
from leverbook.loop.picker import why_blocked
from leverbook.loop.stack import Conditions, Stack
from support.mutations import mutated_bytes
from support.simulated import lever

MI355X = Stack("AMD Instinct MI355X", "amd", "2", "2.10.0+rocm7.2.2.git40d237bf", "7.2.53211", "")
H100 = Stack("NVIDIA H100 80GB HBM3", "nvidia", "1", "2.8.0a0+5228986", "", "12.9")
CPU = Stack("", "", "1", "2.13.0+cpu", "", "")


def catalog(name):
    return {
        found.id: found for found in read_catalog(shipped("parameters", "levers", f"{name}.yaml"))
    }


def runnable(name, stack):
    return {found.id for found in catalog(name).values() if not why_blocked(found, stack)}


def test_values_stay_as_typed(tmp_path):
    text = "levers:\r\n- id: 4\r\n  settings: {lr: 1e-4, pad: 010, shuffle: no}\r\n"
    text += "  helps: compute\r\n  when: {torch: 2.10}\r\n"
    (tmp_path / "c.yaml").write_bytes(text.encode("utf-16"))
    (found,) = read_catalog(tmp_path / "c.yaml")
    assert (found.id, found.helps, found.when.torch) == ("4", ["compute"], "2.10")
    assert found.settings == {"lr": "1e-4", "pad": "010", "shuffle": "no"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("levers: [{id: a, setings: {x: 1}}]", "did you mean 'settings'"),
        ("levers: [{id: a}]", "changes nothing"),
        ("levers: [{env: {A: 1}}]", "id' is missing"),
        ("levers: [{id: ../a, env: {A: 1}}]", "cannot name a folder"),
        ("levers: [{id: a, env: {A B: 1}}]", "cannot name a variable"),
        ("levers: [{id: a, env: {A: 1}, helps: [data_loader]}]", "did you mean 'dataloader'"),
        ("levers: [{id: a, env: {A: 1}, fixes: [slow_load]}]", "did you mean 'slow_loader'"),
        ("levers: [{id: a, hook: absent.py}]", "does not exist"),
        ("levers: [{id: a, hook: ~nobody-here/a.py}]", "does not exist"),
        ('levers: [{id: a, env: {A: "\\0"}}]', "no program can take"),
        ("levers: [{id: a, env: {A: 1}, proof: '('}]", "no regular expression"),
        ("levers: [{id: a, env: {A: 1}, when: {nodes: many}}]", "condition"),
        ("levers: [{id: a, env: {A: 1}}, {id: a, env: {B: 1}}]", "two levers"),
        ("format: 2\nrules: []", "upgrade"),
        ("", "'levers' is missing"),
    ],
)
def test_a_bad_catalog_is_refused_by_name(tmp_path, text, words):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=f"c.yaml.*{re.escape(words)}"):
        read_catalog(tmp_path / "c.yaml")


CATALOG = """format: 1
levers:
  - {id: a, settings: {b: 1}, env: {C: d}, helps: [compute], fixes: [slow_loader], needs: [ranks]}
  - {id: e, env: {F: 1}, when: {torch: ">=2.4", gpu: [MI300]}, startup_s: 3, proof: "g+"}
"""


@given(data=mutated_bytes(CATALOG))
def test_a_mutated_catalog_is_read_or_refused(tmp_path, data):
    (tmp_path / "c.yaml").write_bytes(data)
    with suppress(InputError):
        assert all(found.change for found in read_catalog(tmp_path / "c.yaml"))


def test_a_lever_may_empty_a_setting_or_unset_a_variable(tmp_path):
    (tmp_path / "c.yaml").write_text("- id: a\n  settings:\n    flag:\n  env:\n    DEBUG:\n")
    (found,) = read_catalog(tmp_path / "c.yaml")
    assert (found.settings, found.env) == ({"flag": None}, {"DEBUG": None})
    assert found.change == "flag: none, no DEBUG"
    write_catalog(tmp_path / "c.yaml", [found])
    assert read_catalog(tmp_path / "c.yaml") == [found]


def test_a_workload_mixes_catalogs_and_levers_and_the_later_wins(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "hook.py").touch()
    (tmp_path / "sub" / "c.yaml").write_text("- {id: own, hook: hook.py}")
    entries = ["pytorch", "sub/c.yaml", {"id": "compile", "env": {"A": "1"}}]
    levers = {found.id: found for found in read_levers(entries, tmp_path / "w.yaml")}
    assert levers.keys() == catalog("pytorch").keys() | {"own"}
    assert levers["own"].hook == str(tmp_path / "sub" / "hook.py")
    assert levers["compile"].env == {"A": "1"}
    with pytest.raises(InputError, match=r"no such catalog.*pytorch"):
        read_levers("torch", tmp_path / "w.yaml")


@pytest.mark.parametrize("name", ["pytorch", "hydragnn-mi355x"])
def test_a_written_catalog_reads_back_the_same(name, tmp_path):
    levers = [*catalog(name).values(), lever("odd", env={"A": "null", "B": "", "C": "a: 'b' #c"})]
    write_catalog(tmp_path / "c.yaml", levers)
    assert read_catalog(tmp_path / "c.yaml") == levers
    assert all(found.source and found.about for found in levers[:-1])


def test_hydragnns_blocks_hold_on_their_stack_only():
    blocked = {
        "torch_compile_e3nn",
        "torch_jit_script",
        "tunable_op_live",
        "tunable_op_warmup_then_use",
    }
    never = {"precision_bf16", "nccl_minchannels"}
    everything = catalog("hydragnn-mi355x").keys()
    assert everything - runnable("hydragnn-mi355x", MI355X) == blocked | never
    newer = Stack(**vars(MI355X) | {"rocm": "7.3.0", "nodes": "8"})
    assert everything - runnable("hydragnn-mi355x", newer) == {"precision_bf16"}
    assert not blocked & runnable("hydragnn-mi355x", Stack(vendor="amd", torch="2.10.1"))


def test_hydragnns_levers_change_settings_that_its_workload_uses():
    workload = load_workload(shipped("parameters", "workloads", "hydragnn", "train.yaml"))
    changes = [found.settings for found in read_levers(workload.levers, workload.path)]
    used = {
        name: workload.settings[name]
        for name in workload.settings.keys() - workload.unused_settings()
    }
    assert sum(map(bool, changes)) == 4
    assert all(used[name] != value for change in changes for name, value in change.items())


def test_the_general_catalog_knows_its_vendors():
    amd, nvidia, cpu = (runnable("pytorch", stack) for stack in (MI355X, H100, CPU))
    only_amd = {"rccl_high_priority", "rccl_channels_112", "tunable_op", "hipblaslt"}
    assert amd - nvidia == only_amd | {"ck_attention"}
    assert nvidia - amd == {"nccl_high_priority", "cuda_malloc_async", "tf32", "cudnn_attention"}
    assert {"loader_workers_4", "compile"} <= cpu < amd & nvidia


@pytest.mark.parametrize("stack", [MI355X, H100, CPU])
def test_a_finding_applies_where_it_was_made_and_outlives_others(stack, tmp_path):
    found = lever("a").with_finding(Finding("blocked", "It hung.", stack.as_conditions()))
    write_catalog(
        tmp_path / "c.yaml", [found.with_finding(Finding("accepted", "", Conditions(["B200"])))]
    )
    (found,) = read_catalog(tmp_path / "c.yaml")
    assert [bool(why_blocked(found, other)) for other in (MI355X, H100, CPU)] == [
        other == stack for other in (MI355X, H100, CPU)
    ]


def test_a_model_name_is_matched_whole():
    assert Conditions(["A10"]).unmet(Stack("NVIDIA A100-SXM4"), unknown_meets=False)
    assert not Conditions(["mi300"]).unmet(Stack("AMD Instinct MI300X"), unknown_meets=False)


SCRIPT = """
import gc, os, runpy, sys, torch
sys.path.insert(0, os.path.dirname(sys.argv[1]))
for hook in sys.argv[1:]:
    runpy.run_path(hook)
from torch import nn
from torch.utils.data import ChainDataset, DataLoader

loader = DataLoader(list(torch.ones(8, 4)), 4)
assert (loader.num_workers, loader.prefetch_factor, loader.persistent_workers) == (4, 4, True)
assert loader.pin_memory and DataLoader(ChainDataset([])).num_workers == 0
assert torch.backends.cudnn.benchmark and gc.get_threshold()[0] == 100_000
torch.cuda.empty_cache()

store = torch.distributed.HashStore()
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
class MACEStack(nn.Module):
    def forward(self, x):
        return x + 1
class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(2, 2, 3, padding=1)
        self.attention = nn.MultiheadAttention(4, 1)
    def forward(self, x):
        x = self.convolution(x.view(1, 2, 2, 2)).reshape(2, 4)
        x, weights = self.attention(x, x, x)
        assert weights is None
        return x
linear, seen, compiled = nn.Linear(4, 4), [], []
linear.register_forward_hook(lambda *call: seen.append(call[2].dtype))
# Code generation takes a minute, and is PyTorch's to test.
torch.compile = lambda function, mode: compiled.append(mode) or function
model = nn.parallel.DistributedDataParallel(nn.Sequential(MACEStack(), Mixer(), linear))
optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
for _ in range(2):
    output = model(torch.ones(2, 4))
    output.sum().backward()
    optimizer.step()
assert optimizer.defaults["fused"] and model.gradient_as_bucket_view
assert model.bucket_bytes_cap == 100 * 2**20
assert (seen[-1], output.dtype, compiled) == (torch.bfloat16, torch.float32, ["default"])
assert model.module[1].convolution.weight.is_contiguous(memory_format=torch.channels_last)
assert isinstance(model.module[0], torch.jit.ScriptModule)
# Gloo's threads can abort the process as Python ends.
sys.stdout.flush()
os._exit(0)
"""


@pytest.mark.slow
def test_the_shipped_hooks_change_real_pytorch_and_prove_it(tmp_path):
    if not find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    levers = [found for found in catalog("pytorch").values() if found.hook]
    alternatives = ("loader_workers_8", "compile_graphs", "ddp_buckets_10")
    levers = [found for found in levers if found.id not in alternatives]
    # PyTorch compresses to bfloat16 only on a GPU.
    half = lever("half", env={"LEVER_GRADIENT_COMPRESSION": "fp16"}, proof="compression=fp16")
    levers = [
        replace(half, hook=found.hook) if found.id == "ddp_bf16_compress" else found
        for found in levers
    ]
    levers.append(catalog("hydragnn-mi355x")["torch_jit_script"])
    env = {name: value for found in levers for name, value in found.env.items()}
    (tmp_path / "train.py").write_text(SCRIPT)
    ran = subprocess.run(
        [sys.executable, tmp_path / "train.py", *{found.hook for found in levers}],
        env=os.environ | env | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    assert not [found.id for found in levers if not re.search(found.proof or "", ran.stdout)]
