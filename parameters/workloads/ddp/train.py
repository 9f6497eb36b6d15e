"""A small data-parallel classifier, with mistakes that real training scripts make.

It knows nothing of Leverbook. The loader reads each sample from "slow storage" in the training
process, every step waits for its loss, and the optimizer updates one tensor at a time.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

FEATURES, CLASSES = 64, 10


class SlowStorage(Dataset):
    def __init__(self, samples, read_ms):
        generator = torch.Generator().manual_seed(0)
        self.inputs = torch.randn(samples, FEATURES, generator=generator)
        self.labels = (self.inputs @ torch.randn(FEATURES, CLASSES, generator=generator)).argmax(1)
        self.read_s = read_ms / 1000

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        time.sleep(self.read_s)
        return self.inputs[index], self.labels[index]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--samples", type=int, default=4096)
    parser.add_argument("--read-ms", type=float, default=2)
    parser.add_argument("--checkpoints", type=Path)
    arguments = parser.parse_args()
    if not 0 < arguments.batch <= arguments.samples:
        parser.error(f"--batch must be between 1 and the {arguments.samples} samples")
    return arguments


def main():
    arguments = parse_arguments()
    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    torch.manual_seed(0)

    data = SlowStorage(arguments.samples, arguments.read_ms)
    sampler = DistributedSampler(data)
    loader = DataLoader(data, arguments.batch, sampler=sampler, num_workers=arguments.workers)
    layers = [nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, CLASSES)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, foreach=False)

    for epoch in range(arguments.epochs):
        sampler.set_epoch(epoch)
        for step, (inputs, labels) in enumerate(loader):
            loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            value = loss.item()
            if step % 10 == 0 and dist.get_rank() == 0:
                print(f"epoch {epoch} step {step} loss {value:.4f}")
        if arguments.checkpoints and dist.get_rank() == 0:
            torch.save(model.module.state_dict(), arguments.checkpoints / f"epoch-{epoch}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
