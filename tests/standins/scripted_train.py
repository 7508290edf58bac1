"""A real PyTorch loop that saves only when a test tells it to.

Between two steps it runs any code that the test has left in `order.py`, and then deletes that file.
"""

import argparse
import shutil  # noqa: F401
import signal  # noqa: F401
import threading
import time
from pathlib import Path

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir", type=Path)
parser.add_argument("--quiet", action="store_true", help="print only the first steps")
options = parser.parse_args()
out, order = options.output_dir, Path("order.py")
out.mkdir(exist_ok=True)
model = torch.nn.Linear(128, 128)


def save(name):
    torch.nn.init.normal_(model.weight)
    torch.save({"model": model.state_dict(), "step": step}, out / name)


def save_sharded(name):
    import torch.distributed.checkpoint as dcp

    torch.nn.init.normal_(model.weight)
    dcp.save({"model": model.state_dict(), "step": step}, checkpoint_id=out / name, no_dist=True)


def hold():
    """Stay inside the current save until the test releases it."""
    Path("holding").touch()
    while Path("holding").exists():
        time.sleep(0.02)


def in_background(*actions):
    threading.Thread(target=lambda: [action() for action in actions], daemon=True).start()


for step in range(1, 100_000):
    time.sleep(0.05)
    if step < 5 or not options.quiet:
        print(f"step {step}/100000 loss {1 + 1 / step:.4f}", flush=True)
    if order.exists():
        exec(order.read_text())
        order.unlink()
