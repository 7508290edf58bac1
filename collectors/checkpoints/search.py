"""Finding what may be checkpoints below a folder, at a bounded cost."""

import heapq
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from collectors.checkpoints import names
from collectors.checkpoints.disk import Disk, Listing, Stamp, list_folder, stamp_of

_MOST_DEPTH = 7
_MOST_FOLDERS = 400
_MOST_SAVES = 400
_NEWEST_PER_FOLDER = 64
_MOST_DATED = 2000
_MOST_UNNAMED_FILES = 32  # more than this, with no word of a save in their names, are a data set
_SKIPPED = re.compile(
    r"\..*|wandb|venv|node_modules|__pycache__|(site|dist)-packages|.*\.(egg|dist)-info"
    r"|(mini|ana)conda\d?|(mini|mamba)forge\d?|micromamba|(.*[-_])?caches?|torchinductor_.*"
    r"|(models|datasets)--.*|lost\+found"
)
_ENVIRONMENT_MARKERS = frozenset({"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"})


@dataclass(frozen=True)
class Save:
    """A folder that is one checkpoint, or the files that together are."""

    path: Path
    files: tuple[Path, ...] = ()  # none, for a folder
    series: tuple[Path, str] = field(default=(Path(), ""), compare=False)  # shared by its sequels


@dataclass(frozen=True)
class _Survey:
    saves: list[Save]
    below: list[tuple[float, Path]]  # each with how unpromising it is


def find_saves(root: Path, disk: Disk, visited: set[tuple[int, int]]) -> Iterator[Save]:
    """Likely places are searched first, so that the bounds cut off the unlikely ones."""
    queue = [(0.0, 0, root)]
    folders = saves = 0
    while queue and folders < _MOST_FOLDERS and saves < _MOST_SAVES:
        cost, depth, folder = heapq.heappop(queue)
        stamp = stamp_of(folder)
        if stamp is None or not stamp.is_folder or stamp.identity in visited:
            continue
        visited.add(stamp.identity)
        survey = disk.read(folder, stamp, _survey) or _Survey([], [])
        yield from survey.saves
        saves += len(survey.saves)
        folders += not survey.saves
        if depth < _MOST_DEPTH:
            for more, child in survey.below:
                heapq.heappush(queue, (cost + more, depth + 1, child))


def _survey(folder: Path) -> _Survey:
    listing = list_folder(folder)
    if not _ENVIRONMENT_MARKERS.isdisjoint([*listing.files, *listing.folders]):
        return _Survey([], [])
    if _is_one_save(folder, listing):
        series = (folder.parent, " ".join(names.words(names.final_name(folder.name))))
        return _Survey([Save(folder, series=series)], [])
    below: list[tuple[float, Path]] = []
    # Links come last, so that a folder is known by its own name and not as `latest`.
    for extra, children in ((0.0, listing.folders), (0.5, listing.links)):
        wanted = [name for name in children if not _SKIPPED.fullmatch(name)]
        newest = [name for name, stamp in _newest(folder, wanted) if stamp.is_folder]
        below += [
            (extra + _cost(name) + place / 64, folder / name)
            for place, name in enumerate(newest[:_NEWEST_PER_FOLDER])
        ]
        # A folder's time stands still while the folders inside it are busy.
        rest = (name for name in newest[_NEWEST_PER_FOLDER:] if name.isalpha())
        below += [(extra, folder / name) for name in rest if names.says_output(name)]
    return _Survey(_file_saves(folder, listing.files), below)


def _cost(name: str) -> float:
    if names.says_output(name):
        return 0.1
    return 4 if names.says_data(name) else 1


def _is_one_save(folder: Path, listing: Listing) -> bool:
    if re.fullmatch(r"(tmp-)?checkpoint-\d+", folder.name):
        return True
    # The Trainer also leaves its state file at the top of the output folder.
    if any(re.match(r"(tmp-)?checkpoint(s$|-\d)", name) for name in listing.folders):
        return False
    if any(map(_marks_a_save, listing.files)):
        return True
    if names.is_save_folder(folder.name):
        # An experiment may be named like a save, and hold many.
        saves = filter(names.may_be_save_file, listing.files)
        return (
            len(
                {(names.step_of(n, folder=False), names.epoch_of(n)) for n in saves}
                - {(None, None)}
            )
            < 2
        )
    marked = names.TRAINER_STATE in listing.files or names.SENTINEL in listing.files
    return marked and folder.name.startswith(("checkpoint-", "checkpoint_"))


def _marks_a_save(name: str) -> bool:
    return name in names.ORBAX_MARKERS or name.endswith((".distcp", "_model_states.pt"))


def _newest(folder: Path, entries: list[str]) -> list[tuple[str, Stamp]]:
    highest = heapq.nlargest(_MOST_DATED, entries, key=lambda name: (len(name), name))
    dated = [(name, stamp) for name in highest if (stamp := stamp_of(folder / name))]
    return sorted(dated, key=lambda each: each[1].written, reverse=True)


def _file_saves(folder: Path, files: list[str]) -> list[Save]:
    possible = [name for name in files if names.may_be_save_file(name)]
    named = [name for name in possible if names.says_save(name)]
    crowded = len(possible) - len(named) > _MOST_UNNAMED_FILES
    if names.says_data(folder.name) or (crowded and not names.says_save(folder.name)):
        possible = named
    present = set(possible)
    groups: dict[str, list[str]] = {}
    for name, _ in _newest(folder, possible):
        key = names.save_key(name)
        # A file's replacement, or its copy in another format, is a save of its own.
        replaces = names.is_temporary(name) and names.final_name(name) in present
        groups.setdefault(f"{key}/new" if replaces else key, []).append(name)
    saves = []
    for key, group in list(groups.items())[:_NEWEST_PER_FOLDER]:
        series = (folder, re.sub(r"\d+", "#", key))
        copies = len({names.stem(name) for name in group}) == 1
        for members in [[name] for name in group] if copies else [group]:
            main = min(members, key=_precedence)
            saves.append(Save(folder / main, tuple(folder / n for n in sorted(members)), series))
    return saves


def _precedence(name: str) -> tuple[bool, bool, bool, str]:
    """A save goes by the name of the file that one would resume from."""
    return (
        names.is_extra(name),
        not name.startswith(("checkpoint", "ckpt")),
        "model" not in name,
        name,
    )
