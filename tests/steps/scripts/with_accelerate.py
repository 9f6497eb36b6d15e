"""Accelerate, whose optimizer is called for every micro-batch."""

import torch
from accelerate import Accelerator
from common import Net, arguments, clock, dataset, groups, leave_group
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=arguments.accumulate)
model, loader = Net(), DataLoader(dataset(accelerator.num_processes), arguments.batch)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(groups(model), 0.01), loader)
for _ in range(2):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            clock.tick()
leave_group()
