"""Reduces a Python stack to what ranks are compared by: its place, and what it waits for."""

import hashlib
import re
from collections.abc import Sequence
from itertools import dropwhile

from collectors.host.stacks import Frame

_STANDARD_LIBRARY = re.compile(r"/lib(64)?/python[\d.]+t?/(?!(site|dist)-packages/)|^<frozen ")
# Where a rank blocks for its peers. DDP waits in `forward` and `backward` too, and NCCL makes the
# CPU wait only when it next synchronises with the GPU.
_COLLECTIVE = re.compile(
    r"/torch/(distributed/(?!checkpoint/|elastic/)|autograd/|nn/parallel/distributed\.py)"
)
_LOADER = "/torch/utils/data/dataloader.py"


def waiting_for(frames: Sequence[Frame]) -> str | None:
    """Return the value of `RankSample.waiting_for` that one stack shows."""
    caller = next((each for each in frames if not _STANDARD_LIBRARY.search(each.path)), None)
    if caller is None:
        return None
    if caller.path.endswith(_LOADER):
        return "loader"
    synchronises = "/torch/cuda/" in caller.path and caller.function.endswith("synchronize")
    return "collective" if synchronises or _COLLECTIVE.search(caller.path) else None


def place(frames: Sequence[Frame]) -> str:
    """Return a digest that is the same for ranks at the same place in their code, on any node.

    It covers the innermost line of the user's code and whatever that line has called. The frames
    further out are left out, because they differ with the way in which each rank was started.
    """
    wait = waiting_for(frames)
    if wait:
        # PyTorch polls in some of its waits, so its own lines would differ from dump to dump.
        frames = list(dropwhile(_is_in_torch_or_python, frames))
    depth = next((index + 1 for index, each in enumerate(frames) if each.is_users), len(frames))
    text = " ".join([str(wait), *map(str, frames[:depth])])
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _is_in_torch_or_python(frame: Frame) -> bool:
    return "/torch/" in frame.path or bool(_STANDARD_LIBRARY.search(frame.path))
