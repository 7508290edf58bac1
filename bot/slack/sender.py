"""Posting and editing the outbox's messages in Slack, each exactly once."""

import logging
import time
from collections import defaultdict, deque
from contextlib import suppress

from bot.cards import Card
from bot.config import SlackSettings
from bot.delivery.outbox import NotDeliveredError
from bot.slack.api import Json, RateLimitedError, RefusedError, SlackApi, SlackError, UncertainError
from bot.slack.blocks import render, render_plainly
from bot.slack.directory import Directory
from bot.store.messages import PRINTED, Message, Messages, Posted

log = logging.getLogger(__name__)

_METADATA_TYPE = "gpuward_message"  # Slack drops metadata whose type has a dot
_GONE = (
    *("message_not_found", "cant_update_message", "edit_window_closed"),
    *("channel_not_found", "is_inactive"),
)
_BAD_BLOCKS = ("invalid_blocks", "invalid_blocks_format", "msg_blocks_too_long", "msg_too_long")
_BURST = 3  # Slack allows a post a second in each channel, and short bursts
_CLOCK_SLACK_S = 600
_GREETING = "gpuward posts its alerts in this channel."


class SlackSender:
    def __init__(
        self, settings: SlackSettings, api: SlackApi, directory: Directory, messages: Messages
    ) -> None:
        self._settings, self._api = settings, api
        self._directory, self._messages = directory, messages
        self._posted_at: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_BURST))

    async def deliver(self, message: Message, thread: Posted | None) -> Posted:
        try:
            return await self._deliver(message, thread if _in_slack(thread) else None)
        except RateLimitedError as limit:
            raise NotDeliveredError(str(limit), limit.seconds) from None
        except SlackError as error:
            raise NotDeliveredError(str(error)) from None

    async def _deliver(self, message: Message, thread: Posted | None) -> Posted:
        notice = message.notice
        oncall = notice.audience == "oncall" and self._settings.oncall_channel
        channel = thread.channel if thread else oncall or self._settings.channel
        people = await self._directory.people(notice.card.mention)
        posted = message.posted if _in_slack(message.posted) else None
        if message.tried_at is not None:
            posted = await self._look_for(message, channel, thread)
            if posted and message.revision == 1:
                return posted
        if posted:
            try:
                await self._send(
                    "chat.update", notice.card, people, channel=posted.channel, ts=posted.ts
                )
            except RefusedError as refusal:
                if refusal.code not in _GONE:
                    raise
            else:
                return posted
        return await self._post(message, people, channel, thread)

    async def _post(
        self, message: Message, people: list[str], channel: str, thread: Posted | None
    ) -> Posted:
        key = message.notice.key
        self._api.check_allowed("chat.postMessage")
        self._pace(self._messages.channel_id(channel) or channel)
        # Recorded first, so that even a crash in mid-call leads to a look and not a second post.
        self._messages.mark_tried(key, time.time())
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
                self._messages.mark_tried(key, None)
            raise
        self._messages.remember_channel(channel, answer["channel"])
        log.info("Posted: %s", message.notice.card.title)
        return Posted(answer["channel"], answer["ts"])

    async def _send(self, method: str, card: Card, people: list[str], **where: object) -> Json:
        try:
            return await self._api.call(method, **render(card, people), **where)
        except RefusedError as refusal:
            if refusal.code not in _BAD_BLOCKS:
                raise
        return await self._api.call(method, **render_plainly(card, people), **where)

    def _pace(self, channel: str) -> None:
        recent, now = self._posted_at[channel], time.monotonic()
        if len(recent) == _BURST and (wait_s := recent[0] + _BURST - now) > 0:
            raise RateLimitedError(wait_s)
        recent.append(now)

    async def _look_for(
        self, message: Message, channel: str, thread: Posted | None
    ) -> Posted | None:
        """Posting has no idempotency key, so a post that may have arrived is looked for."""
        channel_id = thread.channel if thread else await self._channel_id(channel)
        method = "conversations.replies" if thread else "conversations.history"
        query: Json = {"channel": channel_id, "include_all_metadata": True, "limit": 200}
        query["oldest"] = f"{(message.tried_at or 0) - _CLOCK_SLACK_S:.6f}"
        query |= {"ts": thread.ts} if thread else {}
        # If the app may not read the channel, a second copy is better than none.
        with suppress(RefusedError):
            while True:
                page = await self._api.call(method, **query)
                for each in page["messages"]:
                    payload = each.get("metadata", {}).get("event_payload", {})
                    if payload.get("key") == message.notice.key:
                        return Posted(channel_id, each["ts"])
                query["cursor"] = page.get("response_metadata", {}).get("next_cursor")
                if not query["cursor"]:
                    break
        return None

    async def _channel_id(self, channel: str) -> str:
        """Reading needs the id. Short of listing every channel, only a post reveals it."""
        if known := self._messages.channel_id(channel):
            return known
        if channel.isalnum() and channel.isupper():
            return channel
        answer = await self._api.call("chat.postMessage", channel=channel, text=_GREETING)
        self._messages.remember_channel(channel, answer["channel"])
        return str(answer["channel"])


def _in_slack(posted: Posted | None) -> bool:
    """It may have been printed in the terminal, before Slack was set up."""
    return posted is not None and posted != PRINTED
