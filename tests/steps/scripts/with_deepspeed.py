"""DeepSpeed, at the ZeRO `--stage` asked for."""

import os
import socket

import deepspeed
import torch
from common import Net, arguments, clock, dataset, groups, leave_group

if "RANK" not in os.environ:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
# Or it compiles its shared-memory collectives first, which takes minutes.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
model = Net()
engine, _, loader, _ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(groups(model), lr=0.001),
    training_data=dataset(torch.distributed.get_world_size()),
    config={
        "train_micro_batch_size_per_gpu": arguments.batch,
        "gradient_accumulation_steps": arguments.accumulate,
        "zero_optimization": {
            "stage": arguments.stage,
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
        },
    },
)
loader.num_local_io_workers = 0
for _ in range(2):
    for x, y in loader:
        engine.backward(torch.nn.functional.mse_loss(engine(x), y))
        before = engine.global_steps
        engine.step()
        if engine.global_steps > before:
            clock.tick()
leave_group()
