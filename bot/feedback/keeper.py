"""Writes alerts' events and answers to the folder of cases, in a thread of its own."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice

from bot.alerts.alert import AlertChange
from bot.engine import Change, Engine
from bot.feedback.capture import Capture, compressed
from bot.feedback.captures import Captures
from bot.feedback.folder import Answer, CaseFolder, answer_of, case_name
from bot.feedback.lines import settings_line
from collectors.common.units import DAY, HOUR, MIB, MINUTE
from collectors.events import Event

log = logging.getLogger(__name__)

_CHECK_EVERY_S = 0.5
_WRITE_EVERY_S = 30.0  # for an alert that has not changed
_WRITTEN_AT_ONCE = 200
_PRUNE_EVERY_S = MINUTE
# "This is normal" resolves an alert while its breach goes on. Other settings might fire later in
# that breach, so the run is followed for this much longer.
_AFTER_NORMAL_S = HOUR
_MAX_CASE_S = DAY
_MAX_CASE_BYTES = 16 * MIB


@dataclass
class _Write:
    """Events on their way to one case's file."""

    alert: str
    name: str
    data: bytes
    is_first: bool
    done: bool = False


class CaseKeeper:
    """Makes a case of each alert that asks for feedback. A failure here costs no alert."""

    def __init__(self, engine: Engine) -> None:
        config = engine.config
        self._engine, self.captures = engine, Captures(engine)
        self._folder = CaseFolder(config.server.state_dir, config.history.keep)
        self._settings = compressed(settings_line(config))
        self._answers: dict[str, Answer] = {}  # not yet written, by the case's name
        self._thread = ThreadPoolExecutor(1, "feedback")
        self._prune_at = 0.0
        self._has_logged_bug = self._disk_failed = False

    def observe_turn(self, events: Sequence[Event], changes: Sequence[Change]) -> None:
        fired = (c.alert for c in changes if isinstance(c, AlertChange) and c.what == "fired")
        try:
            self.captures.note_turn(events, (alert for alert in fired if alert.asks_feedback))
        except Exception:
            if not self._has_logged_bug:
                log.exception("Keeping an alert's events failed. Alerts are not affected.")
            self._has_logged_bug = True

    def observe(self, change: Change) -> None:
        """Have a changed alert's events, and its answer, written soon."""
        if isinstance(change, AlertChange):
            if capture := self.captures.of_alerts.get(change.alert.id):
                capture.write_at = 0.0
            if change.alert.feedback:
                self._answers[case_name(change.alert)] = answer_of(change.alert)

    async def run(self) -> None:
        """Write what is due, until cancelled."""
        while True:
            await self.write_due()
            await asyncio.sleep(_CHECK_EVERY_S)

    async def write_due(self) -> None:
        """Write the events that are due and the new answers, and now and then delete old cases."""
        now = self._engine.now
        if writes := self._take_writes(now, _WRITTEN_AT_ONCE):
            await self._in_thread(partial(self._write_events, writes))
            for write in writes:
                # Lines that follow a failed write could not be read, so the case ends there.
                if not write.done and (capture := self.captures.of_alerts.get(write.alert)):
                    self.captures.drop(capture)
        for name, answer in list(self._answers.items()):
            if not await self._in_thread(partial(self._folder.write_answer, name, answer)):
                break
            if self._answers[name] is answer:
                del self._answers[name]
        if now >= self._prune_at:
            self._prune_at = now + _PRUNE_EVERY_S
            self.captures.prune()
            await self._in_thread(self._folder.prune)

    def close(self) -> None:
        """Write all that is still in memory."""
        self._thread.shutdown()
        self._attempt(partial(self._write_events, self._take_writes(math.inf, None)))
        for name, answer in self._answers.items():
            self._attempt(partial(self._folder.write_answer, name, answer))

    def _take_writes(self, due_by: float, most: int | None) -> list[_Write]:
        """Take the lines that are due, and end the captures that are complete."""
        due = (each for each in self.captures.of_alerts.values() if each.write_at <= due_by)
        writes = []
        for capture in list(islice(due, most)):
            assert capture.alert
            if data := self.captures.take(capture):
                name = case_name(capture.alert)
                writes.append(_Write(capture.alert.id, name, data, not capture.on_disk))
            capture.on_disk, capture.write_at = True, self._engine.now + _WRITE_EVERY_S
            if self._is_complete(capture):
                self.captures.drop(capture)
        return writes

    def _is_complete(self, capture: Capture) -> bool:
        alert, now = capture.alert, self._engine.now
        assert alert and alert.fired_at is not None
        if now - alert.fired_at > _MAX_CASE_S or capture.total_bytes > _MAX_CASE_BYTES:
            return True
        if alert.resolved_at is None:
            return False
        if alert.called_normal and not self.captures.run_is_over(capture):
            return now - alert.resolved_at > _AFTER_NORMAL_S
        return True

    def _write_events(self, writes: list[_Write]) -> None:
        for write in writes:
            if write.is_first:
                self._folder.start_events(write.name, self._settings + write.data)
            write.done = write.is_first or self._folder.add_events(write.name, write.data)

    async def _in_thread(self, work: Callable[[], None]) -> bool:
        # It is shielded so that a bot which stops still writes the lines that it has taken.
        return await asyncio.shield(asyncio.wrap_future(self._thread.submit(self._attempt, work)))

    def _attempt(self, work: Callable[[], None]) -> bool:
        """Do some work on the folder, and return whether it succeeded. One failure is logged."""
        try:
            work()
        except OSError as error:
            if not self._disk_failed:
                log.warning(
                    "Cannot write to %s: %s. Until that is fixed, alerts' events are not kept.",
                    self._folder.path,
                    error.strerror,
                )
            self._disk_failed = True
            return False
        return True
