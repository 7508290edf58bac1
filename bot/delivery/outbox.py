"""Delivers stored messages, and retries until the receiver has the newest revision of each."""

import asyncio
import logging
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from bot.rules.registry import FAILED
from bot.store.messages import PRINTED, Message, Messages, Posted
from bot.text.cards import ENDINGS, Audience
from collectors.common.backoff import next_delay_s

log = logging.getLogger(__name__)

_FIRST_RETRY_S = 1.0
_MAX_RETRY_S = 15.0
# A sweep's message and a crash loop's can change many times a second. Slack allows 50 edits a
# minute for the whole workspace, so each is edited only this often.
_EDIT_EVERY_S = 5.0
_FAST_CHANGING_TOPICS = (ENDINGS, FAILED)


class NotDeliveredError(Exception):
    """A receiver could not deliver a message, which stays in the outbox.

    The outbox retries after `retry_after_s`. If that is None, it logs the reason and backs off.
    `holds` lists the audiences whose later messages must wait behind this message, because they
    would fail in the same way.
    """

    def __init__(
        self, reason: str, retry_after_s: float | None = None, holds: Collection[Audience] = ()
    ) -> None:
        super().__init__(reason)
        self.retry_after_s, self.holds = retry_after_s, holds


@dataclass(frozen=True)
class _Retry:
    """When to try a failed message again, and which audiences wait behind it."""

    at: float  # on the monotonic clock
    backoff_s: float  # the latest back-off delay, or 0 if there has been none
    holds: Collection[Audience]

    @property
    def waits_for_turn(self) -> bool:
        """Whether the message is only waiting for its channel's rate limit."""
        return bool(self.holds) and not self.backoff_s


class Receiver(Protocol):
    """A destination for messages, such as Slack or the terminal."""

    async def deliver(self, message: Message, thread: Posted | None) -> Posted:
        """Post the message, or edit it if it has been posted, and return where it is.

        `thread` is where the message's parent was posted, if the message is a reply. Raises
        `NotDeliveredError` to have the message retried.
        """


class NullReceiver:
    """A receiver that discards messages, for callers that show the notices themselves."""

    async def deliver(self, message: Message, thread: Posted | None) -> Posted:
        return PRINTED


class Outbox:
    """Sends the store's undelivered messages to one receiver: new alerts first, and endings last.

    Whoever stores a message sets the `wake` event.
    """

    def __init__(self, messages: Messages, chat: Receiver, wake: asyncio.Event) -> None:
        self._messages, self._receiver, self._wake = messages, chat, wake
        self._retries: dict[str, _Retry] = {}
        self._next_edit_at: dict[str, float] = {}  # by key, on the monotonic clock
        self._logged_reasons: set[str] = set()

    async def run(self) -> None:
        """Flush whenever `wake` is set or a retry is due, until cancelled."""
        while True:
            self._wake.clear()
            began = time.monotonic()
            await self._flush(until=self._wake)
            # A retry that was due before this flush and is still here is waiting behind another
            # message. Waking for that retry would make this loop spin.
            upcoming = [retry.at for retry in self._retries.values() if retry.at > began]
            timeout_s = max(0.01, min(upcoming) - time.monotonic()) if upcoming else None
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await self._wake.wait()

    async def flush(self) -> None:
        """Make one attempt to deliver each message that is due."""
        self._next_edit_at.clear()
        await self._flush(until=asyncio.Event())

    async def _flush(self, until: asyncio.Event) -> None:
        """Deliver what is due. Stop early once `until` is set, as a new message may be urgent."""
        try:
            unsent = self._messages.unsent_by_urgency()
        except Exception:  # not logged here, because the bus reports a failing store
            asyncio.get_running_loop().call_later(_FIRST_RETRY_S, self._wake.set)
            return
        self._retries = {key: self._retries[key] for key in unsent if key in self._retries}
        now = time.monotonic()
        self._next_edit_at = {key: at for key, at in self._next_edit_at.items() if at > now}
        held: set[Audience] = set()
        is_channel_busy = False
        for key in unsent:
            if key not in self._retries or self._retries[key].at <= time.monotonic():
                try:
                    await self._deliver(key, held, is_channel_busy=is_channel_busy)
                except NotDeliveredError as failure:
                    self._schedule_retry(key, failure)
                except Exception as error:
                    self._schedule_retry(key, NotDeliveredError(f"{error!r}."))
            if key in self._retries:
                held.update(self._retries[key].holds)
                is_channel_busy |= self._retries[key].waits_for_turn
            if until.is_set():
                return
        if self._logged_reasons and not self._retries:
            self._logged_reasons.clear()
            log.info("Messages are being delivered again.")

    async def _deliver(self, key: str, held: set[Audience], *, is_channel_busy: bool) -> None:
        """Deliver one message, unless its audience is in `held` or its parent is not yet posted."""
        # Read the newest revision, so that an alert which resolved while it was queued is posted
        # as resolved.
        if (message := self._messages.get(key)) is None or message.notice.audience in held:
            return
        if is_channel_busy and message.notice.topic == ENDINGS:
            return  # it goes to the channel if its owner is unknown, and could take an alert's turn
        if (wait_s := self._next_edit_at.get(key, 0) - time.monotonic()) > 0:
            raise NotDeliveredError("It has just been edited.", wait_s)
        parent = self._messages.get(message.notice.thread or "")
        if _should_skip(parent or message):
            self._messages.mark_skipped(message)
            self._retries.pop(key, None)
            return
        if parent and (parent.posted is None or parent.tried_at is not None):
            return  # a reply waits until its parent's location is certain
        posted = await self._receiver.deliver(message, parent.posted if parent else None)
        self._messages.mark_sent(message, posted)
        if message.posted and message.notice.topic in _FAST_CHANGING_TOPICS:
            self._next_edit_at[key] = time.monotonic() + _EDIT_EVERY_S
        self._retries.pop(key, None)

    def _schedule_retry(self, key: str, failure: NotDeliveredError) -> None:
        backoff_s = self._retries[key].backoff_s if key in self._retries else 0.0
        if (wait_s := failure.retry_after_s) is None:
            wait_s = backoff_s = next_delay_s(backoff_s, first_s=_FIRST_RETRY_S, max_s=_MAX_RETRY_S)
            if str(failure) not in self._logged_reasons:
                self._logged_reasons.add(str(failure))
                log.warning("Could not deliver a message: %s The bot will keep trying.", failure)
        self._retries[key] = _Retry(time.monotonic() + wait_s, backoff_s, failure.holds)


def _should_skip(message: Message) -> bool:
    """Return whether the message may only edit an earlier post, and there is no such post."""
    return message.notice.if_posted and message.posted is None and message.tried_at is None
