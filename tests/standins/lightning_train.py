"""A real Lightning run with every default, including its progress bar."""

import time

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, _):
        time.sleep(0.02)
        loss = self.layer(batch).square().mean()
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


torch.set_num_threads(1)
batches = torch.utils.data.DataLoader(torch.rand(100, 4))
lightning.Trainer(max_epochs=1000, accelerator="cpu").fit(Model(), batches)
