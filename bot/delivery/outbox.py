"""Delivering stored messages until their chat has the newest version of each."""

import asyncio
import logging
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from bot.cards import Audience
from bot.store.messages import PRINTED, Message, Messages, Posted

log = logging.getLogger(__name__)

_FIRST_RETRY_S = 1.0
_LONGEST_RETRY_S = 15.0


class NotDeliveredError(Exception):
    """The message stays in the outbox. With no `retry_after_s`, the outbox backs off.

    Later messages to the audiences that it `holds` would fail as it did, so they wait behind it.
    """

    def __init__(
        self, reason: str, retry_after_s: float | None = None, holds: Collection[Audience] = ()
    ) -> None:
        super().__init__(reason)
        self.retry_after_s, self.holds = retry_after_s, holds


@dataclass(frozen=True)
class _Retry:
    at: float
    backoff_s: float
    holds: Collection[Audience]


class Chat(Protocol):
    async def deliver(self, message: Message, thread: Posted | None) -> Posted:
        """Post the message, or edit it if it has been posted."""


class Nowhere:
    """For when someone else shows the notices."""

    async def deliver(self, message: Message, thread: Posted | None) -> Posted:
        return PRINTED


class Outbox:
    def __init__(self, messages: Messages, chat: Chat, wake: asyncio.Event) -> None:
        self._messages, self._chat, self._wake = messages, chat, wake
        self._retries: dict[str, _Retry] = {}
        self._complaints: set[str] = set()

    async def run(self) -> None:
        while True:
            self._wake.clear()
            began = time.monotonic()
            await self.flush()
            # One that was already due, and still waits, is behind another.
            soonest = min((r.at for r in self._retries.values() if r.at > began), default=None)
            with suppress(TimeoutError):
                async with asyncio.timeout(soonest and max(0.01, soonest - time.monotonic())):
                    await self._wake.wait()

    async def flush(self) -> None:
        """Try once each message that is due, oldest first."""
        try:
            unsent = self._messages.unsent()
        except Exception:  # the bus reports a failing store
            asyncio.get_running_loop().call_later(_FIRST_RETRY_S, self._wake.set)
            return
        self._retries = {key: self._retries[key] for key in unsent if key in self._retries}
        held: set[Audience] = set()
        for key in unsent:
            if key not in self._retries or self._retries[key].at <= time.monotonic():
                try:
                    await self._deliver(key, held)
                except NotDeliveredError as failure:
                    self._put_off(key, failure)
                except Exception as error:
                    self._put_off(key, NotDeliveredError(f"{error!r}."))
            if key in self._retries:
                held.update(self._retries[key].holds)
        if self._complaints and not self._retries:
            self._complaints.clear()
            log.info("Messages are being delivered again.")

    async def _deliver(self, key: str, held: set[Audience]) -> None:
        # Read now, not when it was queued: an alert that is already over is posted as such.
        if (message := self._messages.get(key)) is None or message.notice.audience in held:
            return
        parent = self._messages.get(message.notice.thread or "")
        if _is_withdrawn(parent or message):
            self._messages.mark_skipped(message)
            self._retries.pop(key, None)
            return
        if parent and (parent.posted is None or parent.tried_at is not None):
            return
        posted = await self._chat.deliver(message, parent.posted if parent else None)
        self._messages.mark_sent(message, posted)
        self._retries.pop(key, None)

    def _put_off(self, key: str, failure: NotDeliveredError) -> None:
        backoff_s = self._retries[key].backoff_s if key in self._retries else 0.0
        if (wait_s := failure.retry_after_s) is None:
            wait_s = backoff_s = min(_LONGEST_RETRY_S, max(_FIRST_RETRY_S, 2 * backoff_s))
            if str(failure) not in self._complaints:
                self._complaints.add(str(failure))
                log.warning("Could not deliver a message: %s It is kept, and tried again.", failure)
        self._retries[key] = _Retry(time.monotonic() + wait_s, backoff_s, failure.holds)


def _is_withdrawn(message: Message) -> bool:
    return message.notice.if_posted and message.posted is None and message.tried_at is None
