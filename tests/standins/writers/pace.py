"""What all the writers share: their timing, their decoys, and the step that each tensor holds."""

import os
import re
import shutil
import time
from functools import wraps
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.support.cancel_plans import STEP_S

OUT = Path("out")
MAX_STEPS = 5000
# A tensor's first element is the step divided by this, which is exact and keeps the weights small.
SCALE = 1024
_LARGE_RECORD_BYTES = 64 * 1024
_unslowed_save = torch.save


class Pace:
    """Slows a training's steps, writes its decoys, and tells the harness how far it really is."""

    def __init__(self, plan, writer):
        self.plan, self._writer = plan, writer
        self.step = 0
        # An asynchronous writer replaces this. It gives the step that is being saved, or None.
        self.saving = lambda: None
        self._decoy_is_due = False

    def end_step(self):
        time.sleep(STEP_S)
        self.step += 1
        saving = self.saving()
        # These files are outside the run's folder, so that gpuward learns nothing from them.
        Path("../progress.new").write_text(f"{self.step} {saving or self.step}")
        Path("../progress.new").replace("../progress")
        if saving is None and Path("../stop").exists():
            os._exit(0)
        self._decoy_is_due |= self.step % self.plan.save_steps == self.plan.save_steps // 2
        if self._decoy_is_due and saving is None:
            self._decoy_is_due = False
            self._write_decoy()

    def _write_decoy(self):
        if self.plan.decoy == "backup.pt":
            if old := self._writer.newest():
                files = [old] if old.is_file() else filter(Path.is_file, old.rglob("*"))
                shutil.copy(max(files, key=lambda file: file.stat().st_size), OUT / "backup.pt")
        elif self.plan.decoy:
            _unslowed_save(torch.rand(8, 8), OUT / self.plan.decoy.format(step=self.step))

    def pause(self, share):
        """Sleep for a share of the time that one save should take."""
        time.sleep(self.plan.save_s * share)

    def pause_before(self, owner, name, share):
        """Make a library's function pause before it does its work."""
        function = getattr(owner, name)

        @wraps(function)
        def paused(*args, **kwargs):
            self.pause(share)
            return function(*args, **kwargs)

        setattr(owner, name, paused)

    def attach_to_torch(self):
        """Pace every torch optimizer, and slow `torch.save` before and within each file."""
        pace, write_archive = self, torch.serialization._save

        class SlowArchive:
            """torch's own zip writer, with a pause after each large tensor."""

            def __init__(self, archive):
                self._archive = archive

            def __getattr__(self, name):
                return getattr(self._archive, name)

            def write_record(self, name, data, size):
                self._archive.write_record(name, data, size)
                if size >= _LARGE_RECORD_BYTES:
                    pace.pause(0.1)

        def write_slowly(saved, archive, *args, **kwargs):
            write_archive(saved, SlowArchive(archive), *args, **kwargs)

        def save(saved, target, *args, **kwargs):
            if isinstance(target, str | Path):
                self.pause(0.25)
            _unslowed_save(saved, target, *args, **kwargs)

        def after_step(optimizer, *_):
            self.end_step()
            for weight, state in optimizer.state.items():
                for tensor in (weight.data, state["exp_avg"], state["exp_avg_sq"]):
                    tensor.view(-1)[0] = self.step / SCALE

        torch.save, torch.serialization._save = save, write_slowly
        register_optimizer_step_post_hook(after_step)

    def print_step(self, loss):
        print(f"step {self.step}/{MAX_STEPS} loss {loss:.4f}", flush=True)

    @property
    def save_is_due(self):
        return self.step % self.plan.save_steps == 0 and not Path("../stop").exists()


def steps_in(tree):
    """The steps that the tensors of a nested dictionary hold. A scalar is Adam's own count."""
    if isinstance(tree, dict):
        return set().union(*map(steps_in, tree.values()))
    if not hasattr(tree, "ndim"):
        return set()
    return {round(tree.reshape(-1)[0].item() * (SCALE if tree.ndim else 1))}


def highest(pattern):
    """The match in the output folder with the highest number, or None."""

    def numbers(path):
        return [int(digits) for digits in re.findall(r"\d+", path.name)]

    return max(OUT.glob(pattern), key=numbers, default=None)
