"""A toy training script for the demo, which imports nothing from gpuward.

The script logs each step and saves checkpoints. On SIGTERM it saves once more and exits. With
`--resume` it continues from a checkpoint.
"""

import argparse
import json
import os
import signal
import threading
import time
from pathlib import Path

_STEP_S = 0.1
_TOTAL_STEPS = 100_000
_SAVE_EVERY = 50


def save(folder: Path, step: int) -> None:
    """Write a dummy checkpoint, named as the Hugging Face Trainer names its checkpoints."""
    checkpoint = folder / f"checkpoint-{step}"
    checkpoint.mkdir(parents=True, exist_ok=True)
    (checkpoint / "weights.bin").write_bytes(os.urandom(4096))
    (checkpoint / "trainer_state.json").write_text(json.dumps({"global_step": step}))


def train(
    folder: Path,
    hang_at: int | None,
    slow_at: int | None,
    resume: Path | None = None,
    demo_pid: int | None = None,
) -> None:
    """Run the loop. It hangs at step `hang_at`, and is three times slower from step `slow_at`.

    A resumed run does not hang again. The loop ends when the process `demo_pid` has exited.
    """
    stopping, demo = threading.Event(), Path(f"/proc/{demo_pid or os.getppid()}")
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    step = 0
    if resume:
        step, hang_at = json.loads((resume / "trainer_state.json").read_text())["global_step"], None
    # The simulated node learns from this file which process is on the GPU.
    folder.with_suffix(".pid").write_text(str(os.getpid()))
    while demo.exists() and step < _TOTAL_STEPS:
        if step == hang_at:
            time.sleep(1)
            continue
        is_slow = slow_at is not None and step >= slow_at
        time.sleep(3 * _STEP_S if is_slow else _STEP_S)
        step += 1
        print(f"step {step}/{_TOTAL_STEPS} loss {0.5 + 20 / (step + 50) ** 0.5:.4f}", flush=True)
        if stopping.is_set() or step % _SAVE_EVERY == 0:
            save(folder, step)
        if stopping.is_set():
            return


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--run_name")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--hang_at", type=int)
    parser.add_argument("--slow_at", type=int)
    parser.add_argument("--resume", type=Path)
    options = parser.parse_args()
    demo_pid = int(os.environ.get("DEMO_PID", 0))
    train(options.output_dir, options.hang_at, options.slow_at, options.resume, demo_pid)
