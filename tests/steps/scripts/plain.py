"""Plain PyTorch, in the `--way` asked for, alone or under DDP."""

import torch
from common import Net, arguments, clock, dataset, groups, join_group, leave_group, pay
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, DistributedSampler

ranks, way, model = join_group(), arguments.way, Net()
if way == "compiled":
    model = torch.nn.Sequential(model.body, model.head)
if ranks > 1 and way == "fsdp":
    from torch.distributed.fsdp import fully_shard

    for module in (model.body, model):
        fully_shard(module)
elif ranks > 1 and way != "inference":
    model = torch.nn.parallel.DistributedDataParallel(model)
data = dataset(ranks)
loader = DataLoader(data, arguments.batch, sampler=DistributedSampler(data) if ranks > 1 else None)
optimizers = []
if way == "optimizers":
    optimizers = [torch.optim.SGD([group], lr=0.01) for group in groups(model)]
elif way not in ("inference", "by_hand"):
    optimizers = [torch.optim.SGD(groups(model), lr=0.01)]


def train(x, y, updates):
    (mse_loss(model(x), y) / arguments.accumulate).backward()
    for optimizer in optimizers if updates else ():
        optimizer.step()
        optimizer.zero_grad()
    for weight in model.parameters() if updates and way == "by_hand" else ():
        weight.data -= 0.01 * weight.grad
        weight.grad = None


if way == "compiled":
    train = torch.compile(train, backend="aot_eager")
for _ in range(2):
    for number, (x, y) in enumerate(loader, 1):
        updates = number % arguments.accumulate == 0
        if way == "compiled":
            pay(len(x))
        if way == "inference":
            with torch.no_grad():
                model(x)
        else:
            train(x, y, updates)
        if updates:
            clock.tick()
leave_group()
