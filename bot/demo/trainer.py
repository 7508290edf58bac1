"""A toy training loop. It knows nothing of gpuward: it only logs, saves, and saves on SIGTERM."""

import argparse
import json
import os
import signal
import threading
import time
from pathlib import Path

_STEP_S = 0.1
_TOTAL_STEPS = 100_000
_SAVE_EVERY = 100


def save(folder: Path, step: int) -> None:
    checkpoint = folder / f"checkpoint-{step}"
    checkpoint.mkdir(parents=True, exist_ok=True)
    (checkpoint / "weights.bin").write_bytes(os.urandom(4096))
    (checkpoint / "trainer_state.json").write_text(json.dumps({"global_step": step}))


def train(folder: Path, hang_at: int | None, slow_at: int | None) -> None:
    stopping, parent = threading.Event(), os.getppid()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    step = 0
    while os.getppid() == parent and step < _TOTAL_STEPS:  # never outlive the demo
        if step == hang_at:
            time.sleep(1)
            continue
        time.sleep(_STEP_S * (3 if slow_at is not None and step >= slow_at else 1))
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
    options = parser.parse_args()
    train(options.output_dir, options.hang_at, options.slow_at)
