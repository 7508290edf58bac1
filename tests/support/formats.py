"""Lists every field that gpuward stores or transmits, with its path and JSON type.

Run `python -m tests.support.formats` to add new fields to the pinned list. It never removes a line.
"""

from pathlib import Path
from typing import get_args

from pydantic import TypeAdapter

from bot.alerts.alert import Alert
from bot.alerts.board import Board
from bot.cancel.record import Cancel
from bot.state.node import Node
from bot.state.run import Run
from bot.store.archive.inbox import KINDS
from bot.store.deliveries import OutgoingAlert
from bot.text.cards import Notice
from collectors.cancel.plans import Plan
from collectors.events import Event
from collectors.link.frames import Frame
from collectors.requests import Request

PINNED = Path(__file__).parents[1] / "fixtures/formats.txt"
REQUIRED = "required"


def _by_tag(prefix, union, tag):
    return {f"{prefix}:{model.model_fields[tag].default}": model for model in get_args(union)}


RECORDS = {
    "db:nodes": Node,
    "db:runs": Run,
    "db:alerts": Alert,
    "db:cancels": Cancel,
    "db:board": Board,
    "db:messages": Notice,
    "db:deliveries": OutgoingAlert,
    **{f"archive:{kind}": record_type for record_type, kind in KINDS.items()},
    "collector:plan": Plan,
    **_by_tag("event", Event, "type"),
    **_by_tag("request", Request, "type"),
    **_by_tag("frame", Frame, "kind"),
}


def describe(name, record_type):
    """One `PATH FACT` line for each JSON type, each allowed value and each required field."""
    schema = TypeAdapter(record_type).json_schema()
    return set(_walk(name, schema, schema.get("$defs", {})))


def _walk(path, schema, definitions):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for option in schema.get("anyOf", ()):
        yield from _walk(path, option, definitions)
    if "type" in schema:
        yield f"{path} {schema['type']}"
    for value in schema.get("enum", ()):
        yield f"{path} ={value}"
    for name, field in schema.get("properties", {}).items():
        yield from _walk(f"{path}.{name}", field, definitions)
    for name in schema.get("required", ()):
        yield f"{path}.{name} {REQUIRED}"
    for index, item in enumerate(schema.get("prefixItems", ())):
        yield from _walk(f"{path}.{index}", item, definitions)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            yield from _walk(f"{path}.*", schema[key], definitions)


def current():
    return {line for name, record_type in RECORDS.items() for line in describe(name, record_type)}


def pinned():
    return set(PINNED.read_text().splitlines())


def breaking_changes(before, after):
    """The differences after which data in the `before` format would not load whole."""
    paths = {line.split()[0] for line in before}
    gone = [line for line in before - after if not line.endswith(REQUIRED)]
    # A required field is harmless inside a new object, because old data holds no such object.
    newly_required = [
        line
        for line in after - before
        if line.endswith(REQUIRED) and line.rpartition(".")[0] in paths
    ]
    return sorted(
        [f"removed: {line}" for line in gone] + [f"added: {line}" for line in newly_required]
    )


if __name__ == "__main__":
    now = current()
    if problems := breaking_changes(pinned(), now):
        raise SystemExit("\n".join(["These changes need a migration:", *problems]))
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | now)))
