"""Reconnects with back-off after a connection breaks, and logs each kind of failure once."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable

from collectors.common.backoff import next_delay_s
from collectors.common.settings import ConfigError

log = logging.getLogger(__name__)

_FIRST_WAIT_S = 0.5


class Reconnector:
    """The retry loop of one connection, with a record of the failures that have been logged.

    The delay between attempts doubles up to `longest_wait_s`. An attempt that lasts longer than
    `settled_s` resets the delay. `meanwhile` is a sentence that is added to each logged failure,
    such as "Trying again."
    """

    def __init__(self, longest_wait_s: float, settled_s: float, meanwhile: str) -> None:
        self._max_wait_s, self._stable_after_s = longest_wait_s, settled_s
        self._failure_suffix = meanwhile
        self._has_connected = False
        self._logged_topics: set[str] = set()

    async def run(self, connect: Callable[[], Awaitable[None]]) -> None:
        """Call `connect` repeatedly, until it raises or this task is cancelled.

        `connect` must return when its connection has broken, or could not be made.
        """
        wait_s = _FIRST_WAIT_S
        while True:
            began = time.monotonic()
            await connect()
            if time.monotonic() - began > self._stable_after_s:
                wait_s = _FIRST_WAIT_S
            # Without jitter, every node would reconnect to a restarted bot at the same moment.
            await asyncio.sleep(random.uniform(wait_s / 2, wait_s))
            wait_s = next_delay_s(wait_s, first_s=_FIRST_WAIT_S, max_s=self._max_wait_s)

    def note_success(self) -> None:
        """Record that the connection works, so that every topic can be logged again."""
        self._has_connected = True
        self._logged_topics.clear()

    def note_failure(self, topic: str, text: str, *, is_setting: bool = False) -> None:
        """Log a failure once per `topic`. `is_setting` means that a wrong setting caused it.

        A wrong setting raises `ConfigError` if no connection has ever worked. Once one has worked,
        the failure is only logged, so that a running process survives a change at the other end.
        """
        if is_setting and not self._has_connected:
            raise ConfigError(text) from None
        self.log_once(topic, f"{text} {self._failure_suffix}")

    def log_once(self, topic: str, text: str) -> None:
        """Log `text` as a warning, unless `topic` has been logged since the last success."""
        if topic not in self._logged_topics:
            self._logged_topics.add(topic)
            log.warning("%s", text)
