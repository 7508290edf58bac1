"""Checks a message's blocks against Slack's documented rules and limits."""

from collections.abc import Callable, Iterator
from typing import Any

Json = dict[str, Any]
Rule = Callable[[Any, str], None]


class RefusalError(Exception):
    """A Slack error. One with a `detail` is the bot's own mistake and counts as a violation."""

    def __init__(self, error: str, detail: str = "") -> None:
        super().__init__(f"{error}: {detail}")
        self.error, self.detail = error, detail


def need(condition: object, error: str, detail: str = "") -> None:
    if not condition:
        raise RefusalError(error, detail)


def _rule(test: Callable[[Any], object], expected: str) -> Rule:
    return lambda value, at: need(test(value), "invalid_blocks", f"{at} must be {expected}")


def _string(limit: int) -> Rule:
    return _rule(lambda v: isinstance(v, str) and 0 < len(v) <= limit, f"1 to {limit} characters")


def _array(item: Rule, limit: int) -> Rule:
    def check(value: Any, at: str) -> None:
        sized = _rule(lambda v: isinstance(v, list) and 0 < len(v) <= limit, f"1 to {limit} items")
        sized(value, at)
        for index, each in enumerate(value):
            item(each, f"{at}/{index}")

    return check


def _object(required: str, **fields: Rule) -> Rule:
    """`required` is a space-separated list of keys, in which `a|b` means either."""

    def check(value: Any, at: str) -> None:
        _rule(lambda v: isinstance(v, dict), "an object")(value, at)
        for keys in required.split():
            need(value.keys() & set(keys.split("|")), "invalid_blocks", f"{at} lacks {keys}")
        for key, each in value.items():
            need(key in fields, "invalid_blocks", f"{at}/{key} is not a known property")
            fields[key](each, f"{at}/{key}")

    return check


def _typed(**kinds: Rule) -> Rule:
    def check(value: Any, at: str) -> None:
        _rule(lambda v: isinstance(v, dict) and str(v.get("type")) in kinds, " or ".join(kinds))(
            value, at
        )
        kinds[value["type"]]({k: v for k, v in value.items() if k != "type"}, at)

    return check


def _texts(limit: int) -> dict[str, Rule]:
    return {
        "plain_text": _object("text", text=_string(limit), emoji=_BOOL),
        "mrkdwn": _object("text", text=_string(limit), verbatim=_BOOL),
    }


def _plain(limit: int) -> Rule:
    return _typed(plain_text=_texts(limit)["plain_text"])


_ANY, _ID, _URL = _rule(lambda _: True, ""), _string(255), _string(3000)
_BOOL = _rule(lambda v: isinstance(v, bool), "a boolean")
_STYLE = _rule(lambda v: v in ("primary", "danger"), "primary or danger")
_CONFIRM = _object(
    "title text confirm deny",
    title=_plain(100),
    text=_typed(**_texts(300)),
    confirm=_plain(30),
    deny=_plain(30),
    style=_STYLE,
)
_OPTION = _object(
    "text value", text=_plain(75), value=_string(150), description=_plain(75), url=_URL
)
_PICTURE = {
    "alt_text": _string(2000),
    "image_url": _URL,
    "slack_file": _object("id|url", id=_ID, url=_URL),
}
_IMAGE = _object("alt_text image_url|slack_file", **_PICTURE)
_RICH = _object("elements", block_id=_ID, elements=_array(_ANY, 1000))
_CELL = _typed(
    raw_text=_object("text", text=_string(10_000)),
    rich_text=_RICH,
    raw_number=_object("value", value=_ANY, text=_string(10_000)),
)
CONTROLS = {
    "button": _object(
        "text",
        text=_plain(75),
        action_id=_ID,
        value=_string(2000),
        url=_URL,
        style=_STYLE,
        confirm=_CONFIRM,
        accessibility_label=_string(75),
    ),
    "overflow": _object("options", action_id=_ID, options=_array(_OPTION, 5), confirm=_CONFIRM),
    "static_select": _object(
        "options",
        action_id=_ID,
        options=_array(_OPTION, 100),
        confirm=_CONFIRM,
        placeholder=_plain(150),
        initial_option=_OPTION,
    ),
}
_BLOCK = _typed(
    section=_object(
        "text|fields",
        block_id=_ID,
        text=_typed(**_texts(3000)),
        expand=_BOOL,
        fields=_array(_typed(**_texts(2000)), 10),
        accessory=_typed(image=_IMAGE, **CONTROLS),
    ),
    header=_object("text", block_id=_ID, text=_plain(150), level=_ANY),
    context=_object(
        "elements", block_id=_ID, elements=_array(_typed(image=_IMAGE, **_texts(3000)), 10)
    ),
    actions=_object("elements", block_id=_ID, elements=_array(_typed(**CONTROLS), 25)),
    divider=_object("", block_id=_ID),
    image=_object("alt_text image_url|slack_file", block_id=_ID, title=_plain(2000), **_PICTURE),
    table=_object(
        "rows", block_id=_ID, rows=_array(_array(_CELL, 20), 100), column_settings=_array(_ANY, 20)
    ),
    markdown=_object("text", block_id=_ID, text=_string(12_000)),
    rich_text=_RICH,
)


def check_blocks(blocks: Any, limit: int = 50) -> None:
    """Raise `RefusalError` unless the blocks are modelled above and fit Slack's limits."""
    need(isinstance(blocks, list), "invalid_blocks_format", "blocks must be an array")
    if blocks:
        _array(_BLOCK, limit)(blocks, "/blocks")
    for key, group in [
        ("block_id", blocks),
        *(("action_id", list(nodes(block))) for block in blocks),
    ]:
        ids = [node[key] for node in group if key in node]
        need(len(ids) == len(set(ids)), "invalid_blocks", f"{key} repeated in {ids}")
    for menu in (node for node in nodes(blocks) if "options" in node):
        values = [option["value"] for option in menu["options"]]
        need(len(values) == len(set(values)), "invalid_blocks", f"a value repeated in {values}")
        initial = menu.get("initial_option", menu["options"][0])
        need(initial in menu["options"], "invalid_blocks", "initial_option is not an option")
    tables = [block for block in blocks if block["type"] == "table"]
    need(len(tables) <= 1, "invalid_blocks", "only_one_table_allowed")
    need(sum(map(len, strings(tables))) <= 10_000, "invalid_blocks", "table over 10,000 characters")


def nodes(value: Any) -> Iterator[Json]:
    """Every object within `value`, in order, except confirmation dialogs."""
    if isinstance(value, dict):
        yield value
        value = [each for key, each in value.items() if key != "confirm"]
    for each in value if isinstance(value, list) else ():
        yield from nodes(each)


def strings(value: Any) -> Iterator[str]:
    for node in nodes(value):
        block_kit = "type" in node or isinstance(node.get("text"), dict)
        keys = ["text"] if block_kit else ["pretext", "title", "text", "value", "footer"]
        yield from (node[key] for key in keys if isinstance(node.get(key), str) and node[key])


def flag(value: object) -> bool:
    return str(value).lower() in ("1", "true")
