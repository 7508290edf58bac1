"""Keeping calls that may block for ever away from the event loop.

`asyncio.to_thread` will not do: hung threads fill its pool and stop the process from exiting.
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

from collectors.host.owners import Owner, become

T = TypeVar("T")

_PATIENCE_S = 0.05


@dataclass(slots=True)
class _Call:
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
        except StopIteration as error:  # which a future refuses to hold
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
    """The calls made in one turn of the loop.

    One thread takes them in order, and the loop sleeps until all are done. Side by side they
    would hand the interpreter's lock around at every system call, which doubles their cost.
    For as long as calls are kept waiting, as behind one that hangs, the threads are doubled.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.waiting: deque[_Call] = deque()
        self._done: deque[_Call] = deque()
        self._loop, self._overdue = loop, False
        self._threads = self._unfinished = 0
        self._timer: asyncio.Handle = loop.call_soon(self._begin)

    def _begin(self) -> None:
        del _gathering[self._loop]
        self._unfinished = len(self.waiting)
        self._hire(1)

    def _hurry(self) -> None:
        self._overdue = True
        self._deliver()
        if waiting := len(self.waiting):
            self._hire(min(waiting, self._threads))

    def _hire(self, threads: int) -> None:
        self._timer = self._loop.call_later(_PATIENCE_S, self._hurry)
        self._threads += threads
        try:
            for _ in range(threads):
                _Worker.start(self)
        except RuntimeError as error:  # out of threads, which must not leave a lane taken
            for call in _drained(self.waiting):
                call.error = error
                self._done.append(call)
            self._deliver()

    def work(self) -> None:
        for call in _drained(self.waiting):
            call.perform()
            self._done.append(call)
            if self._overdue:
                self.report()

    def report(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        for call in _drained(self._done):
            self._unfinished -= 1
            call.deliver()
        if not self._unfinished:
            self._timer.cancel()


class _Worker:
    """A daemon thread. One is kept between batches, since starting it costs more than a call."""

    _spare: ClassVar[deque["_Worker"]] = deque()

    def __init__(self) -> None:
        self._batches: SimpleQueue[_Batch] = SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    @classmethod
    def start(cls, batch: _Batch) -> None:
        (next(_drained(cls._spare), None) or cls())._batches.put(batch)

    def _serve(self) -> None:
        stays = True
        while stays:
            batch = self._batches.get()
            batch.work()
            if stays := not self._spare:
                self._spare.append(self)
            batch.report()
            del batch  # or its results would be kept until the next


_gathering: dict[asyncio.AbstractEventLoop, _Batch] = {}


def _drained(items: deque[T]) -> Iterator[T]:
    """Several threads may take from it at once."""
    with suppress(IndexError):
        while True:
            yield items.popleft()


def in_thread(
    work: Callable[[], T], owner: Owner | None = None, on_end: Callable[[], None] = lambda: None
) -> asyncio.Future[T]:
    """Run `work` in a daemon thread, with the owner's rights over files.

    The loop calls `on_end` when the work is over, even if nobody waits for it any longer.
    """
    loop = asyncio.get_running_loop()
    if loop not in _gathering:
        _gathering[loop] = _Batch(loop)
    answer: asyncio.Future[T] = loop.create_future()
    _gathering[loop].waiting.append(_Call(work, owner, answer, on_end))
    return answer


class Lane:
    """One call in flight at a time, so that a hung file system costs one thread."""

    def __init__(self, owner: Owner | None = None) -> None:
        self._owner = owner
        self._turn = asyncio.Lock()
        self._began: float | None = None

    @property
    def busy_s(self) -> float:
        """How long the call in flight has taken so far."""
        return 0.0 if self._began is None else time.monotonic() - self._began

    async def run(self, work: Callable[[], T]) -> T:
        """A caller that gives up waiting does not free the lane; only the call's end does."""
        await self._turn.acquire()
        self._began = time.monotonic()
        return await in_thread(work, self._owner, self._release)

    def _release(self) -> None:
        self._began = None
        self._turn.release()
