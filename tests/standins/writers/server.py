"""A fork server, which spares each training and each load the seconds of importing.

Each line on stdin is a JSON request. The server forks a process for it, and prints that one's pid.
Its only argument is padding, which makes room for the command lines of those processes.
"""

import ctypes
import gc
import json
import os
import signal
import sys
import traceback
from pathlib import Path

from torch.distributed.checkpoint import CheckpointException

from tests.standins.writers import frameworks, loops
from tests.standins.writers.pace import OUT, Pace
from tests.support.cancel_plans import Plan

WRITERS = {
    "torch": loops.OneFile("ckpt_step{step}.pt"),
    "torch-in-place": loops.OneFile("last.pt"),
    "torch-two-files": loops.TwoFiles("model_step{step}.pt"),
    "torch-two-files-in-place": loops.TwoFiles("model.pt"),
    "safetensors": loops.Safetensors("step_{step}"),
    "dcp": loops.Distributed("step_{step}"),
    "dcp-in-place": loops.Distributed("checkpoint"),
    "dcp-async": loops.DistributedAsync("step_{step}"),
    "trainer": frameworks.HuggingFace(),
    "trainer-keep-one": frameworks.HuggingFace(save_total_limit=1),
    "trainer-just-in-time": frameworks.HuggingFace(enable_jit_checkpoint=True),
    "lightning": frameworks.Lightning(),
    "accelerate": loops.Accelerate("step_{step}"),
    "orbax": frameworks.Orbax(),
    "keras": frameworks.Keras("epoch_{epoch}.keras"),
    "keras-in-place": frameworks.Keras("model.keras"),
}


def train(plan):
    """Train until stopped."""
    writer = WRITERS[plan.writer]
    OUT.mkdir()
    writer.train(Pace(plan, writer))


def load(plan, named):
    """Load the named checkpoint and the newest one, and write what they hold to a JSON file."""
    writer = WRITERS[plan.writer]

    def contents(path):
        try:
            return {"path": str(path), "steps": sorted(writer.load(path.resolve()))}
        except (Exception, CheckpointException) as error:
            traceback.print_exc()
            last_line = str(error).strip().rpartition("\n")[2]
            return {"path": str(path), "error": f"{type(error).__name__}: {last_line[:200]}"}

    paths = {"named": named and Path(named), "newest": writer.newest()}
    loaded = {which: contents(path) for which, path in paths.items() if path}
    Path("../loaded.json").write_text(json.dumps(loaded))


def set_command_line(argv):
    """Replace what /proc shows, since gpuward joins a child to a parent with the same command."""
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    size = end - start
    ctypes.memmove(start, "\0".join(argv).encode()[: size - 1].ljust(size, b"\0"), size)


def carry_out(request):
    """Become a separate program, with its own session, folder, log and command line."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    os.chdir(request["cwd"])
    with Path(os.devnull).open() as nothing, Path(request["log"]).open("w") as log:
        for file, descriptor in ((nothing, 0), (log, 1), (log, 2)):
            os.dup2(file.fileno(), descriptor)
    set_command_line(request["argv"])
    plan = Plan(**request["plan"])
    if request["task"] == "train":
        train(plan)
    else:
        load(plan, request["named"])


def main():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the children
    gc.freeze()  # or each child's first collection would copy the memory that it shares
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            try:
                carry_out(json.loads(line))
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        print(pid, flush=True)


if __name__ == "__main__":
    main()
