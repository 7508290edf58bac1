"""Immutable summaries of the files that a run uses, and of those that other runs use."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from collectors.run_files.locations import FileId


@dataclass(frozen=True)
class RunFiles:
    """The files that one run uses, as of its latest read.

    The watcher replaces the whole object and never changes it, so other threads may read it.
    """

    logs: dict[FileId, str] = field(default_factory=dict)  # the values are printable paths
    guessed_logs: frozenset[FileId] = frozenset()  # the logs that were only found near its output
    output_dirs: tuple[Path, ...] = ()
    foreign_dirs: tuple[Path, ...] = ()  # other runs' folders below this run's
    claims: tuple[Path, ...] = ()  # the folders that the run names or works in
    # The run's own checkpoints. None if every checkpoint in its output folders is its own.
    own_saves: tuple[Path, ...] | None = None
    blind_spots: tuple[str, ...] = ()  # messages that say what gpuward cannot see, and the fix
    trainer: str | None = None  # "hook", the trainer that the log shows, or a checkpoint layout
    log_in_doubt: bool = False  # the log is a glob's match that could be another job's
    failure_causes: tuple[str, ...] = ()  # why each read that keeps failing does so
    progress_unread: bool = False  # the log that gives the run's progress is among those reads


@dataclass(frozen=True)
class OtherRunsFiles:
    """The files and folders that the other live runs use."""

    logs: Collection[FileId] = ()  # the logs that they are known to write to
    guessed_logs: Collection[FileId] = ()
    folders: Collection[Path] = ()  # the folders that they name or work in
    saves: Collection[Path] = ()  # the checkpoints of runs that have no named folder of their own

    @classmethod
    def of(cls, views: Sequence[RunFiles]) -> "OtherRunsFiles":
        """Merge the files of several runs."""
        return cls(
            logs={key for run in views for key in run.logs if key not in run.guessed_logs},
            guessed_logs={key for run in views for key in run.guessed_logs},
            folders={folder for run in views for folder in run.claims},
            saves={path for run in views for path in run.own_saves or ()},
        )
