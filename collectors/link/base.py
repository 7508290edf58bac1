"""The two ends of a link."""

from collections.abc import Awaitable, Callable

from collectors.events import Event
from collectors.requests import Answer, Request

Publish = Callable[[Event], Awaitable[None]]
"""Takes a collector's event towards the bot."""

Ask = Callable[[Request], Awaitable[Answer]]
"""Takes the bot's request to one collector, and brings back the answer."""
