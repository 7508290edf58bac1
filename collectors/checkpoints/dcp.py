"""Checks the shards of torch.distributed.checkpoint (DCP) against their `.metadata` file."""

import os
import pickletools
from collections.abc import Iterator
from io import BufferedReader
from itertools import permutations
from pathlib import Path
from typing import IO

from collectors.checkpoints.contents import Contents
from collectors.checkpoints.disk import ReadCache, stamp_of
from collectors.checkpoints.overwrite import is_a_save_ahead, is_overwritten
from collectors.common.units import MIB
from collectors.host.files import open_regular

_MAX_METADATA_BYTES = 1 * MIB  # a larger file would take too long to parse
_FIELDS = ("relative_path", "offset", "length")  # where one tensor is stored


def is_unfinished(contents: Contents, disk: ReadCache) -> bool:
    """Return whether any DCP folder within the save is partly written or partly overwritten."""
    files = contents.files
    groups = contents.dcp_groups
    for metadata, shards in groups.items():
        if metadata not in files or is_overwritten(files, metadata, shards):
            return True
        sizes = disk.read(metadata, files[metadata], _read_shard_sizes)
        if sizes is None:
            return True
        for path, size in sizes.items():
            stamp = files.get(path) or stamp_of(path)  # a very large save is not listed in full
            if stamp is None or stamp.size < size:
                return True
    # `model/` may have been overwritten to its end while `optimizer/` still holds the last save.
    folders = {metadata.parent: shards for metadata, shards in groups.items()}
    return any(
        is_a_save_ahead(files, one, max(other, key=lambda path: files[path].written))
        for one, other in permutations(folders.values(), 2)
    )


def _read_shard_sizes(metadata: Path) -> dict[Path, int] | None:
    """Return the least size of each shard that the file lists, or None if the file is truncated.

    The result is empty if the file is too large, or in an unknown format.
    """
    with BufferedReader(open_regular(metadata)) as file:
        if not (head := file.read(128)):
            return None
        too_large = os.fstat(file.fileno()).st_size > _MAX_METADATA_BYTES
        if too_large or b"torch.distributed.checkpoint" not in head:
            return {}
        file.seek(0)
        sizes: dict[str, int] = {}
        recent: tuple[object, ...] = ()
        try:
            for value in _pickled_values(file):
                recent = (*recent[-5:], value)
                match recent:
                    case ("relative_path", str(name), "offset", int(start), "length", int(length)):
                        sizes[name] = max(sizes.get(name, 0), start + length)
        except ValueError:
            return None
    return {metadata.parent / name: size for name, size in sizes.items() if "/" not in name}


def _pickled_values(file: IO[bytes]) -> Iterator[object]:
    """Yield the argument of each opcode, or the field or shard name that it refers back to.

    The pickle is only disassembled. Nothing in it is run.
    """
    memo: dict[object, str] = {}
    memoised = 0
    value: object = None
    for opcode, argument, _ in pickletools.genops(file):
        if opcode.name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            if isinstance(value, str) and (value in _FIELDS or value.endswith(".distcp")):
                memo[memoised if argument is None else argument] = value
            memoised += 1
        elif opcode.name != "FRAME":
            value = memo.get(argument) if opcode.name.endswith("BINGET") else argument
            yield value
