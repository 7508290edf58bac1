"""The app's Home tab.

A click there has no response URL, so its reply takes the page's place until Back is pressed. A
modal would have to open within 3 s of the click, and a log or a restart's plan can take longer.
"""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from bot.slack.api import (
    Json,
    OutcomeUnknownError,
    RateLimitedError,
    SlackApi,
    SlackError,
    UnreachableError,
)
from bot.slack.blocks import card_blocks
from bot.slack.controls import action_blocks
from bot.slack.texts import plain_text
from bot.text.cards import Button, Card
from collectors.common.backoff import next_delay_s

log = logging.getLogger(__name__)

SHOW_HOME = "show_home"  # the action of Refresh and Back

# Slack allows a view 100 blocks: four cards of this size with their headings, and Refresh.
_MAX_CARD_BLOCKS = 23
_ATTEMPTS = 4
_RETRY_S = 1.0  # the first back-off delay


def home_view(cards: Mapping[str, Card]) -> Json:
    """Return the view that shows each card below its heading."""
    blocks = list(action_blocks([Button("Refresh", SHOW_HOME, "")]))
    for heading, card in cards.items():
        blocks.append({"type": "header", "text": plain_text(heading)})
        blocks += card_blocks(card, max_blocks=_MAX_CARD_BLOCKS, open_buttons=True)
    return {"type": "home", "blocks": blocks}


def reply_view(card: Card) -> Json:
    """Return the view that shows the reply to a click."""
    back = action_blocks([Button("Back", SHOW_HOME, "")])
    return {"type": "home", "blocks": [*back, *card_blocks(card)]}


@dataclass
class _Tab:
    """The state of one member's tab, while anything is waiting to be shown there."""

    visits: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Visit:
    """One opening of a member's tab, or one click there. Only their latest visit may change it."""

    def __init__(self, api: SlackApi, person: str, tab: _Tab) -> None:
        tab.visits += 1
        self._api, self._person, self._tab, self._number = api, person, tab, tab.visits

    async def show(self, view: Json) -> None:
        """Publish the view, unless the member has moved on. A failure is only logged."""
        delay_s = 0.0
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                async with self._tab.lock:  # so that an earlier view cannot arrive last
                    if self._number == self._tab.visits:
                        await self._api.call("views.publish", user_id=self._person, view=view)
                return
            except SlackError as error:
                is_passing = isinstance(
                    error, RateLimitedError | OutcomeUnknownError | UnreachableError
                )
                if attempt == _ATTEMPTS or not is_passing:
                    log.warning("Could not update a Home tab: %s", error)
                    return
                delay_s = next_delay_s(delay_s, first_s=_RETRY_S)
                await asyncio.sleep(
                    error.seconds if isinstance(error, RateLimitedError) else delay_s
                )


class HomeTabs:
    """Every member's Home tab."""

    def __init__(self, api: SlackApi) -> None:
        self._api = api
        self._tabs: WeakValueDictionary[str, _Tab] = WeakValueDictionary()

    def visit(self, person: str) -> Visit:
        return Visit(self._api, person, self._tabs.setdefault(person, _Tab()))
