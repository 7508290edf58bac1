"""Delivering stored messages until their chat has the newest version of each."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Protocol

from bot.store.messages import Message, Messages, Posted

log = logging.getLogger(__name__)

_FIRST_RETRY_S = 1.0
_LONGEST_RETRY_S = 15.0


class NotDeliveredError(Exception):
    """The message stays in the outbox. With no `retry_after_s`, the outbox backs off."""

    def __init__(self, reason: str, retry_after_s: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after_s = retry_after_s


class Chat(Protocol):
    async def deliver(self, message: Message, thread: Posted | None) -> Posted:
        """Post the message, or edit it if it has been posted."""


class Outbox:
    def __init__(self, messages: Messages, chat: Chat, wake: asyncio.Event) -> None:
        self._messages, self._chat, self._wake = messages, chat, wake
        self._retry_at: dict[str, float] = {}
        self._delay_s: dict[str, float] = {}
        self._complaints: set[str] = set()

    async def run(self) -> None:
        while True:
            self._wake.clear()
            await self.flush()
            soonest = min(self._retry_at.values(), default=None)
            with suppress(TimeoutError):
                async with asyncio.timeout(soonest and max(0.05, soonest - time.monotonic())):
                    await self._wake.wait()

    async def flush(self) -> None:
        """Try once each message that is due. One that fails holds up only its own thread."""
        unsent = self._messages.unsent()
        self._retry_at = {key: self._retry_at[key] for key in unsent if key in self._retry_at}
        for key in unsent:
            if time.monotonic() < self._retry_at.get(key, 0):
                continue
            self._retry_at.pop(key, None)
            try:
                await self._deliver(key)
            except NotDeliveredError as failure:
                self._put_off(key, str(failure), failure.retry_after_s)
            except Exception as error:
                self._put_off(key, repr(error), None)
        if self._complaints and not self._retry_at:
            self._complaints.clear()
            log.info("Messages are being delivered again.")

    async def _deliver(self, key: str) -> None:
        # Read now, not when it was queued: an alert that is already over is posted as such.
        if (message := self._messages.get(key)) is None:
            return
        parent = self._messages.get(message.notice.thread or "")
        if parent and parent.posted is None:
            return
        posted = await self._chat.deliver(message, parent.posted if parent else None)
        self._messages.mark_sent(message, posted)
        self._delay_s.pop(key, None)

    def _put_off(self, key: str, reason: str, retry_after_s: float | None) -> None:
        if retry_after_s is None:
            retry_after_s = min(_LONGEST_RETRY_S, 2 * self._delay_s.get(key, _FIRST_RETRY_S / 2))
            self._delay_s[key] = retry_after_s
            if reason not in self._complaints:
                self._complaints.add(reason)
                log.warning("Could not deliver a message: %s It is kept, and tried again.", reason)
        self._retry_at[key] = time.monotonic() + retry_after_s
