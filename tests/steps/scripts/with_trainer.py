"""Hugging Face's Trainer."""

import os

import torch
from common import Net, arguments, clock, dataset, leave_group
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(Net):
    def forward(self, x, labels):
        return {"loss": torch.nn.functional.mse_loss(super().forward(x), labels)}


class Tick(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        clock.tick()


ranks = int(os.environ.get("WORLD_SIZE", 1))
settings = TrainingArguments(
    os.path.join(arguments.clock, "trainer"),
    per_device_train_batch_size=arguments.batch,
    gradient_accumulation_steps=arguments.accumulate,
    num_train_epochs=2,
    save_strategy="no",
    use_cpu=True,
    ddp_backend="gloo" if ranks > 1 else None,
    report_to=[],
)
data = [{"x": x, "labels": y} for x, y in dataset(ranks)]
Trainer(Model(), settings, train_dataset=data, callbacks=[Tick()]).train()
leave_group()
