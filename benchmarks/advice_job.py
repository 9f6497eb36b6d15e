"""A small CPU training job with one fault at a time, or with its cure: see bench_advice.py."""

import sys
import time

import torch
from torch import nn
from torch.nn import functional

fault, is_cured = sys.argv[1], sys.argv[2] == "after"
LENGTH = 512 if fault == "unfused_attention" else 64
WIDTH, LAYERS = (384, 4) if fault == "unfused_optimizer" else (64, 2)
BATCH = {"unfused_optimizer": 1, "unfused_attention": 2}.get(fault, 32)


class Samples(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 10_000

    def __getitem__(self, index: int) -> torch.Tensor:
        if fault == "slow_loader":
            time.sleep(0.001)
        return torch.randn(LENGTH, WIDTH)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.project(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        if fault == "unfused_attention" and not is_cured:
            mixed = (q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5).softmax(-1) @ v
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


model = nn.Sequential(*(Block() for _ in range(LAYERS)))
# In the null pair the optimizer is fused too, but it has next to nothing to do.
is_fused = is_cured or fault not in ("unfused_optimizer", "null")
optimizer = torch.optim.AdamW(model.parameters(), fused=is_fused)
workers = 4 if fault == "slow_loader" and is_cured else 0
for step, batch in enumerate(torch.utils.data.DataLoader(Samples(), BATCH, num_workers=workers)):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    if fault == "host_stall" and (not is_cured or step % 10 == 0):
        time.sleep(0.03)
