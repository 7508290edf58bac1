"""The runs being followed. Each is read by itself, so one blocked file delays no other run."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from collectors.events import Event, OnSigterm, RunEndedEvent, RunEvent
from collectors.host.files import printable
from collectors.host.lanes import Lane
from collectors.runs.clues import Subject
from collectors.runs.local import LocalRun
from collectors.runs.locate import ProcessSubject
from collectors.runs.view import Shared, View
from collectors.runs.watcher import RunWatcher

log = logging.getLogger(__name__)

Send = Callable[[Iterable[Event]], Awaitable[None]]

_RESEND_RUN_S = 60.0
_LAST_READ_S = 30.0
_KEPT_ENDED = 50
_OUT_OF_REACH = View(
    blind_spots=("Its files are another user's: run gpuward as root to see them.",)
)


@dataclass
class Followed:
    subject: Subject
    watcher: RunWatcher
    lane: Lane
    reading: asyncio.Task[None] | None = None
    described: RunEvent | None = None
    described_from: tuple[Subject, View] | None = None
    ended: bool = False
    complained: bool = False

    @property
    def local(self) -> LocalRun | None:
        return self.subject.run if isinstance(self.subject, ProcessSubject) else None

    @property
    def view(self) -> View:
        return self.watcher.view if self.subject.owner.within_reach else _OUT_OF_REACH

    def abandon(self) -> None:
        self.ended = True
        if self.reading:
            self.reading.cancel()


class FollowedRuns:
    def __init__(
        self, node: str, patterns: Sequence[str], send: Send, now: Callable[[], float]
    ) -> None:
        self.live: dict[str, Followed] = {}  # until its end has been published
        self._ended: dict[str, Followed] = {}  # for their last lines, and their cancels
        self._views: list[tuple[str, View]] = []
        self._shared: dict[str, Shared] = {}
        self._node, self._patterns, self._send, self._now = node, patterns, send, now

    def get(self, run_id: str) -> Followed | None:
        return self.live.get(run_id) or self._ended.get(run_id)

    def update(self, runs: Mapping[str, Subject]) -> list[RunEvent]:
        """Take the latest census. Returns the descriptions that are due."""
        for key, run in runs.items():
            known = self.live.get(key)
            # Its lane keeps the rights that it began with, so an exec can never gain it any.
            if known and not known.ended and known.subject.owner.uid == 0 != run.owner.uid:
                known.abandon()  # what root could open is not for its new owner to see
                known = None
            if known is None:
                watcher = RunWatcher(self._node, self._patterns)
                self.live[key] = Followed(run, watcher, Lane(run.owner))
            self.live[key].subject = run
        for key, followed in self.live.items():
            if key not in runs and not followed.ended:
                followed.ended = True
                followed.reading = asyncio.create_task(self._finish(followed))
        return [event for key in runs for event in self._describe(self.live[key])]

    def start_reads(self, *, only_new: bool = False) -> None:
        due = [
            each
            for each in self.live.values()
            if each.reading is None or (not only_new and not each.ended and each.reading.done())
        ]
        if due:
            self._note_views()
        for followed in due:
            followed.reading = asyncio.create_task(self._read(followed))

    async def read(self, followed: Followed, others_dirs: Sequence[Path] = ()) -> None:
        """Now, out of turn. `others_dirs` are where runs on other nodes save."""
        if followed.ended and followed.reading:
            await asyncio.wait([followed.reading])  # its last read may still be under way
            return
        self._note_views()
        await self._read(followed, others_dirs)

    def _note_views(self) -> None:
        """What each run shares is worked out anew only when some run's files have changed."""
        live = (each for each in self.live.values() if not each.ended)
        views = [(_whole_run(each.subject), each.view) for each in live]
        if views != self._views:
            self._views, self._shared = views, {}

    def _shared_with(self, subject: Subject) -> Shared:
        if (run := _whole_run(subject)) not in self._shared:
            self._shared[run] = Shared.of([view for other, view in self._views if other != run])
        return self._shared[run]

    async def _read(self, followed: Followed, others_dirs: Sequence[Path] = ()) -> None:
        shared = self._shared_with(followed.subject)
        if others_dirs:
            shared = replace(shared, folders={*shared.folders, *others_dirs})

        def poll() -> list[Event]:
            subject = followed.subject
            return [] if followed.ended else followed.watcher.poll(subject, self._now(), shared)

        if not followed.subject.owner.within_reach:
            return
        try:
            events = await followed.lane.run(poll)
        except Exception:
            if not followed.complained:
                log.exception("Could not read the files of run %s.", followed.subject.id)
            followed.complained = True
        else:
            await self._send([*self._describe(followed), *events])

    def close(self) -> None:
        for followed in self.live.values():
            followed.abandon()

    async def _finish(self, followed: Followed) -> None:
        run, watcher = followed.subject, followed.watcher
        events: list[Event] = []
        if run.owner.within_reach:
            with suppress(Exception):  # whatever its files do, the run has ended
                async with asyncio.timeout(_LAST_READ_S):
                    events = await followed.lane.run(lambda: watcher.finish(run, self._now()))
        await self._send(events or [RunEndedEvent(time=self._now(), node=self._node, run=run.id)])
        self._ended[run.id] = self.live.pop(run.id)
        if len(self._ended) > _KEPT_ENDED:
            del self._ended[next(iter(self._ended))]

    def _describe(self, followed: Followed) -> list[RunEvent]:
        """The run's description, if it has changed or may have been lost."""
        subject, view, before = followed.subject, followed.view, followed.described
        recent = before if before and self._now() - before.time < _RESEND_RUN_S else None
        if recent and followed.described_from == (subject, view):
            return []
        followed.described_from = (subject, view)
        about = subject.describe(self._node, self._now())
        seen = {
            "logs": list(view.logs.values()),
            "output_dirs": [printable(folder) for folder in view.output_dirs],
            "blind_spots": [*about.blind_spots, *view.blind_spots],
            "log_in_doubt": view.log_in_doubt,
            "on_sigterm": _on_sigterm(about.on_sigterm, view.trainer),
        }
        event = about.model_copy(update=seen)
        if recent and event.model_copy(update={"time": recent.time}) == recent:
            return []
        followed.described = event
        return [] if followed.ended else [event]


def _whole_run(subject: Subject) -> str:
    """Parts of one run share their files by design."""
    return subject.group or subject.id


def _on_sigterm(by_its_signals: OnSigterm, trainer: str | None) -> OnSigterm:
    """What catching SIGTERM means depends on the trainer."""
    if by_its_signals == "unknown" and trainer in ("huggingface", "hook"):
        return "saves"  # these catch the signal only in order to save
    if by_its_signals == "unknown" and trainer == "lightning":
        return "saves_nothing"
    return by_its_signals
