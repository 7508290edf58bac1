"""Keeping calls that may block for ever away from the event loop.

`asyncio.to_thread` will not do: hung threads fill its pool and stop the process from exiting.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from collectors.host.owners import Owner, become

T = TypeVar("T")


def in_thread(work: Callable[[], T], owner: Owner | None = None) -> asyncio.Future[T]:
    """Run `work` in a daemon thread of its own, with the owner's rights over files."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            if owner:
                become(owner)
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    try:
        threading.Thread(target=run, daemon=True).start()
    except RuntimeError as error:  # out of threads, which must not leave a lane taken
        result.set_exception(error)
    return asyncio.wrap_future(result)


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
        call = in_thread(work, self._owner)
        call.add_done_callback(self._release)
        return await asyncio.shield(call)

    def _release(self, _: object) -> None:
        self._began = None
        self._turn.release()
