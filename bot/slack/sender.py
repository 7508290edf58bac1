"""Posting and editing the outbox's messages in Slack, each exactly once."""

import asyncio
import logging
import re
import time
from collections import defaultdict, deque
from typing import get_args

from bot.cards import Audience, Card, Notice, harmless
from bot.config import SlackSettings
from bot.delivery.outbox import NotDeliveredError
from bot.slack.api import (
    BAD_BLOCKS,
    BAD_TOKEN,
    Json,
    RateLimitedError,
    RefusedError,
    SlackApi,
    SlackError,
    UncertainError,
)
from bot.slack.blocks import render, render_plainly
from bot.slack.directory import Directory
from bot.slack.pictures import direct_channel
from bot.store.messages import PRINTED, Message, Messages, Posted

log = logging.getLogger(__name__)

_METADATA_TYPE = "gpuward_message"  # Slack drops metadata whose type has a dot
_GONE = (
    *("message_not_found", "cant_update_message", "edit_window_closed"),
    *("channel_not_found", "is_inactive"),
)
_CLOSED = (
    *("channel_not_found", "not_in_channel", "is_archived"),
    *("restricted_action", "messages_tab_disabled"),
)
_EVERYONE: tuple[Audience, ...] = get_args(Audience)
_CHANNELS: tuple[Audience, ...] = ("channel", "oncall")
_MENTION_WAIT_S = 3.0
_PROBE_S = 2.0
_BURST = 3  # Slack allows a post a second in each channel, and short bursts
_CLOCK_SLACK_S = 600
_GREETING = "gpuward posts its alerts in this channel."


class _PostingPausedError(RateLimitedError):
    """Unlike a pause in edits or lookups, it stops the messages behind this one too."""


class SlackSender:
    def __init__(
        self,
        settings: SlackSettings,
        api: SlackApi,
        directory: Directory,
        messages: Messages,
        *,
        shadow: bool = False,
    ) -> None:
        self._settings, self._api = settings, api
        self._directory, self._messages, self._shadow = directory, messages, shadow
        self._posted_at: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_BURST))
        self._lookups_failed_at: float | None = None
        self._refusals: dict[str, str] = {}  # by person, why their direct messages last failed

    async def deliver(self, message: Message, thread: Posted | None) -> Posted:
        channel = self._channel(message.notice.audience)
        neighbours = tuple(each for each in _CHANNELS if self._channel(each) == channel)
        try:
            thread = thread if _in_slack(thread) else None
            if person := await self._person(message.notice):
                try:
                    return await self._deliver(message, await self._direct_channel(person), thread)
                except RefusedError as refusal:
                    if self._shadow or refusal.code in BAD_TOKEN:
                        raise
                    if self._refusals.get(person) != refusal.code:
                        self._refusals[person] = refusal.code
                        log.warning("No direct message could go to %s: %s", person, refusal)
            return await self._deliver(message, channel, thread)
        except RateLimitedError as limit:
            holds = neighbours if isinstance(limit, _PostingPausedError) else ()
            raise NotDeliveredError(str(limit), limit.seconds, holds) from None
        except RefusedError as refusal:
            is_general = refusal.code in (*_CLOSED, *BAD_TOKEN, "missing_scope")
            reason = f"{channel}: {refusal}"
            raise NotDeliveredError(reason, None, neighbours if is_general else ()) from None
        except SlackError as error:
            # A first failure is most often a blip, and waiting one out keeps the order.
            is_first = message.posted is None and message.tried_at is None
            holds = _EVERYONE if is_first or not await self._slack_is_up() else ()
            raise NotDeliveredError(str(error), None, holds) from None

    def _channel(self, audience: Audience) -> str:
        oncall = audience == "oncall" and self._settings.oncall_channel
        return oncall or self._settings.channel

    async def _person(self, notice: Notice) -> str | None:
        """Whom it goes to directly. One for an unmapped owner goes to the channel."""
        if self._shadow and not notice.person:
            if admin := await self._directory.first_admin():
                return admin
            raise NotDeliveredError("Shadow mode: slack.admins names nobody who is in Slack.")
        if notice.to:
            return next(iter(await self._directory.people([notice.to])), None)
        return notice.person

    async def _direct_channel(self, person: str) -> str:
        if (known := self._messages.channel_id(person)) is None:
            known = await direct_channel(self._api, person)
            self._messages.remember_channel(person, known)
        return known

    async def _slack_is_up(self) -> bool:
        """Tells an outage, which all messages wait out in order, from one message's trouble."""
        try:
            async with asyncio.timeout(_PROBE_S):
                await self._api.call("auth.test")
        except (SlackError, TimeoutError):
            return False
        return True

    async def _deliver(self, message: Message, channel: str, thread: Posted | None) -> Posted:
        card, posted = message.notice.card, message.posted if _in_slack(message.posted) else None
        if message.tried_at is not None and (
            found := await self._look_for(message, channel, thread)
        ):
            if message.revision == 1:
                return found
            posted = found
        # A direct message notifies by itself.
        people = (
            []
            if self._shadow or channel.startswith("D")
            else await self._people(card) + self._oncall(card)
        )
        if posted:
            try:
                # Unlike a post, an edit turns bare names into mentions unless told not to.
                await self._send(
                    "chat.update", card, people, channel=posted.channel, ts=posted.ts, parse="none"
                )
            except RefusedError as refusal:
                if refusal.code not in _GONE:
                    raise
            else:
                return posted
        if thread:
            try:
                return await self._post(message, people, thread.channel, thread)
            except RefusedError as refusal:
                # Its thread may be in a channel that has since been given up.
                is_current = thread.channel in (channel, self._messages.channel_id(channel))
                if refusal.code not in _CLOSED or is_current:
                    raise
        return await self._post(message, people, channel, None)

    def _oncall(self, card: Card) -> list[str]:
        named = self._settings.oncall_group
        groups = [
            each for each in self._settings.admins if each.startswith("S") and "@" not in each
        ]
        return ([named] if named else groups) if card.calls_oncall else []

    async def _people(self, card: Card) -> list[str]:
        """A mention is worth a short wait, since adding it by an edit would notify nobody."""
        try:
            people = await self._directory.people(card.mention)
        except SlackError as error:
            now = time.monotonic()
            self._lookups_failed_at = self._lookups_failed_at or now
            pause_s = error.seconds if isinstance(error, RateLimitedError) else _MENTION_WAIT_S / 6
            if now + pause_s <= self._lookups_failed_at + _MENTION_WAIT_S:
                raise _PostingPausedError(pause_s) from None
            if not await self._slack_is_up():
                self._lookups_failed_at = None
                raise NotDeliveredError(str(error), None, _EVERYONE) from None
            log.warning("Could not look up %s, to mention: %s", ", ".join(card.mention), error)
            return self._directory.known_people(card.mention)
        self._lookups_failed_at = None
        return people

    async def _post(
        self, message: Message, people: list[str], channel: str, thread: Posted | None
    ) -> Posted:
        key = message.notice.key
        self._take_turn(channel)
        # Recorded first, so that even a crash in mid-call leads to a look and not a second post.
        self._messages.mark_tried(key, message.tried_at or self._api.now())
        try:
            answer = await self._send(
                "chat.postMessage",
                message.notice.card,
                people,
                channel=channel,
                thread_ts=thread and thread.ts,
                metadata={"event_type": _METADATA_TYPE, "event_payload": {"key": key}},
                unfurl_links=False,
                unfurl_media=False,
            )
        except SlackError as error:
            if not isinstance(error, UncertainError):
                self._messages.mark_tried(key, message.tried_at)
            if isinstance(error, RateLimitedError):
                raise _PostingPausedError(error.seconds) from None
            raise
        self._messages.remember_channel(channel, answer["channel"])
        log.info("Posted: %s", harmless(message.notice.card.title))
        return Posted(answer["channel"], answer["ts"])

    async def _send(self, method: str, card: Card, people: list[str], **where: object) -> Json:
        try:
            return await self._api.call(method, **render(card, people), **where)
        except RefusedError as refusal:
            if refusal.code not in BAD_BLOCKS:
                raise
        return await self._api.call(method, **render_plainly(card, people), **where)

    def _take_turn(self, channel: str) -> None:
        try:
            self._api.check_allowed("chat.postMessage")
        except RateLimitedError as limit:
            raise _PostingPausedError(limit.seconds) from None
        recent = self._posted_at[self._messages.channel_id(channel) or channel]
        now = time.monotonic()
        if len(recent) == _BURST and (wait_s := recent[0] + _BURST - now) > 0:
            raise _PostingPausedError(wait_s)
        recent.append(now)

    async def _look_for(
        self, message: Message, channel: str, thread: Posted | None
    ) -> Posted | None:
        """Posting has no idempotency key, so a post that may have arrived is looked for."""
        if thread and (
            found := await self._search(message, "conversations.replies", thread.channel, thread.ts)
        ):
            return found
        # A reply whose thread is gone lands in the channel itself.
        return await self._search(message, "conversations.history", await self._channel_id(channel))

    async def _search(
        self, message: Message, method: str, channel_id: str, thread_ts: str | None = None
    ) -> Posted | None:
        query: Json = {"channel": channel_id, "include_all_metadata": True, "limit": 200}
        query["oldest"] = f"{(message.tried_at or 0) - _CLOCK_SLACK_S:.6f}"
        query |= {"ts": thread_ts} if thread_ts else {}
        while True:
            try:
                page = await self._api.call(method, **query)
            except RefusedError:
                return (
                    None  # if the app may not read the channel, a second copy is better than none
                )
            for each in page["messages"]:
                key = each.get("metadata", {}).get("event_payload", {}).get("key")
                found = Posted(channel_id, each["ts"])
                # The copy that could not be edited has the same key.
                if key == message.notice.key and found != message.posted:
                    return found
            query["cursor"] = page.get("response_metadata", {}).get("next_cursor")
            if not query["cursor"]:
                return None

    async def _channel_id(self, channel: str) -> str:
        """Reading needs the id. Short of listing every channel, only a post reveals it."""
        if known := self._messages.channel_id(channel):
            return known
        if re.fullmatch(r"[CGD][A-Z0-9]+", channel):
            return channel
        self._take_turn(channel)
        answer = await self._api.call("chat.postMessage", channel=channel, text=_GREETING)
        self._messages.remember_channel(channel, answer["channel"])
        return str(answer["channel"])


def _in_slack(posted: Posted | None) -> bool:
    """It may have been printed in the terminal, before Slack was set up."""
    return posted is not None and posted != PRINTED
