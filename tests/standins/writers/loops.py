"""Hand-written PyTorch loops, which save with torch.save, safetensors, DCP or accelerate."""

import re

import accelerate
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from tests.standins.writers.pace import MAX_STEPS, OUT, highest, steps_in

WIDTH = 256


def new_model():
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2)))


class Loop:
    """A training loop. `name` is its checkpoint's name: without `{step}`, it saves in place."""

    def __init__(self, name):
        self.name = name

    def build(self):
        self.model = new_model()
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def take_step(self):
        self.optimizer.zero_grad()
        loss = (self.model(torch.rand(4, WIDTH)) - 1).square().mean()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def train(self, pace):
        self.pace = pace
        pace.attach_to_torch()
        self.build()
        for _ in range(MAX_STEPS):
            pace.print_step(self.take_step())
            if pace.save_is_due:
                self.save(OUT / self.name.format(step=pace.step))

    def newest(self):
        return highest(self.name.format(step="*"))

    def optimizer_tensors(self):
        states = self.optimizer.state_dict()["state"].items()
        return {f"{index}.{key}": value for index, state in states for key, value in state.items()}

    def state(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer_tensors()}


class OneFile(Loop):
    """`torch.save` of the model and the optimizer together."""

    def save(self, path):
        torch.save(self.state(), path)

    def load(self, path):
        state = torch.load(path)
        new_model().load_state_dict(state["model"])
        return steps_in(state)


class TwoFiles(Loop):
    """`torch.save` of the model, and then of the optimizer to a file beside it."""

    def save(self, path):
        for part, state in self.state().items():
            torch.save(state, self._file(path, part))

    def load(self, path):
        state = {part: torch.load(self._file(path, part)) for part in ("model", "optimizer")}
        new_model().load_state_dict(state["model"])
        return steps_in(state)

    def _file(self, path, part):
        return path.with_name(re.sub("^(model|optimizer)", part, path.name))


class Safetensors(Loop):
    """A folder of two safetensors files. The pauses are between its two native calls."""

    def save(self, path):
        path.mkdir()
        for part, state in self.state().items():
            self.pace.pause(0.5)
            safetensors.torch.save_file(state, path / f"{part}.safetensors")

    def load(self, path):
        parts = ("model", "optimizer")
        state = {part: safetensors.torch.load_file(path / f"{part}.safetensors") for part in parts}
        new_model().load_state_dict(state["model"])
        return steps_in(state)


class Distributed(Loop):
    """`torch.distributed.checkpoint`, with a file for each tensor, as if there were many ranks."""

    def train(self, pace):
        pace.pause_before(FileSystem, "create_stream", 0.08)
        super().train(pace)

    def save(self, path):
        dcp.save(self.state(), storage_writer=self._storage(path), no_dist=True)

    def load(self, path):
        self.build()
        self.take_step()  # Adam has no tensors to load into before its first step
        state = self.state()
        dcp.load(state, checkpoint_id=path, no_dist=True)
        return steps_in(state)

    def _storage(self, path):
        return dcp.FileSystemWriter(path, single_file_per_rank=False, sync_files=False)


class DistributedAsync(Distributed):
    """`async_save`, during which the training carries on."""

    _future = None

    def save(self, path):
        if self._future:
            self._future.result()
        step = self.pace.step
        self._future = dcp.async_save(
            self.state(), storage_writer=self._storage(path), no_dist=True
        )
        self.pace.saving = lambda: None if self._future.done() else step


class Accelerate(Loop):
    """accelerate's `save_state`."""

    def build(self):
        super().build()
        self.accelerator = accelerate.Accelerator(cpu=True)
        self.model, self.optimizer = self.accelerator.prepare(self.model, self.optimizer)

    def save(self, path):
        self.accelerator.save_state(path)

    def load(self, path):
        self.build()
        self.accelerator.load_state(path)
        torch.load(path / "random_states_0.pkl", weights_only=False)  # load_state hides its errors
        return steps_in(self.state())
