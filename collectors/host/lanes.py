"""Runs calls that may block forever in daemon threads, away from the event loop.

`asyncio.to_thread` is unsuitable: hung threads fill its pool and stop the process from exiting.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, ClassVar, TypeVar

from collectors.host.imports import import_with_own_rights
from collectors.host.owners import Owner, RightsLostError, become

T = TypeVar("T")

_MAX_QUEUE_WAIT_S = 0.05  # after this long, a batch's waiting calls get more threads


@dataclass(slots=True)
class _Call:
    """One blocking call: a worker thread performs it, and the event loop delivers its result."""

    work: Callable[[], Any]
    owner: Owner | None
    answer: asyncio.Future[Any]
    on_end: Callable[[], None]
    result: Any = None
    error: Exception | None = None

    def perform(self) -> None:
        try:
            become(self.owner)
            self.result = self.work()
        except (StopIteration, RightsLostError) as error:  # a future cannot carry these
            self.error = RuntimeError(repr(error))
        except Exception as error:
            self.error = error

    def deliver(self) -> None:
        self.on_end()
        if self.answer.cancelled():
            return
        if self.error is not None:
            self.answer.set_exception(self.error)
        else:
            self.answer.set_result(self.result)


class _Batch:
    """The calls made in one iteration of the event loop.

    One thread performs them in order, and the loop is woken once, when all are done. Parallel
    threads would pass the GIL around at every system call, which doubles the calls' cost.

    If calls are still waiting after `_MAX_QUEUE_WAIT_S`, for example behind a hung call, the number
    of threads is doubled. This repeats until no call is waiting.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.waiting: deque[_Call] = deque()
        self._done: deque[_Call] = deque()
        self._loop, self._overdue = loop, False
        self._threads = self._unfinished = 0
        self._timer: asyncio.Handle = loop.call_soon(self._begin)

    def _begin(self) -> None:
        del _open_batches[self._loop]
        self._unfinished = len(self.waiting)
        self._add_threads(1)

    def _on_overdue(self) -> None:
        """Deliver the finished calls, and double the threads if calls are still waiting."""
        self._overdue = True
        self._deliver()
        if waiting := len(self.waiting):
            self._add_threads(min(waiting, self._threads))

    def _add_threads(self, threads: int) -> None:
        self._timer = self._loop.call_later(_MAX_QUEUE_WAIT_S, self._on_overdue)
        self._threads += threads
        try:
            for _ in range(threads):
                _Worker.start(self)
        except RuntimeError as error:  # no more threads: fail the calls, which frees their lanes
            for call in _drain(self.waiting):
                call.error = error
                self._done.append(call)
            self._deliver()

    def work(self) -> None:
        """Perform waiting calls until none is left. Runs in a worker thread."""
        for call in _drain(self.waiting):
            call.perform()
            self._done.append(call)
            if self._overdue:
                self.report()

    def report(self) -> None:
        """Wake the event loop to deliver the finished calls. Runs in a worker thread."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        for call in _drain(self._done):
            self._unfinished -= 1
            call.deliver()
        if not self._unfinished:
            self._timer.cancel()


class _Worker:
    """A daemon thread that works on batches.

    One spare worker is kept between batches, since starting a thread costs more than a call.
    """

    _spare: ClassVar[deque["_Worker"]] = deque()

    def __init__(self) -> None:
        self._batches: SimpleQueue[_Batch] = SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    @classmethod
    def start(cls, batch: _Batch) -> None:
        """Give the batch to the spare worker, or to a new one."""
        worker = next(_drain(cls._spare), None) or cls()
        worker._batches.put(batch)

    def _serve(self) -> None:
        keep_running = True
        while keep_running:
            batch = self._batches.get()
            batch.work()
            keep_running = not self._spare  # this thread exits if another is already spare
            if keep_running:
                self._spare.append(self)
            batch.report()
            del batch  # frees the results while this thread waits for the next batch


# The batch that collects the calls of each loop's current iteration.
_open_batches: dict[asyncio.AbstractEventLoop, _Batch] = {}


def _drain(items: deque[T]) -> Iterator[T]:
    """Pop and yield items until the deque is empty. Several threads may do so at once."""
    with suppress(IndexError):
        while True:
            yield items.popleft()


def in_thread(
    work: Callable[[], T], owner: Owner | None = None, on_end: Callable[[], None] = lambda: None
) -> asyncio.Future[T]:
    """Run `work` in a daemon thread, with the owner's rights over files.

    The loop calls `on_end` when the work ends, even if the future was cancelled. Anything that the
    work imports is read with this process's own rights.
    """
    if owner is not None:
        import_with_own_rights()
    loop = asyncio.get_running_loop()
    if loop not in _open_batches:
        _open_batches[loop] = _Batch(loop)
    answer: asyncio.Future[T] = loop.create_future()
    _open_batches[loop].waiting.append(_Call(work, owner, answer, on_end))
    return answer


class Lane:
    """Runs blocking calls one at a time, in a thread that has the owner's rights over files.

    A hung file system therefore ties up only one thread per lane.
    """

    def __init__(self, owner: Owner | None = None) -> None:
        self._owner = owner
        self._lock = asyncio.Lock()
        self._started: float | None = None

    @property
    def busy_s(self) -> float:
        """How long the current call has taken so far, or 0 if there is none."""
        return 0.0 if self._started is None else time.monotonic() - self._started

    async def run(self, work: Callable[[], T]) -> T:
        """Wait until the lane is free, run `work` in it, and return the result.

        Cancelling this does not free the lane. The lane stays busy until `work` returns.
        """
        await self._lock.acquire()
        self._started = time.monotonic()
        return await in_thread(work, self._owner, self._release)

    def _release(self) -> None:
        self._started = None
        self._lock.release()
