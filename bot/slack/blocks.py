"""Renders cards as Block Kit messages that suit a phone, within Slack's size limits.

All text in a card is escaped. A message mentions only the ids that the caller passes as `people`.
"""

from collections.abc import Sequence
from dataclasses import replace

from bot.slack.api import Json
from bot.slack.controls import action_blocks, menu_blocks
from bot.slack.ids import is_group_id
from bot.slack.items import item_blocks
from bot.slack.texts import (
    count_chars,
    escape,
    escape_line,
    mrkdwn_section,
    pack_sections,
    plain_section,
)
from bot.text.cards import Card, align_columns, rows_as_items, strip_control_chars

_MAX_MESSAGE_CHARS = 9000  # Slack's limit is undocumented; it starts to refuse near 11,000
_MAX_PLAIN_MESSAGE_CHARS = 3500  # Slack allows 4,000 in an edit
_MAX_MESSAGE_BLOCKS = 50
_MAX_TITLE_CHARS = 1500
_MAX_SUMMARY_CHARS = 400
# A phone wraps the longer lines of a code block, which breaks a table's columns.
_PHONE_COLUMNS = 36
_MAX_MENTIONS = 25
_MENTIONS_CHARS = 400  # the space kept for mentions in a plain message
_TONE_EMOJI = {"trouble": ":red_circle: ", "good": ":white_check_mark: ", "info": ""}


def render(card: Card, people: Sequence[str] = ()) -> Json:
    """Return the `text` and `blocks` arguments of a message that shows the card.

    `people` are the Slack ids of the members and groups to mention.
    """
    return {"text": _push_text(card, people), "blocks": card_blocks(card, people)}


def render_plainly(card: Card, people: Sequence[str] = ()) -> Json:
    """Return the card as a text-only message, for use when Slack rejects the blocks."""
    card = _for_phone(card)
    items = (line for item in card.items for line in item.all_lines)
    lines = (*card.lines, *_facts(card), *align_columns(card.table), *items, card.excerpt)
    max_body_chars = _MAX_PLAIN_MESSAGE_CHARS - _MAX_TITLE_CHARS - _MENTIONS_CHARS
    body = escape(strip_control_chars("\n".join(lines), lines=True), max_body_chars)
    return {"text": f"{_push_text(card, people)}\n{body}".strip()}


def card_blocks(
    card: Card,
    people: Sequence[str] = (),
    *,
    max_blocks: int = _MAX_MESSAGE_BLOCKS,
    open_buttons: bool = False,
) -> list[Json]:
    """Return the blocks that show the card. Its list is cut short to fit `max_blocks`.

    With `open_buttons`, the buttons of the list's items are all visible, instead of in menus.
    """
    card = _for_phone(card)
    # An asterisk in the title would end the bold text, so a look-alike takes its place.
    title = escape_line(card.title, _MAX_TITLE_CHARS).replace("*", "∗")
    blocks = [mrkdwn_section(f"{_TONE_EMOJI[card.tone]}*{title}*{_mentions(people)}")]
    controls = [*menu_blocks(card.menus), *action_blocks(card.buttons)]

    def chars_left() -> int:
        return _MAX_MESSAGE_CHARS - count_chars([blocks, controls])

    for lines in (card.lines, _facts(card)):
        blocks += map(plain_section, pack_sections(list(map(escape_line, lines)), chars_left()))
    excerpt = strip_control_chars(card.excerpt, lines=True).splitlines()
    for lines in (align_columns(card.table), excerpt):
        # A backtick in a log or a name could end the code block.
        escaped = [escape(line.replace("`", "'")) for line in lines]
        for text in pack_sections(escaped, chars_left()):
            blocks.append(mrkdwn_section(f"```\n{text}\n```"))
    blocks_left = max_blocks - len(blocks) - len(controls)
    blocks += item_blocks(card.items, blocks_left, chars_left(), open_buttons=open_buttons)
    return [*blocks, *controls]


def _push_text(card: Card, people: Sequence[str]) -> str:
    """Return a message's top-level text, which is all that a push notification shows."""
    text = escape_line(card.title, _MAX_TITLE_CHARS) + _mentions(people)
    return f"{text}\n{escape_line(card.summary, _MAX_SUMMARY_CHARS)}" if card.summary else text


def _for_phone(card: Card) -> Card:
    """Return the card as a chat shows it: with its list, and with no wide table."""
    if card.items:
        card = replace(card, excerpt="") if card.excerpt else replace(card, table=())
    column_count = max(map(len, card.table), default=0)
    table = tuple(row + ("",) * (column_count - len(row)) for row in card.table)
    if all(len(line) <= _PHONE_COLUMNS for line in align_columns(table)):
        return replace(card, table=table)
    return replace(card, table=(), items=(*rows_as_items(table), *card.items))


def _mentions(people: Sequence[str]) -> str:
    return "".join(
        f" <!subteam^{slack_id}>" if is_group_id(slack_id) else f" <@{slack_id}>"
        for slack_id in people[:_MAX_MENTIONS]
    )


def _facts(card: Card) -> list[str]:
    return [f"{name}: {value}" for name, value in card.facts]
