"""Stores plans. A plan is a collector's record of one cancel."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from collectors.cancel.shapes import SaveShape
from collectors.events import Record
from collectors.host.owners import Owner
from collectors.host.processes import ProcessId
from collectors.requests import RefusedError
from collectors.run_files.view import RunFiles

log = logging.getLogger(__name__)


class Plan(Record):
    """The processes and checkpoints that a run had when its cancel was prepared.

    A plan is stored on disk, so it outlasts both the run and a restart of the collector.
    """

    owner: Owner
    ranks: list[ProcessId] = []
    rank_numbers: frozenset[int] = frozenset()
    family: list[ProcessId] = []  # the root, the ranks and their descendants
    script: ProcessId | None = None  # the shell script that started the run
    job_scripts: list[ProcessId] = []  # the batch job's shells that wait for the run
    paused: bool = False  # the job scripts were sent SIGSTOP, and may still be stopped
    output_dirs: list[str] = []
    foreign_dirs: list[str] = []  # other runs' folders below the output folders
    # The run's own checkpoints; None if all in `output_dirs` are.
    own_saves: list[str] | None = None
    at: float  # when it was made, by this machine's clock, for comparison with file times
    # The checkpoints that existed before the cancel, and when each was written.
    already_there: dict[str, float] = {}
    passed_step: int = 0  # a new checkpoint from before this step is a copy of an old one
    signalled: bool = False  # SIGTERM has been sent, or is about to be
    run_started: float = 0.0  # a checkpoint from before this time is an earlier run's
    earlier: list[SaveShape] = []  # the whole ones among `already_there`
    # The new checkpoints that have passed every check, and when each was written.
    verified: dict[str, float] = {}
    spared: list[ProcessId] = []  # processes below the run that belong to other runs
    frozen: list[ProcessId] = []  # stopped for the last check before a kill, and may still be
    killed: bool = False  # SIGKILL has been sent, or is about to be
    ranks_exited: bool = False  # the ranks had exited by themselves before that
    has_saved: bool = False  # as in `Prepare`
    container: ProcessId | None = None  # in a pod: the process whose exit is the container's

    def with_folders(self, view: RunFiles) -> "Plan":
        """Return a copy that also has the folders and checkpoints in `view`.

        A run's output folder may only become known when the run saves its first checkpoint.
        """
        folders = {
            "output_dirs": sorted({*self.output_dirs, *map(str, view.output_dirs)}),
            "foreign_dirs": sorted({*self.foreign_dirs, *map(str, view.foreign_dirs)}),
        }
        if view.own_saves is not None:
            folders["own_saves"] = sorted({*(self.own_saves or ()), *map(str, view.own_saves)})
        return self.model_copy(update=folders)

    def owns(self, checkpoint: Path) -> bool:
        """Whether a checkpoint in the output folders is this run's."""
        return self.own_saves is None or str(checkpoint) in self.own_saves


class PlanStore:
    """Keeps each plan in a JSON file, or in memory while the file cannot be written.

    The fallback matters because a full disk is a common reason to cancel. A restart loses a plan
    that is only in memory. That is safe, because nothing is signalled without a plan.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unwritten: dict[str, Plan] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._unwritten or self._is_on_disk(key)

    def on_disk(self) -> Iterator[Plan]:
        """Yield every plan that can be read from the folder."""
        with suppress(OSError):
            for file in self._folder.glob("*.json"):
                with suppress(OSError, RefusedError):
                    yield self.get(file.stem)

    def get(self, key: str) -> Plan:
        """Return a plan. Raises `RefusedError` if there is none, or if its file is corrupt."""
        if plan := self._unwritten.get(key):
            self.put(key, plan)  # retry the write, as the disk may have room by now
            return plan
        try:
            return Plan.model_validate(json.loads(self._file(key).read_bytes()))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            raise RefusedError("its node has no record of this cancel") from None

    def put(self, key: str, plan: Plan, *, revoking: bool = False) -> None:
        """Store a plan, in memory if the disk fails.

        With `revoking`, a restart must not find the earlier version. If the write fails, the
        earlier file is therefore deleted, and `OSError` is raised if that fails too.
        """
        try:
            self._write(key, plan)
        except OSError as error:
            if revoking and self._is_on_disk(key):
                self._file(key).unlink()
            if key not in self._unwritten:
                log.warning(
                    "Cannot record a cancel in %s (%s). The cancel continues, but is lost if "
                    "gpuward is restarted.",
                    self._folder,
                    error.strerror,
                )
            self._unwritten[key] = plan
        else:
            self._unwritten.pop(key, None)

    def forget_before(self, moment: float) -> None:
        """Delete the plans that are older than `moment`, a Unix time."""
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
        """Replace the plan's file atomically."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self._file(key).with_suffix(".new")
        with draft.open("w") as file:
            # A path that is not UTF-8 holds lone surrogates, which pydantic's own JSON refuses.
            json.dump(plan.model_dump(), file, default=sorted)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._file(key))
