"""Renders a card's list as Block Kit sections, which wrap to the width of any screen."""

from collections.abc import Sequence

from bot.slack.api import Json
from bot.slack.controls import accessory, action_blocks
from bot.slack.texts import (
    count_chars,
    escape_line,
    fits_section,
    pack_sections,
    plain_section,
    plain_text,
)
from bot.text.cards import Item

_MAX_ITEM_CHARS = 2500  # so that an item fits in one section


def item_blocks(
    items: Sequence[Item], blocks_left: int, chars_left: int, *, open_buttons: bool = False
) -> list[Json]:
    """Lay out as many items as fit, followed by the number that were left out.

    An item's buttons are in a menu beside it. With `open_buttons`, they are in a row below it.
    """
    blocks: list[Json] = []
    shared_text = ""  # of the last section, if it has no buttons
    for number, item in enumerate(items):
        text = _text(item)
        # A message has few blocks, so neighbours without buttons share a section.
        shares = bool(shared_text) and not item.buttons and fits_section(shared_text, text)
        added = _blocks(text, item, open_buttons=open_buttons)
        chars_left -= count_chars(added) + 2
        blocks_needed = len(blocks) + (0 if shares else len(added))
        if number < len(items) - 1:
            blocks_needed += 1  # for the count
        if chars_left < 0 or blocks_needed > blocks_left:
            count = plain_text(f"… and {len(items) - number:,} more")
            return [*blocks, {"type": "context", "elements": [count]}]
        if shares:
            shared_text += f"\n\n{text}"
            blocks[-1] = _section(shared_text)
        else:
            shared_text = "" if item.buttons else text
            blocks += added
    return blocks


def _text(item: Item) -> str:
    lines = [escape_line(line).strip() for line in item.all_lines]
    return next(pack_sections([line for line in lines if line], _MAX_ITEM_CHARS), "…")


def _blocks(text: str, item: Item, *, open_buttons: bool) -> list[Json]:
    beside = None if open_buttons and len(item.buttons) > 1 else accessory(item.buttons)
    if beside:
        return [_section(text) | {"accessory": beside}]
    return [_section(text), *action_blocks(item.buttons)]


def _section(text: str) -> Json:
    return plain_section(text) | {"expand": True}  # Slack would hide all but its first lines
