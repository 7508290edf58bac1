"""Which files a run uses, and which of them other runs use too."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from collectors.runs.clues import FileId


@dataclass(frozen=True)
class View:
    """What can be seen of a run. It is replaced whole, so other threads may read it."""

    logs: dict[FileId, str] = field(default_factory=dict)
    guessed_logs: frozenset[FileId] = frozenset()  # of those, the ones only found near its output
    output_dirs: tuple[Path, ...] = ()
    foreign_dirs: tuple[Path, ...] = ()
    claims: tuple[Path, ...] = ()
    own_saves: tuple[Path, ...] | None = None  # None: whatever is in its output folders
    blind_spots: tuple[str, ...] = ()
    trainer: str | None = None
    log_in_doubt: bool = False


@dataclass(frozen=True)
class Shared:
    """What other live runs use."""

    logs: Collection[FileId] = ()  # that they write to
    guessed_logs: Collection[FileId] = ()
    folders: Collection[Path] = ()  # that they name or work in
    saves: Collection[Path] = ()  # of those that have no folder of their own to name

    @classmethod
    def of(cls, views: Sequence[View]) -> "Shared":
        return cls(
            logs={key for view in views for key in view.logs if key not in view.guessed_logs},
            guessed_logs={key for view in views for key in view.guessed_logs},
            folders={folder for view in views for folder in view.claims},
            saves={path for view in views for path in view.own_saves or ()},
        )
