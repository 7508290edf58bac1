"""The interfaces through which a collector and the bot use a link."""

import uuid
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Protocol

from collectors.events import Event
from collectors.requests import Answer, Request

Publish = Callable[[Event], Awaitable[None]]
"""A function that sends a collector's event to the bot."""

Ask = Callable[[Request], Awaitable[Answer]]
"""A function that gives the bot's request to one collector, and returns the answer."""


def numbered(publish: Publish) -> Publish:
    """Wrap `publish` so that it sets each event's `stream` and `seq`, as every link does.

    This serves as the link of a collector that runs inside the bot's process.
    """
    stream, seqs = uuid.uuid4().hex, count()
    return lambda event: publish(event.model_copy(update={"stream": stream, "seq": next(seqs)}))


class LinkRejectedError(Exception):
    """The bot has rejected this collector. The message gives the cause and the fix."""


class Link(Protocol):
    """A collector's connection to a bot on another machine.

    The collector sees every time on the node's own clock. The link converts to and from the bot's.
    """

    async def publish(self, event: Event) -> None:
        """Queue the event for sending. This never waits for the network."""

    async def run(self, answer: Ask) -> None:
        """Send events and pass requests to `answer`, reconnecting as needed, until cancelled.

        Raises `ConfigError` or `LinkRejectedError` when retrying cannot help.
        """

    async def flush(self) -> None:
        """Wait until every published event has been acknowledged, or the link is down."""
