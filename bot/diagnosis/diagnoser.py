"""Compares a run's ranks when its alert is announced, and adds the result to the alert."""

import asyncio
import logging
import time

from bot.alerts.alert import Alert, AlertChange
from bot.bus import Bus
from bot.delivery.outbox import NotDeliveredError, Receiver
from bot.diagnosis.survey import is_stalled, parts_with_processes, survey_ranks
from bot.diagnosis.suspects import diagnose
from bot.engine import Change
from bot.state.run import Run
from bot.store.messages import Message, Posted

log = logging.getLogger(__name__)

_HOLD_S = 5.0  # how long an alert's first post may wait for its diagnosis
_LOOK_EVERY_S = 0.1  # how often the outbox tries a message that is held
_MAX_RUNS_AT_ONCE = 8  # while this many runs are being diagnosed, a new alert gets no diagnosis
_RETRY_AFTER_S = 15.0


class Diagnoser:
    """Diagnoses each new alert of a rule that `compares_ranks`, once its message is stored."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._waiting: asyncio.Queue[tuple[Alert, Run]] = asyncio.Queue()
        self._active: set[str] = set()  # the ids of the alerts that are queued or being diagnosed
        self._held_until: dict[str, float] = {}  # by the key of a message, on the monotonic clock

    def observe(self, change: Change) -> None:
        """Queue the alert that `change` is about, if it needs a diagnosis."""
        if not isinstance(change, AlertChange):
            return
        alert = change.alert
        if alert.diagnosis or alert.id in self._active:
            return
        # A muted alert has no message yet. A storm has one cause, which is seldom a rank.
        if alert.message is None or alert.storm or len(self._active) >= _MAX_RUNS_AT_ONCE:
            return
        run = self._bus.engine.cluster.runs.get(alert.subject.run or "")
        if run is None or not is_stalled(alert, run, self._bus.engine.now):
            return
        if any(part.node in self._bus.collectors for part in parts_with_processes(run)):
            self._active.add(alert.id)
            self._waiting.put_nowait((alert, run))
            message = self._bus.store.messages.get(alert.message)
            if message and message.posted is None:
                self._held_until[alert.message] = time.monotonic() + _HOLD_S

    def is_held(self, key: str) -> bool:
        """Whether the first post of the message with this key is waiting for a diagnosis."""
        return time.monotonic() < self._held_until.get(key, 0)

    async def run(self) -> None:
        """Diagnose the queued alerts, until cancelled."""
        try:
            async with asyncio.TaskGroup() as group:
                while True:
                    group.create_task(self._diagnose(*await self._waiting.get()))
        finally:
            self._held_until.clear()  # a bot that is stopping delivers what it has

    async def _diagnose(self, alert: Alert, run: Run) -> None:
        advances = run.rhythm.advances
        try:
            await self._attempt(alert, run, advances)
            if alert.diagnosis and not alert.diagnosis.complete:
                await asyncio.sleep(_RETRY_AFTER_S)  # a node may have been reconnecting, or busy
                await self._attempt(alert, run, advances)
        except Exception:
            log.exception("Could not compare the ranks of %s. Its alert is not affected.", run.id)
        finally:
            self._active.discard(alert.id)

    async def _attempt(self, alert: Alert, run: Run, advances: int) -> None:
        def is_still_stalled() -> bool:
            return alert.state == "firing" and run.rhythm.advances == advances

        bus, key = self._bus, alert.message or ""
        try:
            if not is_still_stalled():
                return
            survey = await survey_ranks(run, bus.ask, bus.clock, for_log=False)
            if is_still_stalled():  # the ranks of a run that is moving differ by chance
                reply = not self.is_held(key)
                bus.commit(bus.engine.note_diagnosis(alert, diagnose(survey), reply=reply))
        finally:
            self._held_until.pop(key, None)


class HoldingReceiver:
    """A receiver that delays an alert's first post for a moment, so that it names the suspect."""

    def __init__(self, receiver: Receiver, diagnoser: Diagnoser) -> None:
        self._receiver, self._diagnoser = receiver, diagnoser

    async def deliver(self, message: Message, thread: Posted | None) -> Posted:
        if self._diagnoser.is_held(message.notice.copy_of or message.notice.key):
            raise NotDeliveredError("Its ranks are being compared.", _LOOK_EVERY_S)
        return await self._receiver.deliver(message, thread)
