"""The bounded queue that feeds the engine, and the loop that carries out what it decides."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from bot.cancel.machine import REQUEST_LIFE_S
from bot.cancel.record import Dispatch
from bot.clock import Clock
from bot.engine import Change, Engine
from bot.state.admission import no_room_for
from bot.store.recording import Recorder
from bot.store.records import Store
from bot.store.snapshots import Snapshots
from collectors.events import Event
from collectors.link.base import Ask
from collectors.link.peer import bots_objection
from collectors.requests import Answer, Request

log = logging.getLogger(__name__)

_QUEUE_LENGTH = 10_000
_BATCH = 500
_TICK_S = 0.25
# A poll arrives in several messages. Letting them gather judges it once.
_GATHER_S = 0.05
_MOST_UNSTORED = 10_000
_RETRY_S = 1.0
_FROZEN_S = 5.0


class Bus:
    def __init__(
        self, engine: Engine, store: Store, clock: Clock, recorder: Recorder | None = None
    ) -> None:
        self.engine, self.clock = engine, clock
        self.collectors: dict[str, Ask] = {}  # by node
        self.observers: list[Callable[[Change], None]] = []
        self.has_notices = asyncio.Event()
        self.store, self._recorder = store, recorder
        self._queue: asyncio.Queue[Event] = asyncio.Queue(_QUEUE_LENGTH)
        self._unstored: list[Change] = []
        self._store_failed = False
        self._asking: set[asyncio.Task[None]] = set()

    @property
    def store_failed(self) -> bool:
        """Whether the state folder has refused a write, and has not worked since."""
        return self._store_failed

    async def publish(self, event: Event) -> None:
        """Waits while the queue is full."""
        await self._queue.put(event)

    def attach(self, node: str, ask: Ask | None) -> None:
        """From now on this node is a collector's; or, with nobody to ask, is read through ssh."""
        if node not in self.engine.cluster.site.ignore_nodes:
            self.engine.cluster.node(node, self.clock()).source = "collector" if ask else "ssh"
        if ask:
            self.collectors[node] = ask

    def detach(self, node: str) -> None:
        self.collectors.pop(node, None)

    def has_collector(self, node: str) -> bool:
        """Whether one is connected or ever was, so that nobody else may speak for the node."""
        known = self.engine.cluster.nodes.get(node)
        return node in self.collectors or (known is not None and known.source != "publisher")

    def objection_to(self, node: str) -> str | None:
        """Why a link may not give this name, which it does not hold, to a collector."""
        cluster = self.engine.cluster
        known = cluster.nodes.get(node)
        attached, source = node in self.collectors, known.source if known else None
        return bots_objection(node, attached=attached, source=source) or no_room_for(node, cluster)

    async def run(self) -> None:
        cluster = self.engine.cluster
        snapshots = Snapshots(self.store, cluster, self.clock())
        try:
            while True:
                # Rather than lose an alert, stop judging. Collectors keep their events meanwhile.
                while len(self._unstored) >= _MOST_UNSTORED:
                    await asyncio.sleep(_RETRY_S)
                    self.carry_out(())
                events = []
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TICK_S):
                        events.append(await self._queue.get())
                self._turn([*events, *self._waiting(_BATCH)])
                if self.clock() >= snapshots.due_at:
                    self._save(snapshots.store_part)
                # Even a full queue must not starve commands.
                await asyncio.sleep(_GATHER_S if events and self._queue.empty() else 0)
        finally:
            self._turn(self._waiting(_QUEUE_LENGTH))
            self._save(partial(self.store.snapshot, cluster))

    def _waiting(self, most: int) -> list[Event]:
        return [self._queue.get_nowait() for _ in range(min(most, self._queue.qsize()))]

    def _turn(self, events: list[Event]) -> None:
        now = self.clock()
        if now - self.engine.now > _FROZEN_S:
            self.engine.overlook(now - self.engine.now)
        self.engine.now = now
        if self._recorder and events:
            self._recorder.write(events)
        changes: list[Change] = []
        for event in events:
            try:
                changes += self.engine.apply(event)
            except Exception:
                log.exception("Skipped a %s event from %s.", event.type, event.node)
        self.carry_out([*changes, *self.engine.tick(now)])

    def carry_out(self, changes: Iterable[Change]) -> None:
        """Store the changes, and only then act on them."""
        self._unstored += changes
        if not self._unstored:
            return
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
                task = asyncio.create_task(self._dispatch(change))
                self._asking.add(task)
                task.add_done_callback(self._asking.discard)

    async def ask(self, node: str, request: Request) -> Answer:
        if (collector := self.collectors.get(node)) is None:
            return Answer(id=request.id, failure="no collector is connected")
        try:
            async with asyncio.timeout(REQUEST_LIFE_S):
                return await collector(request)
        except TimeoutError:
            return Answer(id=request.id, failure="no answer")

    async def _dispatch(self, dispatch: Dispatch) -> None:
        answer = await self.ask(dispatch.node, dispatch.request)
        self.carry_out(self.engine.cancels.note_answer(answer, self.clock()))

    def _save(self, write: Callable[[float], None]) -> None:
        if self._unstored:
            return  # a run stored as ended, without its notice, would never be announced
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
