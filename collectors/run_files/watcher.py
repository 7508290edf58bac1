"""Turns one run's files into events. Call it in a `Lane` that has the run owner's rights."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import TypedDict

from collectors.checkpoints.final_metrics import read_final_metrics
from collectors.checkpoints.scan import Checkpoint
from collectors.checkpoints.space import free_bytes
from collectors.events import (
    CheckpointEvent,
    DiskEvent,
    EpochEvent,
    ErrorEvent,
    Event,
    OutputEvent,
    ProgressEvent,
    RunEndedEvent,
)
from collectors.host.exit_status import ExitStatus
from collectors.host.failures import Failures
from collectors.host.files import printable
from collectors.logs.reading import Fault, Reading
from collectors.run_files.blind_spots import (
    IN_DOUBT,
    NO_FOLDER,
    NO_LOG,
    NO_PROGRESS,
    missing_log_message,
)
from collectors.run_files.ending import Evidence, as_error, ended_event, is_whole
from collectors.run_files.folders import OutputFolders
from collectors.run_files.last_lines import LastLines
from collectors.run_files.locations import RunSource
from collectors.run_files.logset import LogSet
from collectors.run_files.outcome import ClearedErrors
from collectors.run_files.view import OtherRunsFiles, RunFiles

_MAX_SEARCH_GAP_S = 60.0
_KEPT_PROGRESS_TIMES = 8
_TAIL_LINES = 25
# The parts of a read, each of which can fail without the others. The names are shown to the owner.
_SEARCH = "The search for its files fails"
_PROGRESS = "Its progress cannot be reported"
_CHECKPOINTS = "Its checkpoints cannot be read"
_ONE_CHECKPOINT = "One of its checkpoints cannot be reported"
_LAST_LINES = "Its last lines cannot be read"
_FINAL_METRICS = "Its final metrics cannot be read"


class EventHeader(TypedDict):
    """The fields that all of a run's events have in common."""

    time: float
    node: str
    run: str
    historic: bool  # the event was found in existing content, and did not happen just now


class RunWatcher:
    """Follows one run's logs and checkpoints. Each `poll` returns events for what has changed."""

    def __init__(self, node: str, patterns: Sequence[str] = ()) -> None:
        self.view = RunFiles()
        self.reading = Reading()
        self.checkpoints: list[Checkpoint] = []
        self._node = node
        self._failures = Failures()
        self._logs = LogSet(patterns, self._failures)
        self._folders = OutputFolders()
        self._attached_at: float | None = None  # the time of the first search for files
        self._searched_at = 0.0
        self._active_at = time.monotonic()
        self._progress_times: deque[float] = deque(maxlen=_KEPT_PROGRESS_TIMES)
        self._reported_error: Fault | None = None
        self._error_is_active = False  # an error was reported, and no progress has cleared it
        self._hooked = False
        self._training = False
        self._cleared_errors = ClearedErrors()
        self._recent = LastLines()
        self._no_log_message = NO_LOG
        self._reported_free_bytes: int | None = None
        self._view_inputs: object = None
        self._last_lines: list[str] | None = None  # kept when the logs are closed

    def poll(
        self, subject: RunSource, now: float, shared: OtherRunsFiles | None = None
    ) -> list[Event]:
        """Read the run's files, and return the new events. `shared` is what other runs use."""
        shared = shared or OtherRunsFiles()
        current: EventHeader = {
            "time": now,
            "node": self._node,
            "run": subject.id,
            "historic": False,
        }
        historic: EventHeader = {**current, "historic": True}
        is_first_poll = self._attached_at is None
        self._cleared_errors.note_poll(now)
        self._failures.subject = f"Run {subject.id}"
        events: list[Event] = []
        if self._logs.poll():
            events += self._collect(_PROGRESS, self._log_events(current))
        self._logs.reopen(subject)
        if self._search_is_due(now) or self._failures.is_new(_SEARCH):
            self._search(subject, now)
        if self._logs.attach(shared.logs, shared.guessed_logs):
            events += self._collect(_PROGRESS, self._log_events(historic))
        head = historic if is_first_poll else current
        events += self._collect(_CHECKPOINTS, self._checkpoint_events(subject, head, shared))
        self._refresh_view()
        if any(not isinstance(event, DiskEvent) for event in events):
            self._active_at = time.monotonic()
        return events

    @property
    def step(self) -> int | None:
        """The run's latest step. None if it restarts each epoch, unlike a checkpoint's step."""
        return None if self.reading.within_epoch else self.reading.step

    @property
    def position(self) -> str | None:
        """A value that changes whenever the log reports progress. None if it has reported none."""
        position = _position(self.reading)
        return None if position == _NO_POSITION else repr(position)

    @property
    def usual_progress_gap_s(self) -> float | None:
        """The median time between the log's latest reports of progress, once there are two."""
        gaps = [later - earlier for earlier, later in pairwise(list(self._progress_times))]
        return median(gaps) if gaps else None

    @property
    def quiet_s(self) -> float:
        """The seconds since any of the run's files last changed."""
        return time.monotonic() - self._active_at

    @property
    def trained_at(self) -> float | None:
        """When the run was last known to be training. Later steps may have come from a buffer."""
        return self._progress_times[-3] if len(self._progress_times) >= 3 else None

    def finish(
        self,
        subject: RunSource,
        now: float,
        status: ExitStatus | None = None,
        *,
        catches_sigterm: bool = False,
    ) -> list[Event]:
        """Read the files for the last time and close them. The last event is the run's end."""
        head = EventHeader(time=now, node=self._node, run=subject.id, historic=False)
        if not self.view.logs:  # the log may have appeared since the last search
            self._search(subject, now)
        events = self._collect(_PROGRESS, self._log_events(head)) if self._logs.poll() else []
        self._logs.poll(final=True)
        events += self._collect(_PROGRESS, self._log_events(head, final=True))
        saves = self._checkpoint_events(subject, head, OtherRunsFiles())
        events += self._collect(_CHECKPOINTS, saves)
        events += self._collect(_CHECKPOINTS, self._settled_events(head, status))
        self._refresh_view()
        self._last_lines = []
        with self._failures.attempt(_LAST_LINES):
            self._last_lines = self._logs.tail(_TAIL_LINES)
        self._logs.close()
        return [*events, self._ended_event(subject, head, status, catches_sigterm)]

    def tail(self) -> list[str]:
        """Return the last lines of the run's log, even after the run has ended."""
        return self._logs.tail(_TAIL_LINES) if self._last_lines is None else self._last_lines

    def _collect(self, task: str, source: Iterator[Event]) -> list[Event]:
        """Return the events that `source` yields before it ends or raises."""
        events: list[Event] = []
        with self._failures.attempt(task):
            events.extend(source)
        return events

    def _search_is_due(self, now: float) -> bool:
        """Whether to search for the run's files again.

        Searches are frequent while the run is new and its files are appearing. The gap grows with
        the time since the first search, and ten times as fast once the run is training. The start
        of training triggers a search too.
        """
        if self._attached_at is None:
            return True
        training = self.reading.shows_progress
        just_began_training = training and not self._training
        self._training = training
        gap_s = (self._searched_at - self._attached_at) * (1 if training else 0.1)
        return just_began_training or now >= self._searched_at + min(gap_s, _MAX_SEARCH_GAP_S)

    def _search(self, source: RunSource, now: float) -> None:
        self._attached_at = self._attached_at or now
        self._searched_at = now
        with self._failures.attempt(_SEARCH):
            locations = source.clues(self._folders.known)
            self._folders.note(locations)
            self._hooked = locations.hooked
            self._logs.choose(locations.matches, source, contested=locations.contested)
            self._logs.add(locations.logs, source)
            self._no_log_message = missing_log_message(source, locations.dead_end)
            if locations.error:
                raise locations.error

    def _log_events(self, head: EventHeader, *, final: bool = False) -> Iterator[Event]:
        """Yield events for what has changed in the logs' reading.

        With `final`, unfinished lines have been read as complete. Progress found in them does not
        show that the run continued after an error.
        """
        before, reading = self.reading, self._logs.reading
        self.reading = reading
        error_was_active = self._error_is_active
        for epoch, seconds in _new_epochs(before, reading):
            yield EpochEvent(
                **head, epoch=epoch, seconds=seconds, own=self._logs.holds_only_this_run
            )
        # Positions are compared as text, because a NaN loss is not equal to itself.
        moved = reading.step != before.step or repr(_position(reading)) != repr(_position(before))
        if moved:
            # Progress clears an error, unless the error is in the lead log itself. A progress bar
            # is drawn once more as a run exits, and only that log's reader can tell this from
            # progress.
            self._error_is_active &= final or self._logs.lead_has_error
            yield ProgressEvent(
                **head,
                step=reading.step,
                total_steps=reading.total_steps,
                within_epoch=reading.within_epoch,
                epoch=reading.epoch,
                loss=reading.loss,
                bad_losses=reading.bad_losses,
                loss_printed_as_zero=reading.loss_printed_as_zero,
            )
        if not moved and not head["historic"]:
            yield OutputEvent(
                **head, working=reading.side_work > before.side_work and not reading.error
            )
        # If progress and errors are in different files, no single log's reader sees a recovery, so
        # it is tracked here. An error that outlasts progress is reported again.
        error = as_error(reading.error)
        if error and (reading.error != self._reported_error or (moved and self._error_is_active)):
            self._error_is_active = True
            # An error is never historic, because log readers report none from existing content.
            yield ErrorEvent(**EventHeader(**{**head, "historic": False}), error=error)
        self._reported_error = reading.error
        self._recent.note(reading, head["time"], moved=moved and not final)
        if head["historic"]:
            return
        if (cleared := reading.recovery) and cleared != before.recovery:
            self._cleared_errors.note_cleared(cleared.error, head["time"], cleared.interrupted)
        elif error_was_active and reading.error and not self._error_is_active:
            self._cleared_errors.note_cleared(reading.error, head["time"])
        if moved:
            self._progress_times.append(head["time"])
            self._cleared_errors.note_progress(head["time"])

    def _checkpoint_events(
        self, source: RunSource, head: EventHeader, shared: OtherRunsFiles
    ) -> Iterator[Event]:
        """Scan for checkpoints, and yield events for those that changed and for free disk space."""
        before = self.checkpoints
        self.checkpoints = self._folders.scan(source, self.step, shared)
        if not self.checkpoints:
            return
        reported = {checkpoint.path: _state(checkpoint) for checkpoint in before}
        for checkpoint in self.checkpoints:
            if reported.get(checkpoint.path) == _state(checkpoint):
                continue
            # An older checkpoint re-enters the list when a newer one is deleted. It is reported as
            # historic, as is a checkpoint from before the run.
            is_old = checkpoint.written < max([source.started, *(c.written for c in before[-1:])])
            historic = head["historic"] or (is_old and checkpoint.path not in reported)
            with self._failures.attempt(_ONE_CHECKPOINT):
                yield _checkpoint_event(checkpoint, EventHeader(**{**head, "historic": historic}))
        yield from self._disk_events(head)

    def _settled_events(self, head: EventHeader, status: ExitStatus | None) -> Iterator[Event]:
        """Report as complete the ended run's checkpoints that only lacked a few quiet seconds."""
        for checkpoint in self.checkpoints:
            if checkpoint.settling and is_whole(checkpoint, self.checkpoints, self.reading, status):
                yield _checkpoint_event(replace(checkpoint, complete=True), head)

    def _disk_events(self, head: EventHeader) -> Iterator[Event]:
        """Yield the free space beside the newest checkpoint, if it has changed by over 2%."""
        folder = self.checkpoints[-1].path.parent
        free, reported = free_bytes(folder), self._reported_free_bytes
        if free is not None and (reported is None or abs(free - reported) > reported / 50):
            self._reported_free_bytes = free
            yield DiskEvent(**head, path=printable(folder), free_bytes=free)

    def _refresh_view(self) -> None:
        folders, reading, failing = self._folders.known, self.reading, self._failures.lasting
        # Most polls change none of what the view is made from.
        inputs = (
            self._logs.summary,
            folders,
            self._folders.summary,
            [(each.path, each.layout) for each in self.checkpoints],
            reading.trainer,
            _position(reading) == _NO_POSITION,
            self._hooked,
            self._no_log_message,
        )
        if inputs == self._view_inputs and not failing:
            return
        self._view_inputs = None if failing else inputs
        logs = self._logs.names
        blind_spots = [*(f"{task} ({why})." for task, why in failing.items()), *self._logs.problems]
        if not logs:
            blind_spots.append(self._no_log_message)
        elif not blind_spots and _position(reading) == _NO_POSITION:
            blind_spots.append(NO_PROGRESS)
        if self._logs.in_doubt:
            blind_spots.append(IN_DOUBT)
        if not folders:
            blind_spots.append(NO_FOLDER)
        layouts = [each.layout for each in self.checkpoints]
        trainer = reading.trainer or (layouts[-1] if layouts else None)
        saves = tuple(each.path for each in self.checkpoints)
        files = RunFiles(
            logs=logs,
            guessed_logs=self._logs.guessed,
            output_dirs=tuple(folders),
            foreign_dirs=self._folders.foreign,
            claims=self._folders.claims,
            own_saves=None if self._folders.has_own_named_folder else saves,
            blind_spots=tuple(blind_spots),
            trainer="hook" if self._hooked else trainer,
            log_in_doubt=self._logs.in_doubt,
            failure_causes=tuple(failing.values()),
            progress_unread=_PROGRESS in failing or self._logs.lead_is_failing,
        )
        # An equal object is not stored, so that callers' comparisons succeed quickly by identity.
        if files != self.view:
            self.view = files

    def _ended_event(
        self, source: RunSource, head: EventHeader, status: ExitStatus | None, catches_sigterm: bool
    ) -> RunEndedEvent:
        folders = self._folders
        # Final metrics in the working folder count only if no other run can have written them.
        private_dirs = () if source.in_job or folders.is_contested else folders.claims
        final_metrics = None
        with self._failures.attempt(_FINAL_METRICS):
            final_metrics = read_final_metrics(
                [*folders.unshared, *private_dirs], source.started, folders.foreign
            )
        seen = Evidence(
            self.reading,
            error=self.reading.error if self._error_is_active else None,
            cleared=self._cleared_errors.fatal(head["time"]),
            stop=self._recent.stop,
            message=self._recent.message,
            checkpoints=[each for each in self.checkpoints if each.written >= source.started],
            has_final_metrics=final_metrics is not None,
            catches_sigterm=catches_sigterm,
        )
        metrics = final_metrics or dict(self.reading.metrics)
        return ended_event(seen, status, head["node"], head["run"], head["time"], metrics)


def _checkpoint_event(checkpoint: Checkpoint, head: EventHeader) -> CheckpointEvent:
    return CheckpointEvent(
        **head,
        path=printable(checkpoint.path),
        step=checkpoint.step,
        total_steps=checkpoint.total_steps,
        size_bytes=checkpoint.size_bytes,
        complete=checkpoint.complete,
        age_s=max(0, time.time() - checkpoint.written),
    )


def _new_epochs(before: Reading, after: Reading) -> list[tuple[float, float]]:
    """Return the (epoch, seconds) pairs that have been added since the previous reading."""
    if after.epoch_times is before.epoch_times:
        return []
    last = before.epoch_times[-1][0] if before.epoch_times else None
    # There is no earlier epoch to compare with, or the epoch count has restarted.
    if last is None or not after.epoch_times or after.epoch_times[-1][0] < last:
        return [each for each in after.epoch_times if each not in before.epoch_times]
    return [each for each in after.epoch_times if each[0] > last]


def _position(reading: Reading) -> tuple[object, ...]:
    return reading.step, reading.total_steps, reading.epoch, reading.loss, reading.bad_losses


_NO_POSITION = _position(Reading())


def _state(checkpoint: Checkpoint) -> tuple[int, float, bool]:
    return checkpoint.size_bytes, checkpoint.written, checkpoint.complete
