"""A collector's record of each cancel."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from collectors.events import Record
from collectors.host.owners import Owner
from collectors.host.processes import ProcessId
from collectors.requests import RefusedError
from collectors.runs.view import View

log = logging.getLogger(__name__)


class Plan(Record):
    """One cancel's frozen facts. On disk, they outlast the run and this process."""

    owner: Owner
    ranks: list[ProcessId] = []
    rank_numbers: frozenset[int] = frozenset()
    family: list[ProcessId] = []  # the root, the ranks and their descendants
    script: ProcessId | None = None  # that started it
    job_scripts: list[ProcessId] = []
    paused: bool = False  # those were, and may still be
    output_dirs: list[str] = []
    foreign_dirs: list[str] = []
    own_saves: list[str] | None = None  # None: whatever is in those folders
    at: float  # by this machine's clock, which its files share
    already_there: dict[str, float] = {}  # checkpoints, and when each was written
    passed_step: int = 0  # a new checkpoint from before this step is a copy of an old one
    signalled: bool = False

    def seeing(self, view: View) -> "Plan":
        """Where it saves may show only with its first checkpoint."""
        folders = {
            "output_dirs": sorted({*self.output_dirs, *map(str, view.output_dirs)}),
            "foreign_dirs": sorted({*self.foreign_dirs, *map(str, view.foreign_dirs)}),
        }
        if view.own_saves is not None:
            folders["own_saves"] = sorted({*(self.own_saves or ()), *map(str, view.own_saves)})
        return self.model_copy(update=folders)

    def owns(self, checkpoint: Path) -> bool:
        return self.own_saves is None or str(checkpoint) in self.own_saves


class Plans:
    """On disk or, while that refuses, in memory: a full disk is just when people cancel.

    A restart then forgets the plan, and without one nothing is signalled.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unwritten: dict[str, Plan] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._unwritten or self._is_on_disk(key)

    def on_disk(self) -> Iterator[Plan]:
        with suppress(OSError):
            for file in self._folder.glob("*.json"):
                with suppress(OSError, RefusedError):
                    yield self.get(file.stem)

    def get(self, key: str) -> Plan:
        if plan := self._unwritten.get(key):
            self.put(key, plan)  # there may be room by now
            return plan
        try:
            return Plan.model_validate_json(self._file(key).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            raise RefusedError("its node has no record of this cancel") from None

    def put(self, key: str, plan: Plan, *, revoking: bool = False) -> None:
        """If `revoking`, no restart may find the earlier plan. Raises `OSError` if one could."""
        try:
            self._write(key, plan)
        except OSError as error:
            if revoking and self._is_on_disk(key):
                self._file(key).unlink()
            if key not in self._unwritten:
                log.warning(
                    "Cannot record a cancel in %s (%s). It goes on, unless gpuward is restarted.",
                    *(self._folder, error.strerror),
                )
            self._unwritten[key] = plan
        else:
            self._unwritten.pop(key, None)

    def forget_before(self, moment: float) -> None:
        self._unwritten = {key: plan for key, plan in self._unwritten.items() if plan.at >= moment}
        with suppress(OSError):
            for file in self._folder.iterdir():
                if file.lstat().st_mtime < moment:
                    file.unlink()

    def _file(self, key: str) -> Path:
        return self._folder / f"{key}.json"

    def _is_on_disk(self, key: str) -> bool:
        return os.access(self._file(key), os.F_OK)

    def _write(self, key: str, plan: Plan) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self._file(key).with_suffix(".new")
        with draft.open("w") as file:
            file.write(plan.model_dump_json())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._file(key))
