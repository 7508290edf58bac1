"""A run that is known only by its files: a job on another machine, or a log that someone named."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from collectors.events import Job, RunEvent, Tuning
from collectors.host.masking import mask
from collectors.host.owners import Owner, user_name
from collectors.runs.clues import Clues, log_at, named_log
from collectors.runs.walk import guess_logs


@dataclass(frozen=True)
class Hints:
    """What its owner says of it."""

    name: str | None = None
    log: Path | None = None  # may be a glob
    output_dir: Path | None = None
    tuning: Tuning = field(default_factory=Tuning)


@dataclass(frozen=True)
class FileSubject:
    """A `Subject` of this process's own user."""

    id: str
    started: float
    job: Job | None = None
    hints: Hints = field(default_factory=Hints)
    from_the_start: bool = False
    group: str | None = None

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
        name = self.hints.name or (job and job.name) or (named and named.stem) or "run"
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
            return Clues([*chosen.logs, *errors], chosen.matches, named, search_dir=working)
        logs += guess_logs([*named, *known_dirs], self.owns_since)
        return Clues(logs, (), named, search_dir=working)
