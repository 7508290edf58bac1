"""Finds the folder that Hydra made for a run: its `hydra.run.dir`, or a sweep's subfolder.

The setting usually comes from a config file and holds interpolations, so it is not evaluated. The
folder is recognised by what Hydra leaves there: an open log, and `.hydra/`.
"""

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from collectors.host.files import as_seen_by, read_whole
from collectors.host.processes import is_open_for_writing, open_files
from collectors.runs import commands
from collectors.runs.local import LocalRun

_DEFAULT_FOLDER = re.compile(r".*/(?:outputs|multirun)/\d{4}-\d\d-\d\d/\d\d-\d\d-\d\d(?:/\d+)?")
_HYDRA_ARGUMENT = re.compile(r"\+{0,2}hydra[./]|--multirun$")
_INTERPOLATION = re.compile(r"\$\{[^{}]*\}")
_MAX_MATCHES = 2000
_MAX_OVERRIDES_BYTES = 64 * 1024
_CLOCK_SLACK_S = 1.0


def hydra_folders(run: LocalRun) -> Iterator[Path]:
    """Yield the run's Hydra folder, unless the run works in it, and so is searched there anyway."""
    working = as_seen_by(run.main.pid, ".")
    since = run.started - _CLOCK_SLACK_S
    if working is None or _is_configured(working, since):  # `hydra.job.chdir=true`
        return
    folder = next(_beside_open_log(run, since), None) or _by_arguments(run, since)
    if folder and not working.is_relative_to(folder):
        yield folder


def _beside_open_log(run: LocalRun, since: float) -> Iterator[Path]:
    pid = (run.ranks[0] if run.ranks else run.root).pid
    for fd, target in open_files(pid).items():
        is_log = fd > 2 and target.endswith(".log") and is_open_for_writing(pid, fd)
        folder = as_seen_by(pid, str(Path(target).parent)) if is_log else None
        if folder and (_is_configured(folder, since) or _DEFAULT_FOLDER.fullmatch(str(folder))):
            yield folder


def _by_arguments(run: LocalRun, since: float) -> Path | None:
    """Find the folder of a run that logs to no file, if its arguments show that it uses Hydra."""
    arguments = commands.own_arguments(run.main.argv)
    if not any(map(_HYDRA_ARGUMENT.match, arguments)):
        return None
    is_sweep = not {"-m", "--multirun"}.isdisjoint(arguments)
    setting = _setting(arguments, is_sweep=is_sweep)
    if not setting or (path := as_seen_by(run.main.pid, setting)) is None:
        return None
    if "${" not in setting:
        return path if path.is_dir() else None
    paths = islice(glob.iglob(_as_glob(str(path))), _MAX_MATCHES)  # noqa: PTH207
    found = [folder for folder in map(Path, paths) if _is_configured(folder, since)]
    if is_sweep:  # its jobs are in one folder, and the latest is running
        is_one_sweep = len({folder.parent for folder in found}) == 1
        return max(found, key=_configured_at) if is_one_sweep else None
    found = [folder for folder in found if _has_overrides(folder, arguments)]
    return found[0] if len(found) == 1 else None


def _setting(arguments: Sequence[str], *, is_sweep: bool) -> str:
    """Return the folder's setting as the arguments give it, or else in the shape of the default."""
    pairs = (argument.lstrip("+").partition("=") for argument in arguments)
    given = {name: value.strip("'\"") for name, _, value in pairs}
    if not is_sweep:
        return given.get("hydra.run.dir", "outputs/${date}/${time}")
    parent = given.get("hydra.sweep.dir", "multirun/${date}/${time}")
    return f"{parent}/{given.get('hydra.sweep.subdir', '${number}')}"


def _as_glob(setting: str) -> str:
    """Replace each interpolation with wildcards. `${now:%Y/%m}` stands for two folders."""
    pattern, count = glob.escape(setting), 1
    while count:  # they may be nested
        pattern, count = _INTERPOLATION.subn(
            lambda found: "*" + "/*" * found[0].count("/") * found[0].startswith("${now:"), pattern
        )
    return pattern


def _has_overrides(folder: Path, arguments: Sequence[str]) -> bool:
    """Whether the folder's run was given the same overrides, which Hydra lists one to a line."""
    saved = read_whole(folder / ".hydra/overrides.yaml", _MAX_OVERRIDES_BYTES) or b""
    lines = saved.decode(errors="replace").split("\n")
    listed = {line[2:].strip("'") for line in lines if line.startswith("- ")}
    given = (each for each in arguments if "=" in each and not each.startswith("-"))
    return listed == {each for each in given if not _HYDRA_ARGUMENT.match(each)}


def _is_configured(folder: Path, since: float) -> bool:
    return _configured_at(folder) >= since


def _configured_at(folder: Path) -> float:
    with suppress(OSError):
        return (folder / ".hydra/hydra.yaml").stat().st_mtime
    return 0.0
