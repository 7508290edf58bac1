"""Keeps the set of runs being followed, and schedules the reads of their files.

Each run is read in its own lane, so a blocked file delays no other run.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from collectors.events import Event, OnSigterm, Outcome, RunEndedEvent, RunEvent
from collectors.host.exits import ExitWatcher
from collectors.host.failures import Failures
from collectors.host.files import printable
from collectors.host.lanes import Lane
from collectors.logs.reading import Reading
from collectors.run_files.blind_spots import BARE_TERMINAL
from collectors.run_files.ending import Evidence, ended_event
from collectors.run_files.locate import ProcessSource
from collectors.run_files.locations import RunSource
from collectors.run_files.terminals.panes import read_afresh
from collectors.run_files.view import OtherRunsFiles, RunFiles
from collectors.run_files.watcher import RunWatcher
from collectors.runs.exits import RunExits
from collectors.runs.local import LocalRun

Send = Callable[[Iterable[Event]], Awaitable[None]]

_RESEND_RUN_S = 60.0  # an unchanged description is sent again this often, in case it was lost
_LAST_READ_TIMEOUT_S = 30.0
_MAX_ENDED_RUNS = 50
_READ = "Its files cannot be read"
_DESCRIBE = "It cannot be described"
_UNREADABLE_FILES = RunFiles(
    blind_spots=("Its files are another user's: run gpuward as root to see them.",)
)


@dataclass
class FollowedRun:
    """One run that is being followed, with the watcher and the lane that read its files."""

    subject: RunSource
    watcher: RunWatcher
    lane: Lane
    reading: asyncio.Task[None] | None = None  # the latest read, which may still be under way
    described: RunEvent | None = None  # the latest description of the run
    described_from: tuple[RunSource, RunFiles] | None = None  # the inputs of that description
    ended: bool = False
    complained: bool = False  # a read has failed as a whole
    failures: Failures = field(default_factory=Failures)  # those that the watcher cannot contain
    exits: RunExits | None = None  # None for a file-only run
    catches_sigterm: bool = False  # at some poll; a trainer removes its handler before it exits
    outcome: Outcome | None = None  # set once its end has been judged

    @property
    def local(self) -> LocalRun | None:
        """The run's processes on this node, or None for a file-only run."""
        return self.subject.run if isinstance(self.subject, ProcessSource) else None

    @property
    def view(self) -> RunFiles:
        """The run's files as of the latest read, or a blind spot if gpuward may not read them."""
        return self.watcher.view if self.subject.owner.can_impersonate else _UNREADABLE_FILES

    @property
    def failure_cause(self) -> str | None:
        """Why some read of the run keeps failing, or None. A denied permission is named last."""
        causes = (*self.failures.lasting.values(), *self.view.failure_causes)
        return min(causes, key=lambda cause: cause.startswith("PermissionError"), default=None)

    @property
    def progress_unread(self) -> bool:
        """Whether a failing read hides the run's progress, so that its silence proves nothing."""
        return self.view.progress_unread or _READ in self.failures.lasting

    def abandon(self) -> None:
        """Stop following the run, without publishing its end."""
        self.ended = True
        if self.reading:
            self.reading.cancel()
        if self.exits:
            self.exits.close()


class FollowedRuns:
    """All the runs that a collector follows, and the most recent ones that have ended."""

    def __init__(
        self, node: str, patterns: Sequence[str], send: Send, now: Callable[[], float]
    ) -> None:
        self.live: dict[str, FollowedRun] = {}  # a run stays here until its end has been published
        self._ended: dict[str, FollowedRun] = {}  # kept to answer diagnostics and cancel requests
        self._files_by_run: list[tuple[str, RunFiles]] = []
        self._others_files: dict[str, OtherRunsFiles] = {}
        self._node = node
        self._patterns = patterns
        self._send = send
        self._now = now
        self._exits = ExitWatcher(now)

    def get(self, run_id: str) -> FollowedRun | None:
        """Return a live or recently ended run, or None."""
        return self.live.get(run_id) or self._ended.get(run_id)

    def update(self, runs: Mapping[str, RunSource]) -> list[RunEvent]:
        """Follow exactly these runs, ending any others. Returns the descriptions that are due."""
        for key, run in runs.items():
            known = self.live.get(key)
            # A lane keeps the rights that it began with, so a run cannot gain rights by an exec.
            # A run that drops from root to a user gets a new watcher and lane, because that user
            # must not see the files that were opened as root.
            if known and not known.ended and known.subject.owner.uid == 0 and run.owner.uid != 0:
                known.abandon()
                known = None
            if known is None:
                watcher = RunWatcher(self._node, self._patterns)
                failures = Failures(f"Run {key}")
                self.live[key] = FollowedRun(run, watcher, Lane(run.owner), failures=failures)
            self.live[key].subject = run
            self._watch_exits(self.live[key])
        self._exits.poll()
        for key, followed in self.live.items():
            if key not in runs and not followed.ended:
                followed.ended = True
                followed.reading = asyncio.create_task(self._finish(followed))
        return [event for key in runs for event in self._describe(self.live[key])]

    def _watch_exits(self, followed: FollowedRun) -> None:
        if (local := followed.local) and not followed.ended:
            followed.exits = followed.exits or RunExits(self._exits)
            followed.exits.follow(local)
            followed.catches_sigterm |= bool(local.ranks) and local.on_sigterm != "dies"

    def start_reads(self, *, only_new: bool = False) -> None:
        """Start a background read of each live run that is not still being read.

        With `only_new`, start one only for the runs that have never been read.
        """
        due = [
            run
            for run in self.live.values()
            if run.reading is None or (not only_new and not run.ended and run.reading.done())
        ]
        if due:
            self._refresh_files_by_run()
        for followed in due:
            followed.reading = asyncio.create_task(self._read(followed))

    async def read(self, followed: FollowedRun, others_dirs: Sequence[Path] = ()) -> None:
        """Read one run's files now, and wait. `others_dirs` are where other nodes' runs save."""
        if followed.ended and followed.reading:
            await asyncio.wait([followed.reading])  # the run's final read may still be under way
            return
        # A cancel takes a step that it reads after a save for a step that was taken after it.
        read_afresh(followed.view.logs)
        self._refresh_files_by_run()
        await self._read(followed, others_dirs)

    def _refresh_files_by_run(self) -> None:
        """Record each live run's files, and clear the cache `_others_files` if any changed."""
        live = (run for run in self.live.values() if not run.ended)
        files_by_run = [(_whole_run_key(run.subject), run.view) for run in live]
        if files_by_run != self._files_by_run:
            self._files_by_run, self._others_files = files_by_run, {}

    def _other_runs_files(self, source: RunSource) -> OtherRunsFiles:
        """Return the files that the other live runs use."""
        if (run := _whole_run_key(source)) not in self._others_files:
            self._others_files[run] = OtherRunsFiles.of(
                [files for other, files in self._files_by_run if other != run]
            )
        return self._others_files[run]

    async def _read(self, followed: FollowedRun, others_dirs: Sequence[Path] = ()) -> None:
        others = self._other_runs_files(followed.subject)
        if others_dirs:
            on_disk = _as_on_disk(others_dirs, followed.view.claims)
            others = replace(others, folders={*others.folders, *others_dirs, *on_disk})

        def poll() -> list[Event]:
            source = followed.subject
            return [] if followed.ended else followed.watcher.poll(source, self._now(), others)

        if not followed.subject.owner.can_impersonate:
            return
        try:
            events = await followed.lane.run(poll)
            await self._send([*self._describe(followed), *events])
        except Exception as error:
            followed.complained = True
            followed.failures.note(_READ, error)
        else:
            followed.failures.clear(_READ)

    def close(self) -> None:
        """Stop following every run."""
        for followed in self.live.values():
            followed.abandon()
        self._exits.close()

    async def _finish(self, followed: FollowedRun) -> None:
        """Read an ended run's files one last time, and publish its end."""
        run, watcher = followed.subject, followed.watcher
        status, catches = None, followed.catches_sigterm
        if followed.exits:
            with suppress(Exception), closing(followed.exits):  # the end is published regardless
                status = await followed.exits.status(watcher.trained_at)

        def finish() -> list[Event]:
            return watcher.finish(run, self._now(), status, catches_sigterm=catches)

        events: list[Event] = []
        if run.owner.can_impersonate:
            with suppress(Exception):  # the end is published even if this read fails or hangs
                async with asyncio.timeout(_LAST_READ_TIMEOUT_S):
                    events = await followed.lane.run(finish)
        if not events:
            events = [ended_event(Evidence(Reading()), status, self._node, run.id, self._now())]
        if isinstance(events[-1], RunEndedEvent):
            followed.outcome = events[-1].outcome
        await self._send(events)
        self._ended[run.id] = self.live.pop(run.id)
        if len(self._ended) > _MAX_ENDED_RUNS:
            del self._ended[next(iter(self._ended))]

    def _describe(self, followed: FollowedRun) -> list[RunEvent]:
        """Return the run's description if it has changed or is due to be resent, else nothing."""
        with followed.failures.attempt(_DESCRIBE):  # one run must not fail the node's whole sample
            return self._describe_if_due(followed)
        return []

    def _describe_if_due(self, followed: FollowedRun) -> list[RunEvent]:
        source, files, before = followed.subject, followed.view, followed.described
        if cause := followed.failures.lasting.get(_READ):
            files = replace(files, blind_spots=(f"{_READ} ({cause}).",))
        recent = before if before and self._now() - before.time < _RESEND_RUN_S else None
        if recent and followed.described_from == (source, files):
            return []
        base = source.describe(self._node, self._now())
        followed.described_from = (source, files)
        from_files = {
            "logs": list(files.logs.values()),
            "output_dirs": [printable(folder) for folder in files.output_dirs],
            "blind_spots": [*base.blind_spots, *files.blind_spots],
            "log_in_doubt": files.log_in_doubt,
            "bare_terminal": BARE_TERMINAL in files.blind_spots,
            "on_sigterm": _on_sigterm(base.on_sigterm, files.trainer),
        }
        event = base.model_copy(update=from_files)
        if recent and event.model_copy(update={"time": recent.time}) == recent:
            return []
        followed.described = event
        return [] if followed.ended else [event]


def _as_on_disk(shown_dirs: Sequence[Path], own_dirs: Sequence[Path]) -> Iterator[Path]:
    """Yield the real paths of those `shown_dirs` that are at or below one of `own_dirs`.

    The bot knows a folder only as `printable` shows it, without any bytes that are not UTF-8.
    """
    for own in own_dirs:
        for shown in shown_dirs:
            if shown.is_relative_to(printable(own)):
                yield own / shown.relative_to(printable(own))


def _whole_run_key(source: RunSource) -> str:
    """Return a key that is the same for all parts of one run, which share files by design."""
    return source.group or source.id


def _on_sigterm(from_signal_masks: OnSigterm, trainer: str | None) -> OnSigterm:
    """Refine the predicted effect of SIGTERM: what catching it means depends on the trainer."""
    if from_signal_masks == "unknown" and trainer in ("huggingface", "hook"):
        return "saves"  # these trainers catch the signal only in order to save
    if from_signal_masks == "unknown" and trainer == "lightning":
        return "saves_nothing"
    return from_signal_masks
