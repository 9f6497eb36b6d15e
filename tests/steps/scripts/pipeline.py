"""One model over two ranks: by torch.distributed.pipelining, by hand, or split within layers."""

import torch
import torch.distributed as dist
from common import WIDTH, Net, arguments, clock, join_group, leave_group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss

join_group()
rank, model = dist.get_rank(), Net()
if arguments.way == "tensor":
    plan = {"body": ColwiseParallel(), "head": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
elif arguments.way == "schedule":
    schedule = ScheduleGPipe(PipelineStage(model, rank, 2, torch.device("cpu")), 2, mse_loss)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(36):
    x, y = torch.randn(2, arguments.batch, WIDTH)
    if arguments.way == "tensor":
        mse_loss(model(x), y).backward()
    elif arguments.way == "schedule":
        schedule.step(target=y) if rank else schedule.step(x)
    elif rank == 0:
        dist.send((hidden := model(x)).detach(), 1)
        dist.recv(gradient := torch.empty_like(x), 1)
        hidden.backward(gradient)
    else:
        dist.recv(x, 0)
        mse_loss(model(x.requires_grad_()), y).backward()
        dist.send(x.grad, 0)
    optimizer.step()
    optimizer.zero_grad()
    clock.tick()
leave_group()
