"""An event loop that, in a large cluster, wakes for many messages at a time.

Each wake-up finds the processor's caches cold, so the same work takes much longer.
"""

import asyncio
import selectors
import time
from collections.abc import Sized

_MANY_COLLECTORS = 500
_DOZE_S = 0.05


class DozingSelector(selectors.DefaultSelector):
    """It delays neither timers nor work that is ready, but only the news of a socket."""

    collectors: Sized = ()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout == 0 or len(self.collectors) < _MANY_COLLECTORS:
            return super().select(timeout)
        time.sleep(min(timeout or _DOZE_S, _DOZE_S))
        return super().select(0)

    def new_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.SelectorEventLoop(self)
