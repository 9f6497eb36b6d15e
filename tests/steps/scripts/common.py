"""A model with a known cost for each sample, and the script's own record of its pace."""

import argparse
import json
import os
import time

import torch
from torch.utils.data import TensorDataset

WIDTH = 4

parser = argparse.ArgumentParser()
parser.add_argument("clock")
parser.add_argument("--way", default="")
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--groups", type=int, default=2)
parser.add_argument("--stage", type=int, default=0)
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--cost", type=float, default=0.002, help="seconds for each sample")
arguments = parser.parse_args()
torch.manual_seed(0)


class Clock:
    """When each update ended, and the samples that this rank had put through the model by then."""

    def __init__(self):
        self.samples, self.ticks = 0, []

    def tick(self):
        self.ticks.append((time.time(), self.samples))
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        with open(os.path.join(arguments.clock, f"clock-{rank}.jsonl"), "a") as file:
            file.write(json.dumps(self.ticks[-1]) + "\n")


clock = Clock()


def pay(samples):
    clock.samples += samples
    time.sleep(arguments.cost * samples)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        pay(len(x))
        return self.head(self.body(x))


def groups(model):
    weights = list(model.parameters())
    return [{"params": weights[n :: arguments.groups]} for n in range(arguments.groups)]


def dataset(ranks=1):
    """Enough for 18 steps and a short one, so that two epochs hold a short batch in the middle."""
    step = arguments.batch * arguments.accumulate
    count = (18 * step + (step // 2 if arguments.accumulate == 1 else 0)) * ranks
    return TensorDataset(torch.randn(count, WIDTH), torch.randn(count, WIDTH))


def join_group():
    """Return the number of ranks."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        torch.distributed.init_process_group("gloo")
        return torch.distributed.get_world_size()
    return 1


def leave_group():
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
