"""Cards as Block Kit, within Slack's limits. Only the mentions given here are ever live."""

from collections.abc import Iterator, Sequence

from bot.cards import Button, Card, folded, harmless, shorten
from bot.slack.api import Json

_SECTION = 2900  # of 3,000
_ALL_BLOCKS = 9000  # undocumented; refusals start near 11,000
_TITLE = 1500
_LINE = 1000
_PHONE_COLUMNS = 42
_CELL = 200  # one long cell would push every row's later columns off its line
_BUTTONS, _LABEL, _VALUE = 25, 75, 2000
_FALLBACK = 3500  # of the 4,000 that an edit allows
_SIGNS = {"trouble": ":red_circle: ", "good": ":white_check_mark: ", "info": ""}


def render(card: Card, people: Sequence[str] = ()) -> Json:
    """`people` are the Slack ids of the members and groups to mention."""
    mentions = "".join(f" <{'!subteam^' if each[0] == 'S' else '@'}{each}>" for each in people[:25])
    title = _escape(harmless(card.title), _TITLE)
    blocks = [_markup(f"{_SIGNS[card.tone]}*{title.replace('*', '∗')}*{mentions}")]
    room = _ALL_BLOCKS - len(title) - len(mentions)
    for lines in (card.lines, _facts(card)):
        for text in _packed([_escape(harmless(line), _LINE) for line in lines], room):
            blocks.append({"type": "section", "text": _plain(text)})
            room -= len(text)
    for lines in (_table(card), harmless(card.excerpt, lines=True).splitlines()):
        # A backtick in a log or a name would end the fence.
        for text in _packed([_escape(line.replace("`", "'"), _LINE) for line in lines], room):
            blocks.append(_markup(f"```\n{text}\n```"))
            room -= len(text)
    blocks += _actions(card.buttons)
    # Phones show only `text`.
    return {"text": f"{title}{mentions}", "blocks": blocks}


def render_plainly(card: Card, people: Sequence[str] = ()) -> Json:
    """For when Slack refuses the blocks."""
    lines = (*card.lines, *_facts(card), *_table(card), card.excerpt)
    body = _escape(harmless("\n".join(lines), lines=True), _FALLBACK - _TITLE - 400)
    return {"text": f"{render(card, people)['text']}\n{body}".strip()}


def _facts(card: Card) -> list[str]:
    return [f"{name}: {value}" for name, value in card.facts]


def _table(card: Card) -> list[str]:
    columns = max(map(len, card.table), default=0)
    padded = ((*row, *[""] * (columns - len(row))) for row in card.table)
    return folded([[shorten(cell, _CELL) for cell in row] for row in padded], _PHONE_COLUMNS)


def _escape(text: str, most: int) -> str:
    escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    if len(escaped) <= most:
        return escaped
    head, ampersand, tail = escaped[: most - 1].rpartition("&")
    return (head if ampersand and ";" not in tail else head + ampersand + tail) + "…"


def _packed(lines: list[str], room: int) -> Iterator[str]:
    """Whole lines in as few sections as will hold them, saying how many did not fit."""
    section = ""
    for number, line in enumerate(lines):
        room -= len(line) + 1
        shown = line if room >= 0 else f"… and {len(lines) - number} more lines"
        if len(section) + len(shown) >= _SECTION:
            if section.strip():
                yield section
            section = ""
        section += f"\n{shown}" if section else shown
        if room < 0:
            break
    if section.strip():
        yield section


def _markup(text: str) -> Json:
    # Without `verbatim`, a bare @here in someone's text becomes a mention.
    return {"type": "section", "text": {"type": "mrkdwn", "text": text, "verbatim": True}}


def _plain(text: str) -> Json:
    return {"type": "plain_text", "text": text, "emoji": False}


def _actions(buttons: Sequence[Button]) -> Iterator[Json]:
    """A shortened value would name something else, so a button with too long a one is left out."""
    rows: list[dict[str, Json]] = []
    for button in [each for each in buttons if len(each.value) <= _VALUE][:_BUTTONS]:
        if not rows or button.action in rows[-1]:  # an action may appear once in a block
            rows.append({})
        rows[-1][button.action] = _button(button)
    return ({"type": "actions", "elements": list(row.values())} for row in rows)


def _button(button: Button) -> Json:
    label = _plain(_escape(harmless(button.label).strip() or "…", _LABEL))
    element = {"type": "button", "action_id": button.action, "text": label}
    optional = {"value": button.value, "style": button.style}
    return element | {name: value for name, value in optional.items() if value}
