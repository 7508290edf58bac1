"""Compares a save that appeared during a cancel with the run's earlier saves.

A new checkpoint must be new in content and in step, and must resemble the earlier ones in name,
files and size. Each function returns the reason that a save fails, or None if it passes.
"""

import filecmp
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from collectors.cancel.shapes import SaveShape
from collectors.checkpoints import names
from collectors.common.units import MIB, format_size
from collectors.host.files import printable

# A save under this share of the run's largest is something else, such as exported weights.
_MIN_SHARE_OF_LARGEST = 0.5
# Saves of one series hardly differ in size, so one under this share of the last two is cut short.
_MIN_SHARE_OF_SERIES = 0.8
# Saves with no step in their names belong together if one follows the other within this time,
# plus the time that a slow disk needs to write them.
_TOGETHER_S = 5.0
_SLOW_DISK_BYTES_PER_S = 20 * MIB
_RESUME_WORDS = frozenset({"last", "latest", "checkpoint", "ckpt"})


def main_saves(saves: Sequence[SaveShape]) -> list[SaveShape]:
    """The saves that the run could resume from, as opposed to the other tensors that it writes."""
    models = [save for save in saves if save.kind in ("framework", "model")]
    candidates = models or [save for save in saves if save.kind == "unknown"]
    largest = max((save.size_bytes for save in candidates), default=0)
    possible = (save for save in saves if save.kind != "other")
    return [save for save in possible if save.size_bytes >= _MIN_SHARE_OF_LARGEST * largest]


def in_series(save: SaveShape, saves: Sequence[SaveShape]) -> list[SaveShape]:
    """The last two of `saves` that are named like `save`, oldest first."""
    same = [each for each in saves if each.series == save.series]
    if save.path in save.members:
        # `ema_100.pt` could be a part of `checkpoint_100.pt`, so the two have one series.
        same = [each for each in same if each.roles & save.roles]
    return sorted(same, key=lambda each: each.written)[-2:]


def resumed_from(save: SaveShape, before_run: Sequence[SaveShape]) -> list[SaveShape]:
    """Those of an earlier run's saves that `save` may continue, unlike a base model's weights."""

    def may_continue(each: SaveShape) -> bool:
        if each.position and save.position:
            return each.position < save.position
        return not _RESUME_WORDS.isdisjoint(names.words(Path(each.path).name))

    return list(filter(may_continue, before_run))


def not_a_checkpoint(save: SaveShape, others: Sequence[SaveShape], *, any_name: bool) -> str | None:
    """Why the file is not one of the run's checkpoints at all, judging by its name and size.

    With `any_name`, an unknown name is accepted, as for the `interrupted.pt` that a signal causes.
    """
    main = main_saves(others)
    if save.kind == "other":
        return "its name or contents are not those of a checkpoint"
    if not main or in_series(save, main):
        return None
    usual = max(main, key=lambda each: each.size_bytes)
    if save.size_bytes < _MIN_SHARE_OF_LARGEST * usual.size_bytes:
        return (
            f"it is {format_size(save.size_bytes)}, and the run's checkpoint {name_of(usual.path)} "
            f"is {format_size(usual.size_bytes)}"
        )
    if save.kind == "unknown" and not any_name:
        return f"it is not named like the run's checkpoint {name_of(usual.path)}"
    return None


def old_step(save: SaveShape, earlier: Sequence[SaveShape], *, signalled: bool) -> str | None:
    """Why the save's step is not new. A signal may make a run save its last step again."""
    for before in in_series(save, earlier)[-1:]:
        if save.position is None or before.position is None or save.position > before.position:
            return None
        if not (save.path == before.path and (signalled or has_fixed_number(save, before))):
            return f"its step is not later than that of {name_of(before.path)}"
    return None


def has_fixed_number(save: SaveShape, before: SaveShape) -> bool:
    """Whether the save overwrites a name whose number is no step, but a job's id or a seed."""
    return save.path == before.path and save.is_numbered and save.kind != "framework"


def old_content(save: SaveShape, earlier: Sequence[SaveShape]) -> str | None:
    """Why the save's content is not new. `save` must have its digests."""
    for before in earlier:
        if not save.digests or not set(save.digests) <= set(before.digests):
            continue
        # Samples can miss the few tensors that change when most of a model is frozen.
        is_later = (save.position or (0, 0)) > (before.position or (0, 0))
        may_differ = is_later and save.series == before.series and not save.is_fully_hashed
        if not may_differ or _is_copy(save, before):
            if save.path == before.path:
                return "its content has not changed since the cancel was requested"
            return f"it is a copy of {name_of(before.path)}"
    return None


def _is_copy(save: SaveShape, before: SaveShape) -> bool:
    """Whether every file of `save` equals one of `before`. It reads up to a difference."""
    try:
        return all(
            any(filecmp.cmp(path, other, shallow=False) for other in before.members)
            for path in save.members
        )
    except OSError:  # the earlier save has been deleted
        return False


def missing_parts(save: SaveShape, earlier: Sequence[SaveShape]) -> str | None:
    """Which files of the earlier saves in its series the save lacks, or has not written again."""
    usual = in_series(save, earlier)
    if not usual:
        return None
    if lacking := (usual[0].roles & usual[-1].roles) - save.roles:
        return f"it lacks {_listed(lacking)}, which the run's earlier saves have"
    for before in earlier:
        if before.path == save.path and (left := list(_left_over(save, before))):
            return f"it still holds {_listed(map(name_of, left))} from the previous save"
    usual_bytes = min(each.size_bytes for each in usual)
    if save.size_bytes < _MIN_SHARE_OF_SERIES * usual_bytes:
        return (
            f"it is {format_size(save.size_bytes)}, and the run's earlier saves are "
            f"{format_size(usual_bytes)}"
        )
    return None


def companions(save: SaveShape, earlier: Sequence[SaveShape]) -> dict[str, SaveShape]:
    """By series: the saves under other names that came with each earlier save like this one.

    `vae_100.pt` beside `unet_100.pt` is an example. `best.pt` is not, as it is written only
    sometimes.
    """
    found: dict[str, SaveShape] | None = None
    for before in in_series(save, earlier):
        beside = {each.series: each for each in earlier if belong_together(before, each)}
        found = beside if found is None else {k: v for k, v in beside.items() if k in found}
    return found or {}


def belong_together(save: SaveShape, other: SaveShape) -> bool:
    """Whether two saves under different names are parts of one checkpoint."""
    if other.series == save.series or other.kind == "other" or "best" in other.series.lower():
        return False
    if save.is_numbered or other.is_numbered:
        return save.is_numbered and other.is_numbered and save.position == other.position
    writing_s = (save.size_bytes + other.size_bytes) / _SLOW_DISK_BYTES_PER_S
    return abs(save.written - other.written) <= _TOGETHER_S + writing_s


def _left_over(save: SaveShape, before: SaveShape) -> Iterator[str]:
    """The unchanged files of a save that is being overwritten in place."""
    tensors = [m.written for path, m in before.members.items() if _holds_tensors(path)]
    for path, member in before.members.items():
        # A file from before the first tensors, such as config.json, may be written only once.
        if save.members.get(path) == member and member.written >= min(tensors, default=0):
            yield path


def _holds_tensors(path: str) -> bool:
    return names.extension(Path(path).name) is not None or path.endswith(".distcp")


def name_of(path: str) -> str:
    """The last component of a path, as it is shown."""
    return printable(Path(path).name)


def _listed(file_names: Iterable[str]) -> str:
    first, *rest = sorted(map(printable, file_names))
    return f"{first} and {len(rest)} more" if rest else first
