"""Keeps the event loop cheap and its pauses short when the cluster is large."""

import asyncio
import gc
import selectors
import sys
import time
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from heapq import nsmallest

_Ready = list[tuple[selectors.SelectorKey, int]]

_MANY_COLLECTORS = 500
_POLL_INTERVAL_S = 0.05
# With more collectors than this, sockets are polled more often, so that a batch grows no larger.
_COLLECTORS_AT_FULL_INTERVAL = 2048
_COLLECTORS_AT_ONCE = 64
# Every turn lists all the sockets that are ready. If thousands are, a turn must read more of them,
# or the listing would take the time that the bot needs to catch up.
_MIN_SHARE_AT_ONCE = 1 / 16
_COLLECT_YOUNG_EVERY_S = 0.5
_CHECK_GROWTH_EVERY = 20  # collections of young objects
_MAX_GROWTH = 1.25
# Garbage can be large without being many objects, and with PYTHONMALLOC=malloc none is counted.
_MAX_CHECKS_WITHOUT_COLLECTING = 360  # about an hour


class BatchingSelector(selectors.DefaultSelector):
    """A selector that polls sockets at intervals of up to 50 ms in a large cluster.

    After a wake-up the processor's caches are cold, so waking for each message costs far more CPU.
    Timers and ready callbacks are not delayed.

    Each turn of the loop reads only a few collectors' sockets, and every other socket. A command
    takes many turns, and so would otherwise wait many times for all the events that are due.
    """

    collectors: Sized = ()  # the connected collectors; only their number matters

    def __init__(self) -> None:
        super().__init__()
        self.collector_sockets: dict[int, int] = {}  # by descriptor, the last turn that chose it
        self._turn = 0

    def select(self, timeout: float | None = None) -> _Ready:
        if timeout == 0 or len(self.collectors) < _MANY_COLLECTORS:
            return self._limited(super().select(timeout))
        interval_s = _POLL_INTERVAL_S * min(1, _COLLECTORS_AT_FULL_INTERVAL / len(self.collectors))
        time.sleep(min(timeout or interval_s, interval_s))
        return self._limited(super().select(0))

    def new_loop(self) -> asyncio.AbstractEventLoop:
        """Return an event loop that uses this selector."""
        return _BatchingLoop(self)

    def _limited(self, ready: _Ready) -> _Ready:
        """Leave out the collectors over the limit, keeping those chosen longest ago."""
        if len(ready) <= _COLLECTORS_AT_ONCE:
            return ready
        chosen_at, self._turn = self.collector_sockets, self._turn + 1
        others = [each for each in ready if each[0].fd not in chosen_at]
        collectors = (each for each in ready if each[0].fd in chosen_at)
        limit = max(_COLLECTORS_AT_ONCE, int(len(ready) * _MIN_SHARE_AT_ONCE))
        chosen = nsmallest(limit, collectors, key=lambda each: chosen_at[each[0].fd])
        chosen_at.update((key.fd, self._turn) for key, _ in chosen)
        return others + chosen


class _BatchingLoop(asyncio.SelectorEventLoop):
    def __init__(self, selector: BatchingSelector) -> None:
        super().__init__(selector)
        self.collector_sockets = selector.collector_sockets


@contextmanager
def as_collector_socket(descriptor: int) -> Iterator[None]:
    """Have the running loop treat a socket as a collector's, if it has a `BatchingSelector`."""
    loop = asyncio.get_running_loop()
    sockets = loop.collector_sockets if isinstance(loop, _BatchingLoop) else {}
    sockets[descriptor] = 0
    try:
        yield
    finally:
        sockets.pop(descriptor, None)


async def collect_garbage() -> None:
    """Free unreachable cycles until cancelled, in place of Python's automatic collection.

    Searching all objects stops the loop for over a second in the largest clusters. Python would do
    that again and again, because each poll replaces objects that live until the next poll, and it
    counts those as growth. Here all objects are searched when their number has really grown, and
    otherwise once an hour.
    """
    gc.freeze()  # what start-up has loaded is in use, so the first young collection skips it
    gc.unfreeze()
    blocks, checks = sys.getallocatedblocks(), 0
    while True:
        for _ in range(_CHECK_GROWTH_EVERY):
            await asyncio.sleep(_COLLECT_YOUNG_EVERY_S)
            gc.collect(1)
        now, checks = sys.getallocatedblocks(), checks + 1
        if now > _MAX_GROWTH * blocks or checks >= _MAX_CHECKS_WITHOUT_COLLECTING:
            gc.collect()
            checks = 0
            now = blocks = sys.getallocatedblocks()
        blocks = min(blocks, now)
