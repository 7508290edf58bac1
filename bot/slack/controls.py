"""Renders buttons and menus as Block Kit elements, and reads which of them was pressed."""

from collections.abc import Iterable, Iterator, Sequence

from bot.slack.api import Json
from bot.slack.texts import label, plain_text
from bot.text.cards import Button, Menu

_MAX_BUTTONS = 25
_MAX_LABEL_CHARS = 75
_MAX_VALUE_CHARS = 2000
_MAX_MENUS = 15
_MAX_QUESTION_CHARS = 200
_MAX_MENU_OPTIONS = 100
_MAX_OVERFLOW_OPTIONS = 5
_MAX_OPTION_VALUE_CHARS = 150
# The action id of every overflow menu. Each option's value holds a button's action and value.
_OVERFLOW = "overflow"


def pressed(action: Json) -> tuple[str, str]:
    """Return the action and the value of the button or option that a click's payload names."""
    if "selected_option" not in action:
        return action["action_id"], action.get("value", "")
    value = (action["selected_option"] or {}).get("value", "")
    if action["action_id"] == _OVERFLOW:
        name, _, value = value.partition(" ")
        return name, value
    return action["action_id"], value


def action_blocks(buttons: Sequence[Button]) -> Iterator[Json]:
    """Lay the buttons out in `actions` blocks."""
    rows: list[dict[str, Json]] = []
    for button in _usable(buttons):
        if not rows or button.action in rows[-1]:  # an action id must be unique within a block
            rows.append({})
        rows[-1][button.action] = _button(button)
    return ({"type": "actions", "elements": list(row.values())} for row in rows)


def accessory(buttons: Sequence[Button]) -> Json | None:
    """Return one element that offers all the buttons, or None if they do not fit in one."""
    buttons = _usable(buttons)
    if len(buttons) == 1:
        return _button(buttons[0])
    options = _options((each.label, f"{each.action} {each.value}") for each in buttons)
    if buttons and len(buttons) == len(options) <= _MAX_OVERFLOW_OPTIONS:
        return {"type": "overflow", "action_id": _OVERFLOW, "options": options}
    return None


def menu_blocks(menus: Sequence[Menu]) -> Iterator[Json]:
    """Yield a section for each menu, with its answers in a drop-down list."""
    for menu in menus[:_MAX_MENUS]:
        if not (options := _options(menu.options)[:_MAX_MENU_OPTIONS]):
            continue
        select: Json = {"type": "static_select", "action_id": menu.action, "options": options}
        select["placeholder"] = plain_text("Choose")
        if current := next((each for each in options if each["value"] == menu.selected), None):
            select["initial_option"] = current
        question = label(menu.label, _MAX_QUESTION_CHARS)
        yield {"type": "section", "text": question, "accessory": select}


def _options(pairs: Iterable[tuple[str, str]]) -> list[Json]:
    """Turn pairs of label and value into options, leaving out those whose value Slack refuses."""
    texts = {value: text for text, value in pairs}  # Slack refuses a repeated value
    return [
        {"text": label(text, _MAX_LABEL_CHARS), "value": value}
        for value, text in texts.items()
        if 0 < len(value) <= _MAX_OPTION_VALUE_CHARS
    ]


def _usable(buttons: Sequence[Button]) -> list[Button]:
    # A button whose value is too long is left out. A shortened value could name something else.
    return [button for button in buttons if len(button.value) <= _MAX_VALUE_CHARS][:_MAX_BUTTONS]


def _button(button: Button) -> Json:
    text = label(button.label, _MAX_LABEL_CHARS)
    element = {"type": "button", "action_id": button.action, "text": text}
    optional = {"value": button.value, "style": button.style}
    return element | {name: value for name, value in optional.items() if value}
