import importlib.util
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from collectors.logs.follow import follow, read_file

SAMPLE = next((Path(__file__).parent / "samples").glob("*tfevents*"))

LIGHTNING = """
import lightning, torch
from torch.utils.tensorboard import SummaryWriter

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 1)
    def training_step(self, batch):
        self.log("train_loss", 1 / (self.global_step + 1))
        return self.net(batch).mean()
    def validation_step(self, batch):
        self.log("val_loss", 7.0)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

data = torch.utils.data.DataLoader(torch.ones(10, 2))
lightning.Trainer(max_epochs=2, log_every_n_steps=5, accelerator="cpu").fit(Model(), data, data)

with SummaryWriter("tensors") as writer:
    for step in range(1, 4):
        writer.add_scalar("Loss/test", 9.0, step, new_style=True)
        writer.add_histogram("weights", torch.rand(100), step)
        writer.add_text("notes", "x" * 200_000, step)
        writer.add_scalar("Loss/train", step / 4, step, new_style=True, double_precision=step == 3)
        writer.add_scalar("lr", 0.1, step * 1000, new_style=True)

with SummaryWriter("diverged") as writer:
    for step, loss in enumerate([2.5, 0, 0]):
        writer.add_scalar("train/loss", loss, step)
    writer.add_scalar("eval/loss", float("nan"), 2)
"""


def test_a_trainers_event_file():
    reading = read_file(SAMPLE)
    assert (reading.step, reading.epoch, reading.trainer) == (40, 0.2, "huggingface")
    assert reading.loss == pytest.approx(2.8386, abs=1e-4)
    assert reading.metrics == pytest.approx({"eval_loss": 2.755, "train_loss": 3.207}, abs=1e-3)


def test_a_half_written_record_waits_for_its_end(tmp_path):
    data, path = SAMPLE.read_bytes(), tmp_path / SAMPLE.name
    cut = data.rindex(b"train/loss") + 12
    path.write_bytes(data[:cut])
    with closing(follow(path)) as follower:
        follower.poll()
        assert follower.reading(final=True).step == 35
        path.write_bytes(data)
        follower.poll()
        assert (follower.reading(), follower.tail(5)) == (read_file(SAMPLE), [])


def test_a_large_file_is_read_from_the_middle_of_a_record(tmp_path):
    (path := tmp_path / SAMPLE.name).write_bytes(SAMPLE.read_bytes() * 300)
    with closing(follow(path)) as follower:
        follower.poll()
        assert (follower.reading().step, follower.reading().loss) == (40, read_file(SAMPLE).loss)


@pytest.mark.heavy
@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["lightning", "tensorboard"])),
    reason="needs the trainers extra",
)
def test_files_written_by_lightning_and_torch(tmp_path):
    subprocess.run([sys.executable, "-c", LIGHTNING], cwd=tmp_path, check=True)
    reading = read_file(next(tmp_path.glob("lightning_logs/*/*tfevents*")))
    assert (reading.step, reading.epoch, reading.loss) == (19, 1, 0.05)
    assert reading.metrics == {"val_loss": 7.0}
    reading = read_file(next(tmp_path.glob("tensors/*")))
    assert (reading.step, reading.loss, reading.metrics) == (3, 0.75, {"loss_test": 9.0})
    reading = read_file(next(tmp_path.glob("diverged/*")))
    assert (str(reading.loss), reading.bad_losses, reading.loss_printed_as_zero) == ("nan", 2, True)
