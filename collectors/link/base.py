"""The two ends of a link."""

import uuid
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Protocol

from collectors.events import Event
from collectors.requests import Answer, Request

Publish = Callable[[Event], Awaitable[None]]
"""Takes a collector's event towards the bot."""

Ask = Callable[[Request], Awaitable[Answer]]
"""Takes the bot's request to one collector, and brings back the answer."""


def numbered(publish: Publish) -> Publish:
    """The link to a bot in the same process. Like the others, it numbers what it carries."""
    stream, numbers = uuid.uuid4().hex, count()
    return lambda event: publish(event.model_copy(update={"stream": stream, "seq": next(numbers)}))


class TurnedAwayError(Exception):
    """The bot will not have this collector. The text says why and how to mend it."""


class Link(Protocol):
    """A collector's way to a bot on another machine. All its times are on the node's clock."""

    async def publish(self, event: Event) -> None:
        """Never waits for the network."""

    async def run(self, answer: Ask) -> None:
        """Stay connected until cancelled. Raises `ConfigError` or `TurnedAwayError`."""

    async def flush(self) -> None:
        """Wait until the bot has all that was published, or is out of reach."""
