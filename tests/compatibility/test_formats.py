"""Field names are the stored format and the wire format, so renaming one loses users' data."""

from dataclasses import field, make_dataclass
from typing import Literal

import pytest

from tests.support import formats


def test_every_pinned_field_keeps_its_name_and_type():
    changes = formats.breaking_changes(formats.pinned(), formats.current())
    assert changes == [], "Undo these, or add a migration: see docs/compatibility.md."


def test_every_field_is_pinned():
    new = sorted(formats.current() - formats.pinned())
    assert new == [], "Pin the new fields with `python -m tests.support.formats`."


ID = ("id", str)
STATE = ("state", Literal["open", "closed"], field(default="open"))
COUNT = ("count", int, field(default=0))
NESTED = ("extra", make_dataclass("Extra", [("name", str)]) | None, field(default=None))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        pytest.param([ID, STATE, COUNT, NESTED], [], id="new-fields-with-defaults"),
        pytest.param([ID, ("size", int), STATE], ["added: row.size required"], id="no-default"),
        pytest.param([("id", int), STATE], ["removed: row.id string"], id="another-type"),
        pytest.param(
            [ID, ("state", Literal["open", "done"], field(default="open"))],
            ["removed: row.state =closed"],
            id="a-renamed-value",
        ),
        pytest.param(
            [ID, ("stage", *STATE[1:])],
            ["removed: row.state =closed", "removed: row.state =open", "removed: row.state string"],
            id="a-renamed-field-with-a-default",
        ),
    ],
)
def test_which_changes_break_stored_data(fields, expected):
    before = formats.describe("row", make_dataclass("Row", [ID, STATE]))
    after = formats.describe("row", make_dataclass("Row", fields))
    assert formats.breaking_changes(before, after) == expected
