"""Describes a save by what holds for any writer: its name, files, sizes and content."""

import hashlib
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Literal

from collectors.checkpoints import names
from collectors.checkpoints.checkpoint import Checkpoint
from collectors.common.units import MIB
from collectors.events import Record
from collectors.host.files import open_regular

# How sure it is, from this one save alone, that it holds a model:
Kind = Literal[
    "framework",  # a known framework's layout, which also marks when the save is complete
    "model",  # its name or its tensors' names are those of a model
    "unknown",
    "other",  # its name or its tensors' names are those of something else, such as attention maps
]

_MAX_HASHED_FILES = 32
_HASH_WHOLE_BYTES = 4 * MIB  # a larger file is hashed by its two ends and some blocks in between
_END_BYTES = 256 * 1024  # holds the checksums that a zip archive keeps of all its records
_BLOCKS, _BLOCK_BYTES = 64, 4096
_HEAD_BYTES = 256 * 1024  # torch.save and safetensors put the tensors' names at the start

_MODEL_WORDS = frozenset(
    {"checkpoint", "checkpoints", "ckpt", "chkpt", "model", "weights", "snapshot", "state"}
)
# A name of only these words and numbers is a checkpoint's too: `last.pt`, `ep2-ba400-rank0.pt`.
_POSITION_WORD = re.compile(
    "last|latest|best|final|steps?|global|iter|iteration|epoch|ep|ba|batch|update|rank|run|val|"
    "loss|acc"
)
_COPY_WORD = re.compile("backup|bak|old|prev|previous|copy|debug|dump")
_OTHER_WORD = re.compile(
    f"{_COPY_WORD.pattern}|attn|attention|grads?|gradients|acts|activations|probe|viz"
)
# The weights that a run starts from, such as `base_model.pt`, which it may write once.
_STARTING_POINTS = [{word} for word in ("base", "pretrained", "init", "initial", "frozen")]
_MODEL_TENSOR = re.compile(rb"weight(?!s)|bias|kernel|optim|state_dict|model|param")
_TENSOR_INDEX = re.compile(rb'data\.pkl|"data_offsets"')
# Orbax names its data files by a random hash.
_HASH = re.compile(r"[0-9a-f]{16,}")
_NUMBER = re.compile(r"\d+(\.\d+)?")


class Member(Record):
    """One file of a save."""

    size_bytes: int
    written: float


class SaveShape(Record):
    """One save, in the terms in which it is compared with the run's other saves."""

    path: str
    series: str  # its path with the numbers masked, which the run's successive saves share
    kind: Kind
    step: int | None = None
    epoch: int | None = None
    members: dict[str, Member] = {}  # by path
    digests: list[str] = []  # of its largest and smallest files; empty until `with_digests`

    @property
    def size_bytes(self) -> int:
        return sum(member.size_bytes for member in self.members.values())

    @property
    def written(self) -> float:
        return max((member.written for member in self.members.values()), default=0.0)

    @property
    def position(self) -> tuple[int, int] | None:
        """Its epoch and step, for ordering saves. None if it shows neither."""
        if self.step is None and self.epoch is None:
            return None
        return self.epoch or 0, self.step or 0

    @property
    def is_numbered(self) -> bool:
        """Whether its name has a step or an epoch, so that the next save will not overwrite it."""
        return names.position_of(Path(self.path).name) is not None

    @property
    def is_fully_hashed(self) -> bool:
        """Whether equal `digests` prove equal content."""
        sizes = [member.size_bytes for member in self.members.values()]
        return len(sizes) <= _MAX_HASHED_FILES and max(sizes, default=0) <= _HASH_WHOLE_BYTES

    @property
    def roles(self) -> Counter[str]:
        """How many files it has of each name, with the numbers in the names masked."""
        folder = self.path if self.path not in self.members else Path(self.path).parent
        roles: Counter[str] = Counter()
        for path in self.members:
            name = str(Path(path).relative_to(folder))
            if _HASH.search(name):
                roles[_NUMBER.sub("#", _HASH.sub("#", name))] = 1  # their number varies
            else:
                roles[_NUMBER.sub("#", name)] += 1
        return roles

    def with_digests(self) -> "SaveShape":
        """Return a copy with `digests` filled in. This reads the files."""
        by_size = sorted(self.members, key=lambda path: self.members[path].size_bytes)
        half = _MAX_HASHED_FILES // 2
        digests = sorted(_digest(path) for path in {*by_size[:half], *by_size[-half:]})
        return self.model_copy(update={"digests": digests})


def shape_of(checkpoint: Checkpoint) -> SaveShape:
    """Describe a checkpoint. This may read the start of its largest file."""
    folder, name = checkpoint.series
    # In `out/100/model.pt`, the number that changes from save to save is the folder's.
    if folder.name.isdecimal():
        folder = folder.with_name("#")
    return SaveShape(
        path=str(checkpoint.path),
        series=f"{folder}/{name}",
        kind=_kind(checkpoint),
        step=checkpoint.step,
        epoch=checkpoint.epoch,
        members={
            str(path): Member(size_bytes=stamp.size, written=stamp.written)
            for path, stamp in checkpoint.files.items()
        },
    )


def _kind(checkpoint: Checkpoint) -> Kind:
    words = set(names.words(names.stem(checkpoint.path.name)))
    if any(map(_OTHER_WORD.fullmatch, words)) and not _names_an_experiment(checkpoint, words):
        return "other"
    if words - _MODEL_WORDS in _STARTING_POINTS and not names.position_of(checkpoint.path.name):
        return "other"
    if checkpoint.layout not in ("file", "folder") or names.TRAINER_STATE in _names(checkpoint):
        return "framework"
    # A folder named `step_100/` is a checkpoint only if what it holds is one.
    is_position = all(map(_POSITION_WORD.fullmatch, words)) and checkpoint.layout == "file"
    if words & _MODEL_WORDS or is_position:
        return "model"
    if any(_MODEL_WORDS.intersection(names.words(name)) for name in _names(checkpoint)):
        return "model"
    head = _head(checkpoint)
    if _MODEL_TENSOR.search(head) and _TENSOR_INDEX.search(head):
        return "model"
    return "other" if _TENSOR_INDEX.search(head) else "unknown"


def _names_an_experiment(checkpoint: Checkpoint, words: set[str]) -> bool:
    """Whether a word such as "attn" is only the experiment's name: `attn_model_step100.pt`."""
    is_numbered = checkpoint.step is not None or checkpoint.epoch is not None
    if is_numbered and words & (_MODEL_WORDS - {"weights"}):
        return True
    return not any(map(_COPY_WORD.fullmatch, words)) and b"optim" in _head(checkpoint)


def _names(checkpoint: Checkpoint) -> list[str]:
    return [path.name for path in checkpoint.files]


def _head(checkpoint: Checkpoint) -> bytes:
    with suppress(OSError, ValueError):
        largest = max(checkpoint.files, key=lambda path: checkpoint.files[path].size)
        with open_regular(largest) as file:
            return file.read(_HEAD_BYTES)
    return b""


def _digest(path: str) -> str:
    """Hash a file's content, or samples of it. An unreadable file gets a digest of its own."""
    try:
        with open_regular(path) as file:
            size = file.seek(0, 2)
            spans = [(0, size)]
            if size > _HASH_WHOLE_BYTES:
                spans = [(n * size // _BLOCKS, _BLOCK_BYTES) for n in range(_BLOCKS)]
                spans += [(0, _END_BYTES), (size - _END_BYTES, _END_BYTES)]
            digest = hashlib.sha256(str(size).encode())
            for offset, length in spans:
                file.seek(offset)
                digest.update(file.read(length))
            return digest.hexdigest()[:24]
    except OSError:
        return f"unreadable {path}"
