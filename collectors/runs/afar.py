"""A run that is known only by its files: a job on another machine, or a log that someone named."""

import glob
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from collectors.events import Job, RunEvent, Tuning
from collectors.host.files import born_at
from collectors.host.masking import mask
from collectors.host.owners import Owner, user_name
from collectors.runs.clues import Clues, FileId, LogFile, log_at, named_log
from collectors.runs.walk import guess_logs


@dataclass(frozen=True)
class Hints:
    """What its owner says of it."""

    name: str | None = None
    log: Path | None = None  # may be a glob
    output_dir: Path | None = None
    tuning: Tuning = field(default_factory=Tuning)
    not_logs: frozenset[FileId] = frozenset()  # gpuward's own output


@dataclass(frozen=True)
class Rivals:
    """Its owner's other jobs in its working folder, any of which could make a glob's match."""

    known_at: float = 0.0
    first_start: float | None = None
    answered: bool = False


@dataclass(frozen=True)
class FileSubject:
    """A `Subject` of this process's own user."""

    id: str
    started: float
    job: Job | None = None
    hints: Hints = field(default_factory=Hints)
    from_the_start: bool = False
    group: str | None = None
    rivals: Rivals | None = None  # None: nothing hangs on them

    @classmethod
    def of_job(cls, job: Job, hints: Hints, *, from_the_start: bool) -> "FileSubject":
        started = job.started or 0
        return cls(f"job:{job.id}:{started:.0f}", started, job, hints, from_the_start)

    @property
    def owner(self) -> Owner:
        return Owner(os.geteuid(), os.getegid(), ())

    @property
    def owns_since(self) -> float:
        # With no job to say when it began, what its log already holds is its own.
        return self.started if self.job else 0

    @property
    def in_job(self) -> bool:
        return self.job is not None

    def bytes_written(self) -> None:
        return None

    def describe(self, node: str, now: float) -> RunEvent:
        job, named = self.job, self.hints.log or self.hints.output_dir
        stems = (each.stem for each in (named, *named.parents)) if named else ()
        plain = next((stem for stem in stems if not glob.has_magic(stem)), None)
        name = self.hints.name or (job and job.name) or plain or "run"
        return RunEvent(
            time=now,
            node=node,
            run=self.id,
            user=job.user if job else user_name(os.geteuid()),
            name=mask(name)[:80],
            started=self.started,
            job=job.id if job else None,
            from_afar=True,
            tuning=self.hints.tuning,
        )

    def clues(self, known_dirs: Sequence[Path]) -> Clues:
        job, hints = self.job, self.hints
        named = [hints.output_dir] if hints.output_dir else []
        working = Path(job.workdir) if job and job.workdir else hints.log and hints.log.parent
        logs = [log for path in (job.logs if job else ()) for log in log_at(Path(path))]
        if hints.log:
            # A job can fail before its training log appears.
            chosen = named_log(hints.log, self.owns_since)
            ours = {log.id for log in (*chosen.logs, *chosen.matches)}
            errors = [replace(log, errors_only=True) for log in logs if log.id not in ours]
            matches = self._not_gpuwards(chosen.matches)
            clues = Clues([*chosen.logs, *errors], matches, named, search_dir=working)
            return self._beside_rivals(clues)
        logs += self._not_gpuwards(guess_logs([*named, *known_dirs], self.owns_since))
        return Clues(logs, (), named, search_dir=working)

    def _not_gpuwards(self, logs: Iterable[LogFile]) -> list[LogFile]:
        return [log for log in logs if log.id not in self.hints.not_logs]

    def _beside_rivals(self, clues: Clues) -> Clues:
        """A glob's one match may be another job's, while this one is still starting."""
        if self.rivals is None or self.job is None or len(clues.matches) != 1:
            return clues
        (match,) = clues.matches
        if _names_job(match.name, self.job):
            return clues
        born, first_start = born_at(match.path), self.rivals.first_start
        contested = first_start is not None and first_start <= (born or math.inf)
        too_new = (born or 0) >= self.rivals.known_at and not self.job.is_over
        return replace(clues, matches=() if too_new else clues.matches, contested=contested)


def _names_job(path: Path, job: Job) -> bool:
    below = (
        path.relative_to(job.workdir) if job.workdir and path.is_relative_to(job.workdir) else path
    )
    # A short number is as likely a seed or a fold.
    return len(job.id) > 3 and bool(re.search(rf"(?<!\d){re.escape(job.id)}(?!\d)", str(below)))
