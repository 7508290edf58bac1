"""Keeping calls that may block for ever away from the event loop.

`asyncio.to_thread` will not do: hung threads fill its pool and stop the process from exiting.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from collectors.host.owners import Owner, become

T = TypeVar("T")

_IDLE_THREAD_S = 60.0


class _Worker:
    """A daemon thread with the owner's rights over files."""

    def __init__(self, owner: Owner | None) -> None:
        self._owner, self._started = owner, False
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()

    def submit(self, work: Callable[[], T]) -> asyncio.Future[T]:
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()
        self._calls.put((work, result))
        if not self._started:
            self._started = True
            try:
                threading.Thread(target=self._serve, daemon=True).start()
            except RuntimeError as error:  # out of threads, which must not leave a lane taken
                result.set_exception(error)
        return asyncio.wrap_future(result)

    def retire(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        for work, result in iter(self._calls.get, None):
            try:
                if self._owner:
                    become(self._owner)
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)


def in_thread(work: Callable[[], T], owner: Owner | None = None) -> asyncio.Future[T]:
    """Run `work` in a daemon thread of its own, with the owner's rights over files."""
    worker = _Worker(owner)
    call = worker.submit(work)
    worker.retire()
    return call


class Lane:
    """One call in flight at a time, so that a hung file system costs one thread.

    The thread is kept between calls: starting one for each was a fifth of a collector's CPU time.
    """

    def __init__(self, owner: Owner | None = None) -> None:
        self._owner, self._worker = owner, _Worker(owner)
        self._turn = asyncio.Lock()
        self._began: float | None = None
        self._idle: asyncio.TimerHandle | None = None

    @property
    def busy_s(self) -> float:
        """How long the call in flight has taken so far."""
        return 0.0 if self._began is None else time.monotonic() - self._began

    async def run(self, work: Callable[[], T]) -> T:
        """A caller that gives up waiting does not free the lane; only the call's end does."""
        await self._turn.acquire()
        self._began = time.monotonic()
        if self._idle:
            self._idle.cancel()
        call = self._worker.submit(work)
        call.add_done_callback(self._release)
        return await asyncio.shield(call)

    def _release(self, call: asyncio.Future[Any]) -> None:
        self._began = None
        self._turn.release()
        if call.cancelled() or call.exception():  # its thread may never have started
            self._replace_worker()
        else:
            self._idle = call.get_loop().call_later(_IDLE_THREAD_S, self._replace_worker)

    def _replace_worker(self) -> None:
        self._worker.retire()
        self._worker = _Worker(self._owner)
