"""A home-made training loop that needs only the standard library."""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
option = parser.add_argument
option("--output_dir", "--saves_to", type=Path, help="gpuward does not know the second name")
option("--wait_for", type=Path, help="take no step until this file exists")
option("--exit_at", type=int)
option("--final_metrics", action="store_true")
option("--steps", type=int, default=100_000)
option("--on_sigterm", choices=["save", "save_and_linger", "half_save", "nothing", "die"])
option("--save_every", type=int, default=0)
option("--last_save", type=int, default=10**9, help="make no ordinary one after this step")
option("--save_seconds", type=float, default=0)
option("--hang_at", type=int)
option("--crash_at", type=int)
options, _ = parser.parse_known_args()
signals = []


def note_signal(*_):
    signals.append(time.time())
    # print() would raise if the signal had interrupted another print().
    os.write(sys.stdout.fileno(), b"got SIGTERM\n")


def save(step, *, finish=True):
    folder = options.output_dir / f"checkpoint-{step}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "checkpoint-is-incomplete.txt").touch()
    (folder / "weights.bin").write_bytes(bytes(1024))
    time.sleep(options.save_seconds)
    if finish:
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
        (folder / "checkpoint-is-incomplete.txt").unlink()


if options.on_sigterm not in (None, "die"):
    signal.signal(signal.SIGTERM, note_signal)
while options.wait_for and not options.wait_for.exists():
    time.sleep(0.02)
for step in range(1, options.steps + 1):
    time.sleep(0.05)
    print(f"step {step}/{options.steps} loss {1 + 1 / step:.4f}", flush=True)
    if step == options.hang_at:
        time.sleep(3600)
    if step == options.exit_at:
        break
    if step == options.crash_at:
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
    if options.save_every and step % options.save_every == 0 and step <= options.last_save:
        save(step)
    if signals and options.on_sigterm != "nothing":
        save(step, finish=options.on_sigterm != "half_save")
        if options.on_sigterm == "save_and_linger":
            time.sleep(3600)
        sys.exit()
if options.final_metrics:
    (options.output_dir / "final_metrics.json").write_text('{"accuracy": 0.75}')
