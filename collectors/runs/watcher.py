"""Reading one run's files into events. Call it in a `Lane` that has the owner's rights."""

import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from collectors.checkpoints.scan import Checkpoint, CheckpointScanner
from collectors.events import (
    CheckpointEvent,
    EpochEvent,
    Event,
    OutputEvent,
    ProgressEvent,
    RunEndedEvent,
)
from collectors.host.files import printable
from collectors.logs.follow import Follower, follow
from collectors.logs.reading import Reading
from collectors.runs.local import LocalRun
from collectors.runs.locate import FileId, find_logs, find_output_dirs

_SEARCH_EVERY_S = 60.0


class Head(TypedDict):
    time: float
    node: str
    run: str
    historic: bool


@dataclass(frozen=True)
class View:
    """What can be seen of a run. It is replaced whole, so other threads may read it."""

    logs: dict[FileId, str] = field(default_factory=dict)
    output_dirs: tuple[Path, ...] = ()
    blind_spots: tuple[str, ...] = ()


class RunWatcher:
    def __init__(self, node: str) -> None:
        self.view = View()
        self._node = node
        self._followers: dict[FileId, Follower] = {}
        self._scanner = CheckpointScanner()
        self._reported: dict[Path, Checkpoint] = {}
        self._reading = Reading()
        self._attached = False
        self._search_at = 0.0

    def poll(self, run: LocalRun, now: float, contested: Collection[FileId] = ()) -> list[Event]:
        """`contested` logs are written by other runs too, so their steps are nobody's."""
        head = Head(time=now, node=self._node, run=run.id, historic=not self._attached)
        self._attached = True
        if not self.view.logs or time.monotonic() >= self._search_at:
            self._search(run)
        return [*self._log_events(head, contested), *self._checkpoint_events(head)]

    def finish(self, run: LocalRun, now: float) -> list[Event]:
        """The run's last words, and its end."""
        head = Head(time=now, node=self._node, run=run.id, historic=False)
        events = [*self._log_events(head, ()), *self._checkpoint_events(head)]
        for follower in self._followers.values():
            follower.close()
        done = self._reading.step is not None and self._reading.step == self._reading.total_steps
        return [*events, RunEndedEvent(**head, outcome="finished" if done else "unknown")]

    def _search(self, run: LocalRun) -> None:
        self._search_at = time.monotonic() + _SEARCH_EVERY_S
        logs = dict(self.view.logs)
        for log in find_logs(run):
            with suppress(OSError):
                if log.id not in logs:
                    earlier = log.written < run.started - 1  # an earlier run's lines
                    self._followers[log.id] = follow(Path(log.path), skip_existing=earlier)
                    logs[log.id] = log.name
        folders = self.view.output_dirs or tuple(find_output_dirs(run))
        blind_spots = [
            *["No log file: send its output to a file, or through tee."] * (not logs),
            *["No output folder: start it with GPUWARD_OUTPUT_DIR set."] * (not folders),
        ]
        self.view = View(logs, folders, tuple(blind_spots))

    def _log_events(self, head: Head, contested: Collection[FileId]) -> Iterator[Event]:
        followers = [each for key, each in self._followers.items() if key not in contested]
        if not sum(follower.poll() for follower in followers):
            return
        readings = [follower.reading() for follower in followers]
        counted = next((each for each in readings if each.step is not None), readings[0])
        before, self._reading = (
            self._reading,
            Reading(
                step=counted.step,
                total_steps=counted.total_steps,
                epoch=next((each.epoch for each in readings if each.epoch is not None), None),
                loss=next((each.loss for each in readings if each.loss is not None), None),
                epoch_times=next((each.epoch_times for each in readings if each.epoch_times), ()),
            ),
        )
        now = self._reading
        if repr(now) == repr(before):  # NaN is not equal to itself
            yield OutputEvent(**head)
            return
        for epoch, seconds in now.epoch_times:
            if (epoch, seconds) not in before.epoch_times:
                yield EpochEvent(**head, epoch=epoch, seconds=seconds)
        yield ProgressEvent(
            **head, step=now.step, total_steps=now.total_steps, epoch=now.epoch, loss=now.loss
        )

    def _checkpoint_events(self, head: Head) -> Iterator[Event]:
        found = self._scanner.scan(self.view.output_dirs)
        for each in found:
            if self._reported.get(each.path) != each:
                yield CheckpointEvent(
                    **head,
                    path=printable(each.path),
                    step=each.step,
                    size_bytes=each.size_bytes,
                    complete=each.complete,
                    age_s=max(0, time.time() - each.written),
                )
        self._reported = {each.path: each for each in found}
