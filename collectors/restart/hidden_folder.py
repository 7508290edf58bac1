"""Puts checkpoints where a trainer does not look. Call it with the owner's rights.

They go into a hidden folder beside them. Under any other name in their own folder, Hugging Face's
rotation would still delete them.
"""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from collectors.checkpoints import names
from collectors.checkpoints.scan import Checkpoint
from collectors.checkpoints.space import free_bytes
from collectors.host.files import open_regular

_HIDDEN = ".gpuward"
_COPY_BLOCK_BYTES = 2**20
_ROOM_IN_COPIES = 3  # a copy must leave room for the run's next saves


def moves_for(
    unfinished: Sequence[Checkpoint], keep: Sequence[Path], restart: str
) -> dict[Path, Path]:
    """Return where to move each unfinished checkpoint, so that none of the paths in `keep` move."""
    moves = {}
    for checkpoint in unfinished:
        path = checkpoint.path
        is_folder = path not in checkpoint.files
        if is_folder and not any(each.is_relative_to(path) for each in keep):
            moves[path] = path.parent / _HIDDEN / f"unfinished-{restart}" / path.name
            continue
        base = path if is_folder else path.parent
        aside = base / _HIDDEN / f"unfinished-{restart}"
        for file in checkpoint.files:
            # The suffix hides it from a trainer that searches all subfolders for `*.pt`.
            moves[file] = aside / f"{file.relative_to(base)}.unfinished"
    return moves


def put_aside(moves: dict[Path, Path]) -> None:
    """Make the moves. Another node of the same job may be making them too."""
    for source, target in moves.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(target):
            with suppress(FileNotFoundError):
                source.rename(target)


def spare_folder_for(checkpoint: Checkpoint, output_dirs: Sequence[Path], restart: str) -> Path:
    """Return the folder that is to hold a second name for the checkpoint."""
    base = checkpoint.path if checkpoint.path in output_dirs else checkpoint.path.parent
    return base / _HIDDEN / f"spare-{restart}"


def make_spare(checkpoint: Checkpoint, folder: Path) -> Path:
    """Give the checkpoint's files second names in `folder`, and return its path there.

    A hard link survives deletion, but not a save into the same file. So a checkpoint whose name
    has no step is copied, if there is room. Raises OSError.
    """
    is_reused = names.position_of(checkpoint.path.name) is None
    has_room = (free_bytes(folder) or 0) > _ROOM_IN_COPIES * checkpoint.size_bytes
    for file in _files_of(checkpoint):
        spare = folder / file.relative_to(checkpoint.path.parent)
        spare.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):  # from before a crash, or from another node
            if is_reused and has_room:
                _copy(file, spare)
            else:
                os.link(file.resolve(), spare)
    return folder / checkpoint.path.name


def remove_spare(folder: Path) -> None:
    """Remove what `make_spare` has made, and the hidden folder if nothing else is in it."""
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.parent.rmdir()


def _files_of(checkpoint: Checkpoint) -> set[Path]:
    """Return all the checkpoint's files, of which a scan lists only the first few thousand."""
    files = set(checkpoint.files)
    if checkpoint.path not in files and checkpoint.layout != "accelerate":
        for folder, subfolders, found in os.walk(checkpoint.path):
            subfolders[:] = [name for name in subfolders if name != _HIDDEN]
            files.update(filter(Path.is_file, (Path(folder, name) for name in found)))
    return files


def _copy(file: Path, spare: Path) -> None:
    draft = spare.with_name(f".{spare.name}.{os.uname().nodename}")
    with open_regular(file) as source:
        mode = os.fstat(source.fileno()).st_mode & 0o777
        draft.unlink(missing_ok=True)
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as target:
            shutil.copyfileobj(source, target, _COPY_BLOCK_BYTES)
    draft.replace(spare)
