"""Let TunableOp tune during the first optimizer step only, and use its results after that."""

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


def stop_tuning(*_):
    if torch.cuda.tunable.tuning_is_enabled():
        torch.cuda.tunable.tuning_enable(False)
        print(f"lever: tuned={len(torch.cuda.tunable.get_results())}", flush=True)


register_optimizer_step_post_hook(stop_tuning)
