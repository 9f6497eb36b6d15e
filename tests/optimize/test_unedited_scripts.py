"""One command on scripts that know nothing of Leverbook, held against their own clocks."""

import os
import re
import socket
import subprocess
import sys
import time

import pytest

from leverbook.jobs import example_workload
from support import leverbook, read_result

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(3600)]
ENV = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
TRAINER = """
import time

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 2000

    def __getitem__(self, index):
        time.sleep(0.04)
        x = torch.randn(8, generator=torch.Generator().manual_seed(index))
        return {"x": x, "labels": x.sum()[None]}


class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": torch.nn.functional.mse_loss(super().forward(x), labels)}


class Say(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        print(f"step {state.global_step}", flush=True)


set_seed(0)
args = TrainingArguments("out", per_device_train_batch_size=8, max_steps=64, report_to=[])
Trainer(Model(8, 1), args, train_dataset=Slow(), callbacks=[Say()]).train()
"""


def optimize(folder, *command):
    done = leverbook("optimize", "--out=tuned", "--", *command, cwd=folder, env=ENV, timeout=3500)
    assert done.returncode == 0, done.stderr
    result = read_result(folder / "tuned")
    assert result["accepted"][0].startswith("loader_workers") and result["speedup"]["low"] > 1
    assert not {lever["verdict"] for lever in result["levers"]} & {"not_applied", "failed"}
    return result


def own_speedup(folder, command):
    """Compare the two jobs' later steps by when they print them, where Leverbook cannot load."""
    (folder / "leverbook.py").write_text("raise ImportError('it is not installed')")
    env = os.environ | ENV | {"PYTHONPATH": str(folder), "PYTHONUNBUFFERED": "1"}

    def seconds(words):
        with subprocess.Popen(words, cwd=folder, env=env, stdout=subprocess.PIPE) as process:
            times = [time.monotonic() for line in process.stdout if re.search(rb"step \d", line)]
        assert process.returncode == 0
        return times[-1] - times[len(times) // 4]

    return seconds(command) / seconds([folder / "tuned/winner/run.sh"])


def test_a_hugging_face_trainer_with_a_slow_loader(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "train.py").write_text(TRAINER)
    command = [sys.executable, "train.py"]
    speedup = optimize(tmp_path, *command)["speedup"]
    assert "+args = " in (patch := (tmp_path / "tuned/winner/changes.patch").read_text())
    assert "dataloader_num_workers=" in patch and (tmp_path / "train.py").read_text() == TRAINER
    assert speedup["low"] / 1.5 < own_speedup(tmp_path, command) < speedup["high"] * 1.5


def test_the_ddp_example_under_torchrun(tmp_path):
    pytest.importorskip("torch")
    script = example_workload("ddp").with_name("train.py")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        command += [f"--master-port={free.getsockname()[1]}", script, "--epochs=1", "--read-ms=15"]
    speedup = optimize(tmp_path, *command)["speedup"]
    assert speedup["low"] / 1.5 < own_speedup(tmp_path, command) < speedup["high"] * 1.5
