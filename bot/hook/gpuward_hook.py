"""Save a checkpoint and stop on SIGTERM, in a training loop of your own.

Keep this file beside your script as gpuward_hook.py. It needs only Python 3.8 or later, on Unix.

One process:

    import torch
    from gpuward_hook import SaveOnSigterm, latest_checkpoint

    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.Adam(model.parameters())

    def save(folder):
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, folder / "state.pt")

    done, folder = latest_checkpoint("out")  # (0, None) on a first start
    if folder:
        state = torch.load(folder / "state.pt")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    with SaveOnSigterm("out", save, total_steps=100_000) as hook:
        for step in range(done + 1, 100_001):
            optimizer.zero_grad()
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            print(f"step {step}/100000", flush=True)
            if hook.should_stop(step):  # true once out/checkpoint-STEP/ is saved
                break

Several ranks, as with `torchrun --nproc-per-node=2 train.py`:

    import os
    import torch
    import torch.distributed as dist
    from gpuward_hook import SaveOnSigterm, latest_checkpoint

    on_gpu = torch.cuda.is_available()
    device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu"
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
    optimizer = torch.optim.Adam(model.parameters())

    def any_rank(flag):
        flags = torch.tensor([int(flag)], device=device)
        dist.all_reduce(flags, op=dist.ReduceOp.MAX)
        return bool(flags.item())

    def save(folder):  # called on every rank
        if dist.get_rank() == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, folder / "state.pt")

    done, folder = latest_checkpoint("out")
    if folder:
        state = torch.load(folder / "state.pt", map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    with SaveOnSigterm("out", save, any_rank=any_rank, total_steps=100_000) as hook:
        for step in range(done + 1, 100_001):
            optimizer.zero_grad()
            model(torch.randn(4, 8, device=device)).square().mean().backward()
            optimizer.step()
            print(f"step {step}/100000", flush=True)
            if hook.should_stop(step):  # every rank calls it, at the same steps
                break
    del model  # gloo can deadlock if the model is freed after the process group
    dist.destroy_process_group()

`hook.save(step)` writes an ordinary checkpoint in the same layout. After the loop, `hook.stopped`
is true if a signal ended it. Leaving the `with` block restores the previous SIGTERM handler. Keep
inside the block any work that a second SIGTERM must not interrupt, such as a final export.
"""

from __future__ import annotations

import ctypes
import json
import math
import operator
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

__all__ = ["SaveOnSigterm", "latest_checkpoint"]

# gpuward reads these two files to decide whether a checkpoint is complete. The state file follows
# the format of the Hugging Face Trainer.
_INCOMPLETE_MARKER = "checkpoint-is-incomplete.txt"
_STATE_FILE = "trainer_state.json"
_MFD_CLOEXEC = 1  # from <sys/mman.h>
_libc = ctypes.CDLL(None)
_undo = ExitStack()  # undoes what the open SaveOnSigterm block has changed in this process
_forking = threading.local()  # holds a thread's signal mask while that thread forks


class SaveOnSigterm:
    """A context manager in which SIGTERM makes `should_stop` save a checkpoint and return True.

    output_dir:  checkpoints go to output_dir/checkpoint-STEP/.
    save:        takes that folder, a Path, and returns once its files are written.
    any_rank:    takes this rank's flag, waits for all ranks, and returns whether any flag is true.
    kill_wait:   seconds from the first SIGTERM until `should_stop` acts. Later ones are ignored.
    total_steps: the planned last step. gpuward uses it to tell a stopped run from a finished one.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        save: Callable[[Path], object],
        *,
        any_rank: Callable[[bool], object] | None = None,
        kill_wait: float = 3.0,
        total_steps: int | None = None,
    ) -> None:
        if not callable(save):
            raise TypeError(f"save must be a function that takes a folder, not {save!r}.")
        if not 0 <= kill_wait < math.inf:
            raise ValueError(f"kill_wait must be 0 or more seconds, not {kill_wait!r}.")
        if any_rank is None and os.environ.get("WORLD_SIZE", "1") not in ("", "0", "1"):
            raise ValueError(
                "WORLD_SIZE says that there are several ranks, which could stop at different "
                "steps. Pass any_rank as in gpuward_hook.py's example, or any_rank=bool if this "
                "process trains alone."
            )
        self.stopped = False
        self._output_dir = Path(output_dir).expanduser().resolve()
        self._write_files = save
        self._any_rank = any_rank or bool
        self._kill_wait = kill_wait
        self._total_steps = (
            None if total_steps is None else _non_negative_int("total_steps", total_steps)
        )
        self._stop_at = math.inf  # monotonic time from which should_stop saves

    def __enter__(self) -> SaveOnSigterm:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("Enter SaveOnSigterm on the main thread: only it may catch signals.")
        previous = signal.getsignal(signal.SIGTERM)
        if isinstance(getattr(previous, "__self__", None), SaveOnSigterm):
            raise RuntimeError("A SaveOnSigterm block is already open. Use one around the loop.")
        self._output_dir.mkdir(parents=True, exist_ok=True)
        self.stopped, self._stop_at = False, math.inf
        # The signal module cannot read or restore a handler that C code installed, but sigaction
        # can. The buffer is larger than any platform's struct sigaction.
        action = ctypes.create_string_buffer(512)
        _libc.sigaction(signal.SIGTERM, None, action)
        _undo.callback(_libc.sigaction, signal.SIGTERM, action, None)
        _undo.callback(signal.signal, signal.SIGTERM, previous or signal.SIG_DFL)
        signal.signal(signal.SIGTERM, self._on_sigterm)
        _announce(self._output_dir)
        return self

    def __exit__(self, *_: object) -> None:
        _undo.close()

    def should_stop(self, step: int) -> bool:
        """Save a checkpoint if SIGTERM has asked for one, and return whether to stop.

        Call this on every rank once `step` is done. True means that the checkpoint is complete.
        """
        step = _non_negative_int("step", step)
        if not self.stopped and signal.getsignal(signal.SIGTERM) != self._on_sigterm:
            raise RuntimeError(
                "SIGTERM would not reach this hook. Call should_stop inside its `with` block, and "
                "set up whatever else handles SIGTERM before that block."
            )
        if not self.stopped and self._true_on_any_rank(time.monotonic() >= self._stop_at):
            self._save(step, stopping=True)
            self.stopped = True
        return self.stopped

    def save(self, step: int) -> Path:
        """Write an ordinary checkpoint and return its folder. Every rank must call this."""
        return self._save(_non_negative_int("step", step), stopping=False)

    def _on_sigterm(self, *_: object) -> None:
        self._stop_at = min(self._stop_at, time.monotonic() + self._kill_wait)

    def _true_on_any_rank(self, flag: bool) -> bool:
        """Wait for all ranks, and return whether any of them passed a true flag."""
        answer = self._any_rank(flag)
        if answer is None:
            raise TypeError("any_rank returned None. Return whether any rank's flag is true.")
        return bool(answer)

    def _save(self, step: int, *, stopping: bool) -> Path:
        folder = self._output_dir / f"checkpoint-{step}"
        state = {
            "written_by": "gpuward-hook",
            "global_step": step,
            "max_steps": self._total_steps,
            "stateful_callbacks": {"TrainerControl": {"args": {"should_training_stop": stopping}}},
        }
        # Every rank runs every stage, because the ranks may not share a file system.
        self._on_all_ranks(_mark_incomplete, folder)
        self._on_all_ranks(self._write_files, folder)
        self._on_all_ranks(lambda folder: _write_state(folder, state), folder)
        self._on_all_ranks(_mark_complete, folder)
        return folder

    def _on_all_ranks(self, stage: Callable[[Path], object], folder: Path) -> None:
        """Run one stage of a save, and wait for all ranks. If one rank fails, all raise."""
        try:
            stage(folder)
        except Exception as error:
            # Print the error before synchronising. The other ranks may be stuck in a collective
            # operation inside their save function, and then the next call never returns.
            with suppress(OSError):
                print(f"Could not save {folder}: {error!r}", file=sys.stderr, flush=True)
            with suppress(Exception):
                self._true_on_any_rank(True)
            raise
        if self._true_on_any_rank(False):
            raise RuntimeError(f"Another rank could not save {folder}. Its error says why.")


def latest_checkpoint(output_dir: str | os.PathLike[str]) -> tuple[int, Path | None]:
    """Return the step and folder of the complete checkpoint with the highest step, or (0, None)."""
    complete = [
        (int(named[1]), state.parent)
        for state in Path(output_dir).expanduser().glob(f"checkpoint-*/{_STATE_FILE}")
        if (named := re.fullmatch(r"checkpoint-(\d+)", state.parent.name))
        and not state.with_name(_INCOMPLETE_MARKER).exists()
        # A rank that saves nothing leaves only the state file, if it has a disk of its own.
        and any(path != state and path.is_file() for path in state.parent.rglob("*"))
    ]
    return max(complete) if complete else (0, None)


def _non_negative_int(name: str, value: int) -> int:
    with suppress(TypeError):
        if operator.index(value) >= 0:
            return int(value)
    raise ValueError(f"{name} must be an int, 0 or more, not {value!r}.")


def _mark_incomplete(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _INCOMPLETE_MARKER).touch()
    # A state file from an earlier save of this step would describe files that are being replaced.
    (folder / _STATE_FILE).unlink(missing_ok=True)


def _mark_complete(folder: Path) -> None:
    (folder / _INCOMPLETE_MARKER).unlink(missing_ok=True)


def _write_state(folder: Path, state: object) -> None:
    # The file exists already if another rank was faster, or if the save function wrote it.
    with suppress(FileExistsError), (folder / _STATE_FILE).open("x") as file:
        json.dump(state, file)


def _announce(output_dir: Path) -> None:
    """Open an in-memory file that holds the output folder's path.

    gpuward finds the file through /proc, and so learns that this run saves on SIGTERM, and where.
    """
    # Many builds of Python lack os.memfd_create although the system has it.
    create = getattr(_libc, "memfd_create", None)
    descriptor = create(b"gpuward-hook", _MFD_CLOEXEC) if create else -1
    if descriptor >= 0:
        _undo.callback(os.close, descriptor)
        os.write(descriptor, os.fsencode(output_dir))


def _before_fork() -> None:
    # Block SIGTERM during the fork. If it reached the child before the child had removed the
    # inherited handler, the signal would be lost.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    """Remove the handler in a child. A pool's worker that kept it would survive terminate()."""
    _undo.close()
    _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
