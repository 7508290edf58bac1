"""Files from the real libraries, whole and cut short."""

import os
import subprocess
import sys
import time
from importlib.util import find_spec

import pytest

from collectors.checkpoints.scan import CheckpointScanner

pytestmark = pytest.mark.heavy

WRITERS = """
import contextlib, os, pickle, lightning, safetensors.torch, torch, transformers
import torch.distributed.checkpoint as dcp

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 64)
    def training_step(self, batch, index):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

weights = {str(n): torch.rand(70_000 if n == 3 else 300) for n in range(300)}
for folder in ("torch", "safetensors", "legacy", "interrupted"):
    os.mkdir(folder)
torch.save(weights, "torch/model.pt")
torch.save(weights, "legacy/model.pt", _use_new_zipfile_serialization=False)
safetensors.torch.save_file(weights, "safetensors/model.safetensors")
dcp.save(weights, checkpoint_id="dcp/step-100")
lightning.Trainer(max_epochs=2, accelerator="cpu", default_root_dir="lightning").fit(
    Model(), torch.utils.data.DataLoader(torch.rand(6, 64))
)

class Interrupting:
    # As a signal handler that raises would, between two of the archive's records.
    def __init__(self, archive, left):
        self.archive, self.left = archive, left
    def write_record(self, name, *rest):
        if name == f"data/{self.left}":
            raise KeyboardInterrupt
        self.archive.write_record(name, *rest)

for left in (0, 1, 3, 299):
    with contextlib.suppress(KeyboardInterrupt):
        with torch.serialization._open_zipfile_writer(f"interrupted/step{left}.pt") as archive:
            torch.serialization._save(weights, Interrupting(archive, left), pickle, 2, False)
with contextlib.suppress(Exception):
    torch.save({"cannot be pickled": lambda: 0}, "interrupted/step500.pt")

config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, n_positions=8)
arguments = transformers.TrainingArguments("hf", max_steps=4, logging_steps=1, use_cpu=True)
rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows).train()
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    for library in ("torch", "lightning", "transformers", "accelerate"):
        if find_spec(library) is None:
            pytest.skip(f"{library} is not installed")
    folder = tmp_path_factory.mktemp("writers")
    subprocess.run([sys.executable, "-c", WRITERS], cwd=folder, check=True)
    return folder


def scan_later(folder):
    return CheckpointScanner().scan([folder], now=time.time() + 100)


@pytest.mark.parametrize(
    ("folder", "layout", "step", "file"),
    [
        ("torch", "file", None, "model.pt"),
        ("safetensors", "file", None, "model.safetensors"),
        ("lightning", "lightning", 12, "epoch=1-step=12.ckpt"),
        ("hf", "huggingface", 4, "optimizer.pt"),
    ],
)
def test_whole_at_once_and_never_when_cut(written, folder, layout, step, file):
    (found,) = CheckpointScanner().scan([written / folder])
    assert (found.complete, found.layout, found.step) == (True, layout, step)
    (path,) = (written / folder).rglob(file)
    size = path.stat().st_size
    for kept in (size - 1, size - 22, *range(size - 100, 100, -size // 40), 9, 3, 0):
        os.truncate(path, kept)
        assert [each.complete for each in scan_later(written / folder)] == [False]


def test_dcp_needs_its_metadata(written):
    (found,) = CheckpointScanner().scan([written / "dcp"])
    assert (found.complete, found.layout, found.step) == (True, "dcp", 100)
    (found.path / ".metadata").rename(found.path / ".metadata.tmp")
    assert not scan_later(written / "dcp")[0].complete


def test_an_interrupted_torch_save_is_a_valid_zip_but_not_complete(written):
    assert [each.complete for each in scan_later(written / "interrupted")] == [False] * 5


def test_the_legacy_torch_format_is_complete_when_quiet(written):
    assert scan_later(written / "legacy")[0].complete
