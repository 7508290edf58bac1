"""Calling again after a connection breaks, and saying only once what is wrong."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable

from collectors.settings import ConfigError

log = logging.getLogger(__name__)

_FIRST_WAIT_S = 0.5


class Redial:
    def __init__(self, longest_wait_s: float, settled_s: float, meanwhile: str) -> None:
        self._longest_wait_s, self._settled_s = longest_wait_s, settled_s
        self._meanwhile = meanwhile
        self._has_worked = False
        self._said: set[str] = set()

    async def run(self, connect: Callable[[], Awaitable[None]]) -> None:
        """`connect` returns when its connection has broken, or could not be made."""
        wait_s = _FIRST_WAIT_S
        while True:
            began = time.monotonic()
            await connect()
            if time.monotonic() - began > self._settled_s:
                wait_s = _FIRST_WAIT_S
            # Jitter, or every node would call a restarted bot at the same moment.
            await asyncio.sleep(random.uniform(wait_s / 2, wait_s))
            wait_s = min(2 * wait_s, self._longest_wait_s)

    def note_success(self) -> None:
        self._has_worked = True
        self._said.clear()

    def note_failure(self, topic: str, text: str, *, is_setting: bool = False) -> None:
        """Wrong settings end a caller that never got in. One that did outlasts the trouble."""
        if is_setting and not self._has_worked:
            raise ConfigError(text) from None
        self.say_once(topic, f"{text} {self._meanwhile}")

    def say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.warning("%s", text)
