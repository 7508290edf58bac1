"""Describes a file-only run: a job on another machine, or a log or folder that a user named."""

import glob
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from collectors.events import Job, RunEvent, Tuning
from collectors.host.files import creation_time, printable
from collectors.host.masking import mask
from collectors.host.owners import Owner, user_name
from collectors.run_files.locations import FileId, FileLocations, LogFile, log_at, named_log
from collectors.run_files.walk import guess_logs


@dataclass(frozen=True)
class WatchOptions:
    """What the owner has specified about a file-only run, as with `gpuward watch`."""

    name: str | None = None
    log: Path | None = None  # may be a glob
    output_dir: Path | None = None
    tuning: Tuning = field(default_factory=Tuning)
    # Gpuward's own output files, which are never the run's logs. More may be added while it runs.
    not_logs: set[FileId] | frozenset[FileId] = frozenset()


@dataclass(frozen=True)
class CompetingJobs:
    """The owner's other jobs in the same working folder. Any could have created a glob's match."""

    known_at: float = 0.0  # when the scheduler was asked
    first_start: float | None = None  # the earliest start among them; None if there are none
    answered: bool = False  # the scheduler answered


@dataclass(frozen=True)
class FileSource:
    """The `RunSource` of a file-only run. Its files are read as gpuward's own user."""

    id: str
    started: float
    job: Job | None = None
    hints: WatchOptions = field(default_factory=WatchOptions)
    from_the_start: bool = False
    group: str | None = None
    rivals: CompetingJobs | None = None  # None unless a speed gate relies on a glob

    @classmethod
    def of_job(cls, job: Job, hints: WatchOptions, *, from_the_start: bool) -> "FileSource":
        """Return the source for a job. Its id has the start time, so a requeue is a new run."""
        started = job.started or 0
        return cls(f"job:{job.id}:{started:.0f}", started, job, hints, from_the_start)

    @property
    def owner(self) -> Owner:
        return Owner(os.geteuid(), os.getegid(), ())

    @property
    def owns_since(self) -> float:
        # Without a job the true start is unknown, so whatever the log already holds is the run's.
        return self.started if self.job else 0

    @property
    def in_job(self) -> bool:
        return self.job is not None

    def bytes_written(self) -> None:
        return None

    def describe(self, node: str, now: float) -> RunEvent:
        job, path = self.job, self.hints.log or self.hints.output_dir
        stems = (part.stem for part in (path, *path.parents)) if path else ()
        plain_stem = next((stem for stem in stems if not glob.has_magic(stem)), None)
        job_name = job.name if job else None
        name = self.hints.name or job_name or plain_stem or "run"
        return RunEvent(
            time=now,
            node=node,
            run=self.id,
            user=job.user if job else user_name(os.geteuid()),
            name=mask(printable(name))[:80],
            started=self.started,
            job=job.id if job else None,
            from_afar=True,
            tuning=self.hints.tuning,
        )

    def clues(self, known_dirs: Sequence[Path]) -> FileLocations:
        job, options = self.job, self.hints
        named_dirs = [options.output_dir] if options.output_dir else []
        working_dir = None
        if job and job.workdir:
            working_dir = Path(job.workdir)
        elif options.log:
            working_dir = options.log.parent
        logs = [log for path in (job.logs if job else ()) for log in log_at(Path(path))]
        if options.log:
            # The job's own output is still read for errors, because a job can fail before its
            # training log appears.
            chosen = named_log(options.log, self.owns_since)
            chosen_ids = {log.id for log in (*chosen.logs, *chosen.matches)}
            error_logs = [
                replace(log, errors_only=True) for log in logs if log.id not in chosen_ids
            ]
            matches = self._without_own_output(chosen.matches)
            locations = FileLocations(
                [*chosen.logs, *error_logs], matches, named_dirs, search_dir=working_dir
            )
            return self._check_competing_jobs(locations)
        logs += self._without_own_output(guess_logs([*named_dirs, *known_dirs], self.owns_since))
        return FileLocations(logs, (), named_dirs, search_dir=working_dir)

    def _without_own_output(self, logs: Iterable[LogFile]) -> list[LogFile]:
        return [log for log in logs if log.id not in self.hints.not_logs]

    def _check_competing_jobs(self, locations: FileLocations) -> FileLocations:
        """Mark a glob's only match as contested if a competing job could have created it.

        While this job is still starting, the only match may be another job's log.
        """
        if self.rivals is None or self.job is None or len(locations.matches) != 1:
            return locations
        (match,) = locations.matches
        if _contains_job_id(match.name, self.job):
            return locations
        born, first_start = creation_time(match.path), self.rivals.first_start
        contested = first_start is not None and first_start <= (born or math.inf)
        # A match that is newer than the list of competing jobs is withheld until the next list.
        too_new = (born or 0) >= self.rivals.known_at and not self.job.is_over
        return replace(locations, matches=() if too_new else locations.matches, contested=contested)


def _contains_job_id(path: Path, job: Job) -> bool:
    if job.workdir and path.is_relative_to(job.workdir):
        path = path.relative_to(job.workdir)
    # An id of up to three digits is not trusted: it could as well be a seed or a fold number.
    return len(job.id) > 3 and bool(re.search(rf"(?<!\d){re.escape(job.id)}(?!\d)", str(path)))
