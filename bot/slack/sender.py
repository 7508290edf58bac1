"""Posts the outbox's messages to Slack without duplicates, and edits them when they change."""

import asyncio
import logging
import time
from collections import defaultdict, deque
from dataclasses import replace
from typing import get_args

from bot.config import SlackSettings
from bot.delivery.outbox import NotDeliveredError
from bot.slack.api import (
    BAD_BLOCKS,
    WORKSPACE_CLOSED,
    Json,
    OutcomeUnknownError,
    RateLimitedError,
    RefusedError,
    SlackApi,
    SlackError,
)
from bot.slack.blocks import render, render_plainly
from bot.slack.copy_limit import CopyLimit
from bot.slack.directory import Directory
from bot.slack.ids import is_channel_id, is_direct_channel, is_group_id
from bot.slack.pictures import direct_channel
from bot.store.messages import PRINTED, Message, Messages, Posted
from bot.text.cards import Audience, Card, Notice, strip_control_chars

log = logging.getLogger(__name__)

_METADATA_TYPE = "gpuward_message"  # Slack drops metadata whose type has a dot
# After one of these errors from an edit, the message is posted again.
_NOT_EDITABLE_CODES = (
    "message_not_found",
    "cant_update_message",
    "edit_window_closed",
    "channel_not_found",
    "is_inactive",
)
# These errors mean that the bot cannot post anything in the channel.
_CHANNEL_CLOSED_CODES = (
    "channel_not_found",
    "not_in_channel",
    "is_archived",
    "restricted_action",
    "restricted_action_read_only_channel",
    "restricted_action_thread_only_channel",
    "ekm_access_denied",
    "messages_tab_disabled",
)
# These errors mean that the thread takes no replies, though its channel takes posts.
_THREAD_CLOSED_CODES = (
    "cannot_reply_to_message",
    "restricted_action_thread_locked",
    "restricted_action_non_threadable_channel",
)
_MEMBER_GONE_CODES = ("user_not_found", "user_disabled")
_MAX_REMEMBERED_REPLIES = 1000
_ALL_AUDIENCES: tuple[Audience, ...] = get_args(Audience)
_CHANNEL_AUDIENCES: tuple[Audience, ...] = ("channel", "oncall")
_MENTION_WAIT_S = 3.0  # how long messages wait for a failing lookup of whom to mention
_PROBE_TIMEOUT_S = 2.0
_BURST = 3  # posts in as many seconds; Slack allows one a second per channel, with short bursts
_SEARCH_MARGIN_S = 600  # allows for clock error when searching for an earlier post
_GREETING = "gpuward posts its alerts in this channel."


class _PostingPausedError(RateLimitedError):
    """A post has to wait, and later messages for the same channel must wait behind it.

    A plain `RateLimitedError`, as from an edit or a search, delays only its own message.
    """


class SlackSender:
    """The `Receiver` for Slack.

    In shadow mode it mentions nobody. It sends every notice to the first admin as a direct
    message, except for a notice that is addressed to a Slack member by id.
    """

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
        self._recent_post_times: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_BURST))
        self._copies = CopyLimit()
        self._lookups_failing_since: float | None = None
        self._direct_message_errors: dict[str, str] = {}  # the last code logged, by member id
        self._admins_gone: set[str] = set()  # member ids that Slack says have left the workspace
        # The keys of replies that their threads refused. Trying such a thread again could use up
        # each of the channel's turns to post, and an edit must keep the line that names the parent.
        self._refused_replies: deque[str] = deque(maxlen=_MAX_REMEMBERED_REPLIES)

    async def deliver(self, message: Message, thread: Posted | None) -> Posted:
        """Post or edit the message, and return where it is. Raises `NotDeliveredError`.

        If Slack refuses a direct message, the message goes to the channel, except in shadow mode.
        """
        channel = self._channel(message.notice.audience)
        channel_audiences = tuple(
            audience for audience in _CHANNEL_AUDIENCES if self._channel(audience) == channel
        )
        if not _is_in_slack(thread):
            thread = None
        if message.notice.copy_of:
            self._copies.reserve(is_edit=message.posted is not None)
            channel_audiences = ()  # no alert waits behind a copy
        try:
            if person := await self._direct_recipient(message.notice):
                try:
                    conversation = await self._direct_channel(person, message.notice)
                    return await self._post_or_edit(message, conversation, thread)
                except _PostingPausedError as pause:
                    if self._shadow:
                        raise
                    # Each conversation has its own rate limit, so the channels need not wait.
                    raise NotDeliveredError(str(pause), pause.seconds) from None
                except RefusedError as refusal:
                    if self._shadow and refusal.code in _MEMBER_GONE_CODES:
                        self._admins_gone.add(person)
                    if self._shadow or refusal.code in WORKSPACE_CLOSED:
                        raise
                    if message.notice.copy_of and refusal.code in _MEMBER_GONE_CODES:
                        return PRINTED
                    if self._direct_message_errors.get(person) != refusal.code:
                        self._direct_message_errors[person] = refusal.code
                        log.warning("Could not send a direct message to %s: %s", person, refusal)
            elif message.notice.copy_of:
                return PRINTED  # its reader is not in Slack, so there is nobody to mention either
            return await self._post_or_edit(message, channel, thread)
        except RateLimitedError as limit:
            holds = channel_audiences if isinstance(limit, _PostingPausedError) else ()
            raise NotDeliveredError(str(limit), limit.seconds, holds) from None
        except RefusedError as refusal:
            closed_codes = (*_CHANNEL_CLOSED_CODES, *WORKSPACE_CLOSED, "missing_scope")
            holds = channel_audiences if refusal.code in closed_codes else ()
            raise NotDeliveredError(f"{channel}: {refusal}", None, holds) from None
        except SlackError as error:
            # A failure is usually brief, so all other messages wait, to keep their order. If this
            # message may already have reached Slack, they wait only while Slack itself is down.
            is_first_try = message.posted is None and message.tried_at is None
            keeps_order = is_first_try and not message.notice.copy_of
            holds = _ALL_AUDIENCES if keeps_order or not await self._slack_is_up() else ()
            raise NotDeliveredError(str(error), None, holds) from None

    def _channel(self, audience: Audience) -> str:
        if audience == "oncall" and self._settings.oncall_channel:
            return self._settings.oncall_channel
        return self._settings.channel

    async def _direct_recipient(self, notice: Notice) -> str | None:
        """Return the member who gets the notice as a direct message, or None for the channel.

        A notice for a Unix account with no known Slack member goes to the channel.
        """
        if self._shadow and not notice.person:
            if admin := await self._directory.first_admin(self._admins_gone):
                return admin
            self._admins_gone.clear()  # one of them may be back by the next attempt
            raise NotDeliveredError("Shadow mode: slack.admins names nobody who is in Slack.")
        if not notice.to:
            return notice.person
        try:
            return next(iter(await self._directory.people([notice.to])), None)
        except RefusedError as refusal:
            if self._shadow or refusal.code in WORKSPACE_CLOSED:
                raise
            return None  # the lookup may be refused for good, and the notice must not be lost

    async def _direct_channel(self, person: str, notice: Notice) -> str:
        if channel_id := self._messages.channel_id(person):
            return channel_id
        if notice.copy_of:  # `direct_channel` would wait out a rate limit, and the outbox with it
            response = await self._api.call("conversations.open", users=person)
            channel_id = str(response["channel"]["id"])
        else:
            channel_id = await direct_channel(self._api, person)
        self._messages.remember_channel(person, channel_id)
        return channel_id

    async def _slack_is_up(self) -> bool:
        """Probe Slack, to distinguish an outage from a failure that affects only one message."""
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                await self._api.call("auth.test")
        except (SlackError, TimeoutError):
            return False
        return True

    async def _post_or_edit(self, message: Message, channel: str, thread: Posted | None) -> Posted:
        """Edit the message if Slack has it. Otherwise post it, in `thread` if that is possible."""
        is_refused_reply = message.notice.key in self._refused_replies
        card = self._naming_parent(message).notice.card if is_refused_reply else message.notice.card
        posted = message.posted if _is_in_slack(message.posted) else None
        if message.tried_at is not None:  # an earlier post may have arrived
            found = await self._find_earlier_post(message, channel, thread)
            if found and message.revision == 1:  # the message has not changed since that post
                return found
            posted = found or posted
        people: list[str] = []
        # A direct message notifies its recipient without a mention.
        if not self._shadow and not is_direct_channel(channel):
            members = [*await self._members_to_mention(card), *message.notice.members]
            people = [*dict.fromkeys(members), *self._groups_to_mention(card)]
        if posted:
            try:
                # Unlike a post, an edit turns a bare @name into a mention unless parse="none".
                await self._send(
                    "chat.update", card, people, channel=posted.channel, ts=posted.ts, parse="none"
                )
            except RefusedError as refusal:
                if refusal.code not in _NOT_EDITABLE_CODES:
                    raise
            else:
                return posted
        if thread and not is_refused_reply:
            try:
                return await self._post(message, people, thread.channel, thread)
            except RefusedError as refusal:
                # The thread may be in a channel that the settings no longer name. If that channel
                # is closed to the bot, post in the current channel instead.
                is_current = thread.channel in (channel, self._messages.channel_id(channel))
                is_abandoned = refusal.code in _CHANNEL_CLOSED_CODES and not is_current
                if refusal.code not in _THREAD_CLOSED_CODES and not is_abandoned:
                    raise
                self._refused_replies.append(message.notice.key)
        return await self._post(self._naming_parent(message), people, channel, None)

    def _naming_parent(self, message: Message) -> Message:
        """Add the parent's title to a reply, which would make no sense outside its thread."""
        notice = message.notice
        if (parent := self._messages.get(notice.thread or "")) is None:
            return message
        lines = (f"In reply to: {parent.notice.card.title}", *notice.card.lines)
        return replace(message, notice=replace(notice, card=replace(notice.card, lines=lines)))

    def _groups_to_mention(self, card: Card) -> list[str]:
        """If the card calls on-call, return the on-call group, or else the admins' groups."""
        if not card.calls_oncall:
            return []
        if group := self._settings.oncall_group or self._settings.oncall:
            return [group]
        return [entry for entry in self._settings.admins if is_group_id(entry)]

    async def _members_to_mention(self, card: Card) -> list[str]:
        """Return the Slack ids of the Unix accounts that the card mentions.

        If the lookup fails, the message waits for up to `_MENTION_WAIT_S`, because a mention that
        is added by a later edit notifies nobody. After that, unless Slack is down, the message
        mentions only the members who are already known.
        """
        try:
            people = await self._directory.people(card.mention)
        except SlackError as error:
            now = time.monotonic()
            self._lookups_failing_since = self._lookups_failing_since or now
            pause_s = error.seconds if isinstance(error, RateLimitedError) else _MENTION_WAIT_S / 6
            if now + pause_s <= self._lookups_failing_since + _MENTION_WAIT_S:
                raise _PostingPausedError(pause_s) from None
            if not await self._slack_is_up():
                self._lookups_failing_since = None
                raise NotDeliveredError(str(error), None, _ALL_AUDIENCES) from None
            log.warning("Could not look up %s for a mention: %s", ", ".join(card.mention), error)
            return self._directory.known_people(card.mention)
        self._lookups_failing_since = None
        return people

    async def _post(
        self, message: Message, people: list[str], channel: str, thread: Posted | None
    ) -> Posted:
        key = message.notice.key
        self._reserve_post(channel)
        # Record the attempt first. After a crash during the call, the restarted bot then searches
        # for this post before it posts again.
        self._messages.mark_tried(key, message.tried_at or self._api.now())
        try:
            response = await self._send(
                "chat.postMessage",
                message.notice.card,
                people,
                channel=channel,
                thread_ts=thread.ts if thread else None,
                metadata={"event_type": _METADATA_TYPE, "event_payload": {"key": key}},
                unfurl_links=False,
                unfurl_media=False,
            )
        except SlackError as error:
            if not isinstance(error, OutcomeUnknownError):
                # This attempt certainly posted nothing, so restore the earlier record.
                self._messages.mark_tried(key, message.tried_at)
            if isinstance(error, RateLimitedError):
                raise _PostingPausedError(error.seconds) from None
            raise
        self._messages.remember_channel(channel, response["channel"])
        log.info("Posted: %s", strip_control_chars(message.notice.card.title))
        return Posted(response["channel"], response["ts"])

    async def _send(self, method: str, card: Card, people: list[str], **arguments: object) -> Json:
        """Call `method` with the card as blocks, or as plain text if Slack rejects the blocks."""
        try:
            return await self._api.call(method, **render(card, people), **arguments)
        except RefusedError as refusal:
            if refusal.code not in BAD_BLOCKS:
                raise
        return await self._api.call(method, **render_plainly(card, people), **arguments)

    def _reserve_post(self, channel: str) -> None:
        """Count one post against the channel's rate limit, or raise `_PostingPausedError`."""
        try:
            self._api.check_allowed("chat.postMessage")
        except RateLimitedError as limit:
            raise _PostingPausedError(limit.seconds) from None
        recent = self._recent_post_times[self._messages.channel_id(channel) or channel]
        now = time.monotonic()
        if len(recent) == _BURST and (wait_s := recent[0] + _BURST - now) > 0:
            raise _PostingPausedError(wait_s)
        recent.append(now)

    async def _find_earlier_post(
        self, message: Message, channel: str, thread: Posted | None
    ) -> Posted | None:
        """Search Slack for a post of this message whose response was lost.

        Slack has no idempotency key for posts, so each post carries its notice's key as metadata.
        """
        if thread and (
            found := await self._search(message, "conversations.replies", thread.channel, thread.ts)
        ):
            return found
        # Search the channel for a reply too: Slack posts it there if its thread was deleted.
        return await self._search(message, "conversations.history", await self._channel_id(channel))

    async def _search(
        self, message: Message, method: str, channel_id: str, thread_ts: str | None = None
    ) -> Posted | None:
        """Page through the recent posts of a channel or thread for one with the message's key."""
        query: Json = {"channel": channel_id, "include_all_metadata": True, "limit": 200}
        query["oldest"] = f"{(message.tried_at or 0) - _SEARCH_MARGIN_S:.6f}"
        if thread_ts:
            query["ts"] = thread_ts
        while True:
            try:
                page = await self._api.call(method, **query)
            except RefusedError:
                # The app cannot read the channel. A duplicate is better than a lost message.
                return None
            for post in page["messages"]:
                key = post.get("metadata", {}).get("event_payload", {}).get("key")
                found = Posted(channel_id, post["ts"])
                # Skip an older copy that could not be edited, which has the same key.
                if key == message.notice.key and found != message.posted:
                    return found
            query["cursor"] = page.get("response_metadata", {}).get("next_cursor")
            if not query["cursor"]:
                return None

    async def _channel_id(self, channel: str) -> str:
        """Return the channel's id, which a search needs. Posts a greeting if the id is unknown.

        The only other way to get the id from a name is to list every channel in the workspace.
        """
        if known := self._messages.channel_id(channel):
            return known
        if is_channel_id(channel):
            return channel
        self._reserve_post(channel)
        response = await self._api.call("chat.postMessage", channel=channel, text=_GREETING)
        self._messages.remember_channel(channel, response["channel"])
        return str(response["channel"])


def _is_in_slack(posted: Posted | None) -> bool:
    """Return whether a message was posted to Slack, and not printed before Slack was set up."""
    return posted is not None and posted != PRINTED
