"""Megatron Core's own schedules and optimizer, as one pipeline over all the ranks."""

import torch
from common import WIDTH, Net, arguments, clock, join_group, leave_group
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.optimizer import OptimizerConfig
from megatron.core.optimizer.optimizer import FP32Optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

# Megatron asks for a GPU by name, and these give it the CPU.
zeros, tensor = torch.zeros, torch.tensor
torch.zeros = lambda *args, device=None, **kwargs: zeros(*args, **kwargs)
torch.tensor = lambda *args, device=None, **kwargs: tensor(*args, **kwargs)
torch.cuda.current_device = lambda: "cpu"

ranks = join_group()
parallel_state.initialize_model_parallel(pipeline_model_parallel_size=ranks)


class Stage(Net):
    model_type = ModelType.encoder_or_decoder
    config = TransformerConfig(
        num_layers=ranks,
        hidden_size=WIDTH,
        num_attention_heads=1,
        pipeline_model_parallel_size=ranks,
        pipeline_dtype=torch.float32,
        batch_p2p_sync=False,
        deallocate_pipeline_outputs=True,
        grad_scale_func=lambda loss: loss * 1024,
    )

    def set_input_tensor(self, tensors):
        [self.received] = tensors

    def forward(self, x):
        """The sequence comes first, and is one token long."""
        return super().forward((x if self.received is None else self.received)[0])[None].clone()


def forward_step(_, model):
    x, y = torch.randn(2, 1, arguments.batch, WIDTH)
    return model(x), lambda output: (torch.nn.functional.mse_loss(output, y), {})


model = Stage()
inner = torch.optim.SGD(model.parameters(), lr=1e-5)
optimizer = FP32Optimizer(inner, OptimizerConfig(clip_grad=0), None)
for _ in range(36):
    optimizer.zero_grad()
    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=None,
        model=model,
        num_microbatches=arguments.accumulate,
        seq_length=1,
        micro_batch_size=arguments.batch,
    )
    optimizer.step()
    clock.tick()
leave_group()
