"""Searches below a folder for what may be checkpoints, at a bounded cost."""

import heapq
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from collectors.checkpoints import names
from collectors.checkpoints.disk import Listing, ReadCache, Stamp, list_folder, stamp_of

_MAX_DEPTH = 7
_MAX_FOLDERS = 400
_MAX_SAVES = 400
_NEWEST_PER_FOLDER = 64
_MAX_STATS_PER_FOLDER = 2000
# A folder with more tensor files than this whose names do not suggest a save, such as `00017.pt`,
# holds a data set.
_MAX_UNNAMED_FILES = 32
# Folders that hold no checkpoints of the run: `.git`, `wandb`, `miniconda3`, `hf_cache`, and
# downloads such as `models--bert-base-uncased`.
_SKIPPED = re.compile(
    r"\..*|wandb|venv|node_modules|__pycache__|(site|dist)-packages|.*\.(egg|dist)-info"
    r"|(mini|ana)conda\d?|(mini|mamba)forge\d?|micromamba|(.*[-_])?caches?|torchinductor_.*"
    r"|(models|datasets)--.*|lost\+found"
)
# Entries that mark a virtual environment or a cache, whatever the folder is called.
_ENVIRONMENT_MARKERS = frozenset({"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"})


@dataclass(frozen=True)
class Save:
    """A candidate checkpoint: one folder, or a group of files that were saved together."""

    path: Path
    files: tuple[Path, ...] = ()  # empty if the save is a folder
    # The parent folder and the name without its numbers. `step_100.pt` and `step_200.pt` share it.
    series: tuple[Path, str] = field(default=(Path(), ""), compare=False)
    entries: frozenset[str] = frozenset()  # if the save shares its folder, the names that are its


@dataclass(frozen=True)
class _FolderResult:
    """The saves in one folder, and the subfolders to search next."""

    saves: list[Save]
    below: list[tuple[float, Path]]  # each with a cost; the cheapest is searched first


def find_saves(root: Path, disk: ReadCache, visited: set[tuple[int, int]]) -> Iterator[Save]:
    """Yield the saves below `root`, skipping the folders in `visited` and adding to that set.

    Likely folders are searched first, so that the limits cut off only the unlikely ones.
    """
    queue = [(0.0, 0, root)]
    folders = saves = 0
    while queue and folders < _MAX_FOLDERS and saves < _MAX_SAVES:
        cost, depth, folder = heapq.heappop(queue)
        stamp = stamp_of(folder)
        if stamp is None or not stamp.is_folder or stamp.identity in visited:
            continue
        visited.add(stamp.identity)
        result = disk.read(folder, stamp, _search_folder) or _FolderResult([], [])
        yield from result.saves
        saves += len(result.saves)
        if not result.saves:  # folders with saves count towards `_MAX_SAVES` instead
            folders += 1
        if depth < _MAX_DEPTH:
            for added_cost, child in result.below:
                heapq.heappush(queue, (cost + added_cost, depth + 1, child))


def _search_folder(folder: Path) -> _FolderResult:
    listing = list_folder(folder)
    if not _ENVIRONMENT_MARKERS.isdisjoint([*listing.files, *listing.folders]):
        return _FolderResult([], [])
    if _is_one_save(folder, listing):
        return _FolderResult([_folder_save(folder)], [])
    saves = []
    if entries := _accelerate_entries(listing):
        saves.append(_folder_save(folder, entries))
        listing = Listing(*([name for name in kind if name not in entries] for kind in listing))
    below: list[tuple[float, Path]] = []
    # Links cost more, so that a save is found under its own name and not as `latest`.
    for link_cost, children in ((0.0, listing.folders), (0.5, listing.links)):
        wanted = [name for name in children if not _SKIPPED.fullmatch(name)]
        newest = [name for name, stamp in _newest(folder, wanted) if stamp.is_folder]
        below += [
            (link_cost + _cost(name) + index / 64, folder / name)
            for index, name in enumerate(newest[:_NEWEST_PER_FOLDER])
        ]
        # An old folder such as `outputs` is searched anyway. A folder's modification time does not
        # change when files are written in its subfolders.
        rest = (name for name in newest[_NEWEST_PER_FOLDER:] if name.isalpha())
        below += [(link_cost, folder / name) for name in rest if names.suggests_output(name)]
    saves += _tensorflow_saves(folder, listing.files)
    return _FolderResult(saves + _file_saves(folder, listing.files), below)


def _folder_save(folder: Path, entries: frozenset[str] = frozenset()) -> Save:
    series = (folder.parent, " ".join(names.words(names.final_name(folder.name))))
    return Save(folder, series=series, entries=entries)


def _accelerate_entries(listing: Listing) -> frozenset[str]:
    """Return the names that form a save of accelerate's, if the folder holds one.

    `save_state` may be given any folder, including one that also holds logs and other saves.
    """
    entries = frozenset(filter(names.is_accelerate_entry, listing.files + listing.folders))
    if "latest" in listing.folders:  # only a file of that name is DeepSpeed's
        entries -= {"latest"}
    is_save = any(
        names.RANDOM_STATES.fullmatch(name) or names.FSDP_MODEL.fullmatch(name) for name in entries
    )
    # With DeepSpeed, the save is `pytorch_model/` and then `latest`.
    if not is_save and not ("pytorch_model" in listing.folders and "latest" in entries):
        return frozenset()
    return entries | {names.TRAINER_STATE, names.SENTINEL}


def _cost(name: str) -> float:
    """Return a folder's search cost: low for `checkpoints` or `outputs`, high for `dataset`."""
    if names.suggests_output(name):
        return 0.1
    return 4 if names.suggests_data(name) else 1


def _is_one_save(folder: Path, listing: Listing) -> bool:
    """Return whether the folder is itself one save, and not a folder that contains saves."""
    if re.fullmatch(r"(tmp-)?checkpoint-\d+", folder.name):
        return True
    # A folder with `checkpoint-500/` in it is an output folder, even though Hugging Face's Trainer
    # also leaves a state file there.
    if any(re.match(r"(tmp-)?checkpoint(s$|-\d)", name) for name in listing.folders):
        return False
    if any(map(_marks_a_save, listing.files)):
        return True
    if names.is_save_folder(folder.name):
        # An experiment's folder may be named like a save (`epoch_100/`) and hold many saves. Its
        # files then name several steps or epochs.
        saves = filter(names.may_be_save_file, listing.files)
        positions = {(names.step_of(name, folder=False), names.epoch_of(name)) for name in saves}
        return len(positions - {(None, None)}) < 2
    marked = names.TRAINER_STATE in listing.files or names.SENTINEL in listing.files
    return marked and folder.name.startswith(("checkpoint-", "checkpoint_"))


def _marks_a_save(name: str) -> bool:
    """Return whether Orbax, DCP or DeepSpeed writes a file of this name inside a save."""
    return name in names.ORBAX_MARKERS or name.endswith((".distcp", *names.DEEPSPEED_ENDINGS))


def _newest(folder: Path, entries: list[str]) -> list[tuple[str, Stamp]]:
    """Return the entries with their stamps, newest first.

    In a huge folder only the highest names are examined, which have the highest step numbers.
    """
    highest = heapq.nlargest(_MAX_STATS_PER_FOLDER, entries, key=lambda name: (len(name), name))
    stamped = [(name, stamp) for name in highest if (stamp := stamp_of(folder / name))]
    return sorted(stamped, key=lambda each: each[1].written, reverse=True)


def _file_saves(folder: Path, files: list[str]) -> list[Save]:
    """Group a folder's loose files into saves, such as `model_100.pt` with `optim_100.pt`."""
    possible = [name for name in files if names.may_be_save_file(name)]
    named = [name for name in possible if names.suggests_save(name)]
    crowded = len(possible) - len(named) > _MAX_UNNAMED_FILES
    if names.suggests_data(folder.name) or (crowded and not names.suggests_save(folder.name)):
        possible = named
    present = set(possible)
    groups: dict[str, list[str]] = {}
    for name, _ in _newest(folder, possible):
        key = names.save_key(name)
        # `model.pt.tmp` beside `model.pt` is the next save, and not a part of the existing one.
        replaces = names.is_temporary(name) and names.final_name(name) in present
        groups.setdefault(f"{key}/new" if replaces else key, []).append(name)
    saves = []
    for key, group in list(groups.items())[:_NEWEST_PER_FOLDER]:
        series = (folder, re.sub(r"\d+", "#", key))
        # `model.pt` and `model.safetensors` are copies in two formats, so each is a save.
        same_stem = len({names.stem(name) for name in group}) == 1
        file_sets = [[name] for name in group] if same_stem else [group]
        for members in file_sets:
            main = min(members, key=_precedence)
            saves.append(Save(folder / main, tuple(folder / n for n in sorted(members)), series))
    return saves


def _tensorflow_saves(folder: Path, files: list[str]) -> list[Save]:
    """Group files such as `ckpt-3.data-00000-of-00001` with their `ckpt-3.index`."""
    groups: dict[str, list[Path]] = {}
    for found in filter(None, map(names.TENSORFLOW_DATA.fullmatch, files)):
        # These two belong to an exported model, and to a save that has yet to be moved into place.
        if found[1] != "variables" and not found[1].startswith("part-"):
            groups.setdefault(f"{found[1]}.index", []).append(folder / found[0])
    highest = heapq.nlargest(_NEWEST_PER_FOLDER, groups, key=lambda name: (len(name), name))
    return [
        Save(folder / n, (folder / n, *sorted(groups[n])), (folder, re.sub(r"\d+", "#", n)))
        for n in highest
    ]


def _precedence(name: str) -> tuple[bool, bool, bool, str]:
    """Return a sort key that puts first the file to resume from, which names the save."""
    return (
        names.is_extra(name),
        not name.startswith(("checkpoint", "ckpt")),
        "model" not in name,
        name,
    )
