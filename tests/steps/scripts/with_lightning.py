"""Lightning, which starts its own ranks, and validates before it trains."""

import lightning
import torch
from common import WIDTH, Net, arguments, clock, dataset, groups
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.net.head(batch)

    def on_train_batch_end(self, outputs, batch, number):
        if (number + 1) % arguments.accumulate == 0:
            clock.tick()

    def configure_optimizers(self):
        return torch.optim.SGD(groups(self), lr=0.01)


lightning.Trainer(
    accelerator="cpu",
    devices=arguments.devices,
    max_epochs=2,
    accumulate_grad_batches=arguments.accumulate,
    logger=False,
    enable_checkpointing=False,
).fit(
    Model(),
    DataLoader(dataset(arguments.devices), arguments.batch),
    DataLoader(torch.ones(300, WIDTH), 50),
)
