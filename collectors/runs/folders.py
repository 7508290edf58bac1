"""Which checkpoints are this run's.

Many runs name no output folder, and save somewhere below a working folder that they share with
others. Taking another's save for this run's would hide a hang, or end a cancel too early, so a
folder found there is adopted only on evidence.
"""

from collections.abc import Collection
from pathlib import Path

from collectors.checkpoints.scan import Checkpoint, CheckpointScanner
from collectors.runs.clues import Clues, Subject

_MOST_FOLDERS = 4
# Ranks on other nodes write most of a sharded checkpoint.
_SHARDED = 8


class OutputFolders:
    def __init__(self) -> None:
        self.claims: tuple[Path, ...] = ()  # what it names or works in, for other runs to know
        self._named: list[Path] = []
        self._adopted: list[Path] = []
        self._search: list[Path] = []
        self._crowded: set[Path] = set()
        self._scanner, self._searcher = CheckpointScanner(), CheckpointScanner()
        self._seen: dict[Path, Checkpoint] | None = None
        self._bytes_written: int | None = None
        self._step: int | None = None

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
        self, subject: Subject, step: int | None, crowded: Collection[Path] = ()
    ) -> list[Checkpoint]:
        """`step` is the run's own, if it can be compared with a checkpoint's."""
        self._crowded |= set(self._search) & set(crowded)
        found = self._scanner.scan(self.known)
        trusts_its_name = self._named and not self._crowded
        if not trusts_its_name and not any(each.complete and each.step for each in found):
            before = self.known
            self._look_around(subject, step)
            found = self._scanner.scan(self.known) if self.known != before else found
        return found

    def _look_around(self, subject: Subject, step: int | None) -> None:
        found = self._searcher.scan(self._search, since=subject.started)
        before, self._seen = self._seen, {each.path: each for each in found}
        written_before, written = self._bytes_written, subject.bytes_written()
        step_before, self._step, self._bytes_written = self._step, step, written
        if not self._crowded and not subject.in_job:
            ours = [each for each in found if written is None or 2 * written >= each.size_bytes]
            self._adopt([each.path.parent for each in ours])
            return
        for each in found if before is not None else ():
            earlier = (before or {}).get(each.path)
            grew = each.size_bytes - (earlier.size_bytes if earlier else 0)
            if grew <= 0:
                continue
            evidence = []
            if each.step is not None and step is not None and step_before is not None:
                evidence.append(step_before - 1 <= each.step <= step + 1)
            if written is not None and written_before is not None:
                evidence.append(_SHARDED * (written - written_before) >= grew)
            rivals = {c.path.parent for c in found if (before or {}).get(c.path) != c}
            if evidence and all(evidence) and (len(rivals) == 1 or len(evidence) > 1):
                self._adopt([each.path.parent])

    def _adopt(self, folders: Collection[Path]) -> None:
        self._adopted = list(dict.fromkeys([*self._adopted, *folders]))[-_MOST_FOLDERS:]
