"""The bot's main loop: feeds queued events to the engine, then stores and acts on the changes."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain

from bot.cancel.record import Dispatch
from bot.clock import Clock
from bot.engine import Change, Engine
from bot.ingest.masking import masked, masked_answer
from bot.ingest.registry import CollectorRegistry
from bot.state.node import Node
from bot.state.run import Run
from bot.state.status_cache import note_statuses
from bot.store.recording import Recorder
from bot.store.records import Store
from bot.store.snapshots import Snapshots
from collectors.events import Event
from collectors.link.base import Ask
from collectors.requests import Answer, Request

log = logging.getLogger(__name__)

_QUEUE_LENGTH = 10_000  # each publisher may exceed this by one event
_BATCH = 1000  # events per turn of the loop
_TICK_S = 0.25
# One poll of a node arrives as several messages. Waiting for them all evaluates the rules once.
_GATHER_S = 0.05
_MAX_UNSTORED = 10_000  # changes held in memory while the store fails
_RETRY_S = 1.0
# Once more requests than this are in flight, their answers are stored together, `_TICK_S` apart,
# until the last has come. Otherwise a wide run's cancel would take a transaction for each node.
_MANY_REQUESTS = 32
# A longer gap between two turns means that the bot was suspended or blocked.
_DOWNTIME_AFTER_S = 5.0


class Bus:
    """Connects the engine to the event queue, the store, the outbox and the collectors.

    Listeners use it as an `EventSink`, and commands as a `CommandContext`.
    """

    def __init__(
        self, engine: Engine, store: Store, clock: Clock, recorder: Recorder | None = None
    ) -> None:
        self.engine, self.store, self.clock = engine, store, clock
        self._registry = CollectorRegistry(engine.cluster, clock)
        self.collectors = self._registry.connected
        self.observers: list[Callable[[Change], None]] = []  # called with each stored change
        # Called with each turn's events and changes, once the engine has evaluated the rules.
        self.turn_observers: list[Callable[[Sequence[Event], Sequence[Change]], None]] = []
        self.has_notices = asyncio.Event()  # wakes the outbox
        self._recorder = recorder
        self._queue: asyncio.Queue[Event] = asyncio.Queue()
        self._has_room = asyncio.Event()
        self._unstored: list[Change] = []
        self._store_failed = False
        self._dispatch_tasks: set[asyncio.Task[None]] = set()
        self._answered: list[Change] = []  # from answers that the engine has, and the store has not
        self._answers_due_at = 0.0
        self._in_flight, self._gathers_answers = 0, False

    @property
    def store_failed(self) -> bool:
        """Whether the latest write to the store failed."""
        return self._store_failed

    async def publish(self, event: Event) -> None:
        """Queue an event for the engine, and then wait while the queue is full.

        Waiting first, as `Queue.put` does, lets the same publishers take all the room each time.
        The others would not be heard for minutes, and their nodes would be reported as down.
        """
        self._queue.put_nowait(masked(event))
        if self._queue.qsize() >= _QUEUE_LENGTH:
            self._has_room.clear()
            await self._has_room.wait()

    def attach(self, node: str, ask: Ask | None) -> None:
        self._registry.attach(node, ask)

    def detach(self, node: str) -> None:
        self._registry.detach(node)

    def has_collector(self, node: str) -> bool:
        return self._registry.has_collector(node)

    def refusal_reason(self, node: str) -> str | None:
        return self._registry.refusal_reason(node)

    async def ask(self, node: str, request: Request) -> Answer:
        return masked_answer(await self._registry.ask(node, request))

    async def run(self) -> None:
        """Run until cancelled. Then apply the events still queued, and store everything."""
        snapshots = Snapshots(self.store, self.engine.cluster, self.clock())
        try:
            while True:
                # While the store fails, stop taking events so that no alert is lost. Collectors
                # keep their events in their backlogs meanwhile.
                while len(self._unstored) >= _MAX_UNSTORED:
                    await asyncio.sleep(_RETRY_S)
                    self.commit(())
                events = []
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TICK_S):
                        events.append(await self._queue.get())
                self._turn([*events, *self._take_queued(_BATCH)])
                if self.clock() >= snapshots.due_at:
                    self._snapshot(snapshots.store_part)
                # Always yield to the event loop, so that a full queue does not starve commands.
                await asyncio.sleep(_GATHER_S if events and self._queue.empty() else 0)
        finally:
            self._answers_due_at = 0.0
            self._turn(self._take_queued(self._queue.qsize()))
            self._snapshot(snapshots.store_all)

    def commit(self, changes: Iterable[Change]) -> None:
        """Store the changes in one transaction, and only then deliver and dispatch them.

        If the store fails, the changes are kept, and the next call tries them again.
        """
        answered, self._answered = self._answered, []
        self._unstored += self.engine.route(chain(answered, changes))
        if not self._unstored:
            return
        changed = {change.name for change in self._unstored if isinstance(change, Node)}
        for run in (change for change in self._unstored if isinstance(change, Run)):
            if run.ended_at is not None:
                changed.update(run.nodes)
        note_statuses(self.engine.cluster, changed, self.engine.now)
        try:
            self.store.commit(self._unstored, self.engine.cluster, self.clock())
        except Exception as error:
            self._note_store_failure(error)
            return
        stored, self._unstored, self._store_failed = self._unstored, [], False
        self.has_notices.set()
        for change in stored:
            for observe in self.observers:
                observe(change)
            if isinstance(change, Dispatch):
                self._in_flight += 1
                self._gathers_answers |= self._in_flight > _MANY_REQUESTS
                task = asyncio.create_task(self._dispatch(change))
                self._dispatch_tasks.add(task)
                task.add_done_callback(self._dispatch_tasks.discard)

    def _take_queued(self, limit: int) -> list[Event]:
        events = [self._queue.get_nowait() for _ in range(min(limit, self._queue.qsize()))]
        if self._queue.qsize() < _QUEUE_LENGTH:
            self._has_room.set()
        return events

    def _turn(self, events: list[Event]) -> None:
        """One turn of the loop: apply the events, tick the engine, and commit the changes."""
        now = self.clock()
        if now - self.engine.now > _DOWNTIME_AFTER_S:
            self.engine.discount_downtime(now - self.engine.now)
        self.engine.now = now
        if self._recorder and events:
            self._recorder.write(events)
        changes: list[Change] = []
        for event in events:
            try:
                changes += self.engine.apply(event)
            except Exception:
                log.exception("Skipped a %s event from %s.", event.type, event.node)
        changes += self.engine.tick(now)
        note_statuses(self.engine.cluster, {event.node for event in events}, now)
        for observe in self.turn_observers:
            observe(events, changes)
        if changes or not self._answered or now >= self._answers_due_at:
            self.commit(changes)

    async def _dispatch(self, dispatch: Dispatch) -> None:
        try:
            answer = await self.ask(dispatch.node, dispatch.request)
        finally:
            self._in_flight -= 1
        now = self.clock()
        if not self._answered:
            self._answers_due_at = now + _TICK_S
        self._answered += self.engine.cancels.note_answer(answer, now)
        if not (self._gathers_answers and self._in_flight):
            self._gathers_answers = False
            self.commit(())

    def _snapshot(self, write: Callable[[float], None]) -> None:
        if self._unstored or self._answered:
            # A run could be stored as ended without its notice, which a restart would then lose.
            return
        try:
            write(self.clock())
        except Exception as error:
            self._note_store_failure(error)
        else:
            self._store_failed = False

    def _note_store_failure(self, error: Exception) -> None:
        if not self._store_failed:
            log.error("Cannot write to the state folder (%s). Alerts wait until it works.", error)
        self._store_failed = True
