"""Which checkpoints are this run's.

Many runs name no output folder, and save somewhere below a working folder that they share with
others. Taking another's save for this run's would hide a hang, or end a cancel too early, so a
folder found there is adopted only on evidence.
"""

from collections.abc import Collection
from pathlib import Path

from collectors.checkpoints.scan import Checkpoint, CheckpointScanner
from collectors.runs.authorship import Authorship
from collectors.runs.clues import Clues, Subject

_MOST_FOLDERS = 4
_MOST_FOREIGN = 200


class OutputFolders:
    def __init__(self) -> None:
        self.claims: tuple[Path, ...] = ()  # what it names or works in, for other runs to know
        self.foreign: tuple[Path, ...] = ()  # other runs' folders below its own
        self._named: list[Path] = []
        self._adopted: list[Path] = []
        self._search: list[Path] = []
        self._crowded: set[Path] = set()
        self._neighbours: object = None  # what `_crowded` and `foreign` were last drawn from
        self._scanner, self._searcher = CheckpointScanner(), CheckpointScanner()
        self._seen: dict[Path, Checkpoint] | None = None
        self._authorship = Authorship()

    @property
    def known(self) -> list[Path]:
        trusted = [folder for folder in self._named if folder not in self._crowded]
        return list(dict.fromkeys([*trusted, *self._adopted]))

    @property
    def is_crowded(self) -> bool:
        return bool(self._crowded)

    def note(self, clues: Clues) -> None:
        """Clues run out when a process exits, so the last ones are kept."""
        self._named = list(clues.named_dirs) or self._named
        self._search = self._named or ([clues.search_dir] if clues.search_dir else self._search)
        self._adopt(clues.own_dirs)
        self.claims = tuple(self._search)

    def scan(
        self, subject: Subject, step: int | None, others: Collection[Path] = ()
    ) -> list[Checkpoint]:
        """`step` is the run's own, if it can be compared with a checkpoint's.

        `others` are the folders that other live runs work or save in.
        """
        if (neighbours := (self._search, self.known, others)) != self._neighbours:
            self._neighbours = neighbours
            self._note_others(others)
        found = self._scanner.scan(self.known, without=self.foreign)
        trusts_its_name = self._named and not self._crowded
        if not trusts_its_name and not any(each.complete and each.step for each in found):
            before = self.known
            self._look_around(subject, step)
            found = (
                self._scanner.scan(self.known, without=self.foreign)
                if self.known != before
                else found
            )
        return found

    def _note_others(self, others: Collection[Path]) -> None:
        ours = {*self._search, *self.known}
        self._crowded |= set(self._search) & set(others)
        within = tuple(f"{str(each).rstrip('/')}/" for each in ours)  # `Path.parents` is slow
        below = (each for each in others if each not in ours and str(each).startswith(within))
        # They stay another's after that run has ended.
        self.foreign = tuple(dict.fromkeys([*self.foreign, *below]))[-_MOST_FOREIGN:]

    def _look_around(self, subject: Subject, step: int | None) -> None:
        found = self._searcher.scan(self._search, since=subject.started, without=self.foreign)
        before, self._seen = self._seen, {each.path: each for each in found}
        written = subject.bytes_written()
        self._authorship.note(step, written)
        if before is None:  # the other runs may not have been looked at yet
            return
        if not self._crowded and not subject.in_job:
            ours = [each for each in found if written is None or 2 * written >= each.size_bytes]
            self._adopt([each.path.parent for each in ours])
            return
        likely = {
            each.path.parent
            for each in found
            if self._authorship.is_likely(each, before.get(each.path), in_job=subject.in_job)
        }
        if len(likely) == 1:  # runs of a sweep may save in step with each other
            self._adopt(likely)

    def _adopt(self, folders: Collection[Path]) -> None:
        self._adopted = list(dict.fromkeys([*self._adopted, *folders]))[-_MOST_FOLDERS:]
