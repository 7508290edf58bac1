"""Reading one run's files into events. Call it in a `Lane` that has the owner's rights."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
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
    RunError,
)
from collectors.host.files import printable
from collectors.host.masking import mask
from collectors.logs.reading import Fault, Reading
from collectors.runs.afar import FileSubject
from collectors.runs.clues import Subject
from collectors.runs.folders import OutputFolders
from collectors.runs.locate import ProcessSubject
from collectors.runs.logset import LogSet
from collectors.runs.outcome import Setbacks, outcome_of
from collectors.runs.view import Shared, View

_LONGEST_SEARCH_GAP_S = 60.0
_TAIL_LINES = 25
_NO_LOG = (
    "No log can be read, so it is judged by its GPUs and files. Send its output to a file "
    "(`> train.log 2>&1`, or `2>&1 | tee train.log`), or start it with GPUWARD_LOG set."
)
_NO_NAMED_LOG = (
    "{setting} names `{name}`, but no such file has been written that can be read, so it is "
    "judged by its GPUs and files. Check the name."
)
_MOST_NAME_CHARS = 200
_NO_PROGRESS = (
    "Its log shows no step or epoch yet. If it should, run Python with `-u`, or check the log "
    "with `gpuward inspect`."
)
_IN_DOUBT = (
    "Its log could be another job's, so no speed gate acts on it. Name the one file, not a glob."
)
_NO_FOLDER = (
    "No checkpoint of its own has been seen. If it saves outside its working folder, start it "
    "with GPUWARD_OUTPUT_DIR set."
)


class Head(TypedDict):
    time: float
    node: str
    run: str
    historic: bool


class RunWatcher:
    def __init__(self, node: str, patterns: Sequence[str] = ()) -> None:
        self.view = View()
        self.reading = Reading()
        self.checkpoints: list[Checkpoint] = []
        self._node = node
        self._logs, self._folders = LogSet(patterns), OutputFolders()
        self._attached_at: float | None = None
        self._searched_at = 0.0
        self._active_at = time.monotonic()
        self._told_error: Fault | None = None
        self._error_stands = self._hooked = self._training = False
        self._setbacks = Setbacks()
        self._no_log = _NO_LOG
        self._told_free: int | None = None
        self._last_lines: list[str] | None = None

    def poll(self, subject: Subject, now: float, shared: Shared | None = None) -> list[Event]:
        shared = shared or Shared()
        fresh = Head(time=now, node=self._node, run=subject.id, historic=False)
        historic = Head(**{**fresh, "historic": True})
        attaching = self._attached_at is None
        self._setbacks.note_poll(now)
        events = [*self._log_events(fresh)] if self._logs.poll() else []
        if self._search_is_due(now):
            self._search(subject, now)
        if self._logs.attach(shared.logs, shared.guessed_logs):
            events += self._log_events(historic)
        events += self._file_events(subject, historic if attaching else fresh, shared)
        if any(not isinstance(event, DiskEvent) for event in events):
            self._active_at = time.monotonic()
        return events

    @property
    def step(self) -> int | None:
        """Its latest, if that can be compared with a checkpoint's."""
        return None if self.reading.within_epoch else self.reading.step

    @property
    def quiet_s(self) -> float:
        """Since any of its files last changed."""
        return time.monotonic() - self._active_at

    def finish(self, subject: Subject, now: float) -> list[Event]:
        """The run's last words, and its end."""
        head = Head(time=now, node=self._node, run=subject.id, historic=False)
        if not self.view.logs:  # it may have come and gone between two searches
            self._search(subject, now)
        events = [*self._log_events(head)] if self._logs.poll() else []
        self._logs.poll(final=True)
        events += [*self._log_events(head, final=True), *self._file_events(subject, head, Shared())]
        self._last_lines = self._logs.tail(_TAIL_LINES)
        self._logs.close()
        return [*events, self._ending(subject, head)]

    def tail(self) -> list[str]:
        return self._logs.tail(_TAIL_LINES) if self._last_lines is None else self._last_lines

    def _search_is_due(self, now: float) -> bool:
        """Often while the run is new and its files are appearing; less so once it is training."""
        if self._attached_at is None:
            return True
        training = self.reading.shows_progress
        began, self._training = training and not self._training, training
        gap_s = (self._searched_at - self._attached_at) * (1 if training else 0.1)
        return began or now >= self._searched_at + min(gap_s, _LONGEST_SEARCH_GAP_S)

    def _search(self, subject: Subject, now: float) -> None:
        self._attached_at, self._searched_at = self._attached_at or now, now
        clues = subject.clues(self._folders.known)
        self._logs.choose(clues.matches, subject, contested=clues.contested)
        self._logs.add(clues.logs, subject)
        self._hooked, self._no_log = clues.hooked, _no_log_hint(subject)
        self._folders.note(clues)

    def _log_events(self, head: Head, *, final: bool = False) -> Iterator[Event]:
        """`final`: unfinished lines now count whole, which is no sign that the run carried on."""
        before, now = self.reading, self._logs.reading
        self.reading, stood = now, self._error_stands
        for epoch, seconds in _new_epochs(before, now):
            yield EpochEvent(
                **head, epoch=epoch, seconds=seconds, own=self._logs.holds_only_this_run
            )
        # By their text, since NaN is not equal to itself.
        if moved := repr(_position(now)) != repr(_position(before)):
            # A bar is drawn once more on the way out, which its own log's reader knows.
            self._error_stands &= final or self._logs.lead_has_error
            yield ProgressEvent(
                **head,
                step=now.step,
                total_steps=now.total_steps,
                within_epoch=now.within_epoch,
                epoch=now.epoch,
                loss=now.loss,
                bad_losses=now.bad_losses,
            )
        if not moved and not head["historic"]:
            yield OutputEvent(**head, working=now.side_work > before.side_work and not now.error)
        # With progress in one file and errors in another, only this sees that it carried on.
        error = _as_error(now.error)
        if error and (now.error != self._told_error or (moved and self._error_stands)):
            self._error_stands = True
            # The reader gives none from history.
            yield ErrorEvent(**Head(**{**head, "historic": False}), error=error)
        self._told_error = now.error
        if head["historic"]:
            return
        if (cleared := now.recovery) and cleared != before.recovery:
            self._setbacks.note_cleared(cleared.error, head["time"], cleared.interrupted)
        elif stood and now.error and not self._error_stands:
            self._setbacks.note_cleared(now.error, head["time"])
        if moved:
            self._setbacks.note_progress(head["time"])

    def _file_events(self, subject: Subject, head: Head, shared: Shared) -> Iterator[Event]:
        before, self.checkpoints = self.checkpoints, self._folders.scan(subject, self.step, shared)
        self._refresh_view()
        told = {each.path: _state(each) for each in before}
        for each in self.checkpoints:
            if told.get(each.path) == _state(each):
                continue
            # An older one comes back into the list when a newer one is deleted.
            old = each.written < max([subject.started, *(c.written for c in before[-1:])])
            yield CheckpointEvent(
                **Head(**{**head, "historic": head["historic"] or (old and each.path not in told)}),
                path=printable(each.path),
                step=each.step,
                total_steps=each.total_steps,
                size_bytes=each.size_bytes,
                complete=each.complete,
                age_s=max(0, time.time() - each.written),
            )
        yield from self._disk_events(head)

    def _disk_events(self, head: Head) -> Iterator[Event]:
        if not self.checkpoints:
            return
        folder = self.checkpoints[-1].path.parent
        free, told = free_bytes(folder), self._told_free
        if free is not None and (told is None or abs(free - told) > told / 50):
            self._told_free = free
            yield DiskEvent(**head, path=printable(folder), free_bytes=free)

    def _refresh_view(self) -> None:
        logs, folders, reading = self._logs.names, self._folders.known, self.reading
        blind_spots = self._logs.problems
        if not logs:
            blind_spots.append(self._no_log)
        elif not blind_spots and _position(reading) == _NO_POSITION:
            blind_spots.append(_NO_PROGRESS)
        blind_spots += [_IN_DOUBT] * self._logs.in_doubt
        blind_spots += [_NO_FOLDER] * (not folders)
        layouts = [each.layout for each in self.checkpoints]
        trainer = reading.trainer or (layouts[-1] if layouts else None)
        saves = tuple(each.path for each in self.checkpoints)
        view = View(
            logs=logs,
            guessed_logs=self._logs.guessed,
            output_dirs=tuple(folders),
            foreign_dirs=self._folders.foreign,
            claims=self._folders.claims,
            own_saves=None if self._folders.trusts_its_name else saves,
            blind_spots=tuple(blind_spots),
            trainer="hook" if self._hooked else trainer,
            log_in_doubt=self._logs.in_doubt,
        )
        if view != self.view:  # to its readers, the same object is quickly seen to be no news
            self.view = view

    def _ending(self, subject: Subject, head: Head) -> RunEndedEvent:
        folders = self._folders
        alone = () if subject.in_job or folders.is_crowded else folders.claims
        final = read_final_metrics([*folders.unshared, *alone], subject.started, folders.foreign)
        ours = [each for each in self.checkpoints if each.written >= subject.started]
        error = _as_error(self.reading.error) if self._error_stands else None
        outcome = outcome_of(self.reading, error, ours, has_final_metrics=final is not None)
        if outcome == "unknown" and (fatal := self._setbacks.fatal(head["time"])):
            reading = replace(self.reading, interrupted=fatal.interrupted)
            error = _as_error(fatal.error)
            outcome = outcome_of(reading, error, ours, has_final_metrics=False)
        return RunEndedEvent(
            **head,
            outcome=outcome,
            error=error if outcome == "failed" else None,
            metrics=final or dict(self.reading.metrics),
        )


def _no_log_hint(subject: Subject) -> str:
    if isinstance(subject, ProcessSubject) and (name := subject.run.variable("LOG")):
        setting = "GPUWARD_LOG"
    elif isinstance(subject, FileSubject) and subject.hints.log:
        setting, name = "Its log setting", str(subject.hints.log)
    else:
        return _NO_LOG
    shown = mask(printable(Path(name)))[-_MOST_NAME_CHARS:]
    return _NO_NAMED_LOG.format(setting=setting, name=shown)


def _as_error(fault: Fault | None) -> RunError | None:
    return None if fault is None else RunError(kind=fault.kind, text=fault.text)


def _new_epochs(before: Reading, now: Reading) -> list[tuple[float, float]]:
    last = before.epoch_times[-1][0] if before.epoch_times else None
    if last is None or not now.epoch_times or now.epoch_times[-1][0] < last:  # it began again
        return [each for each in now.epoch_times if each not in before.epoch_times]
    return [each for each in now.epoch_times if each[0] > last]


def _position(reading: Reading) -> tuple[object, ...]:
    return reading.step, reading.total_steps, reading.epoch, reading.loss, reading.bad_losses


_NO_POSITION = _position(Reading())


def _state(checkpoint: Checkpoint) -> tuple[int, float, bool]:
    return checkpoint.size_bytes, checkpoint.written, checkpoint.complete
