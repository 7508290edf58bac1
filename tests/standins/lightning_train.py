"""A real Lightning run with every default, including its progress bar."""

import argparse
import gc
import time
from pathlib import Path

# Garbage collection would add seconds to these imports, and to the exit.
gc.disable()

import lightning  # noqa: E402
import torch  # noqa: E402

gc.freeze()
gc.enable()

parser = argparse.ArgumentParser()
parser.add_argument("--hang_at", type=int, help="block at this step; a later start does not")
parser.add_argument("--resume", help="the checkpoint to resume from")
parser.add_argument("--tqdm", action="store_true", help="the bar that it has without rich")
options, _ = parser.parse_known_args()
hung = Path("lightning_logs", ".hung")


class Model(lightning.LightningModule):
    """A one-layer model whose steps are slowed to 20 ms."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, _):
        if self.global_step == options.hang_at and not hung.exists():
            hung.touch()
            time.sleep(3600)
        time.sleep(0.02)
        loss = self.layer(batch).square().mean()
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


torch.set_num_threads(1)
batches = torch.utils.data.DataLoader(torch.rand(100, 4))
bars = [lightning.pytorch.callbacks.TQDMProgressBar()] if options.tqdm else None
trainer = lightning.Trainer(max_epochs=1000, accelerator="cpu", callbacks=bars)
trainer.fit(Model(), batches, ckpt_path=options.resume)
