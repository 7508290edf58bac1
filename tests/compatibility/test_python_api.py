"""A program written against a release keeps working: its imports and its calls."""

import pytest

from tests.support import python_api

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def accepts_same_calls(before, after):
    """Whether every call that fits the `before` parameters fits the `after` ones."""

    def positional(parameters):
        return [each.rstrip("=") for each in parameters if not each.startswith("*")]

    def required(parameters):
        return {each.lstrip("*") for each in parameters if not each.endswith("=")}

    return (
        positional(after)[: len(positional(before))] == positional(before)
        and {each.strip("*=") for each in before} <= {each.strip("*=") for each in after}
        and required(after) <= required(before)
    )


def test_every_released_name_resolves_and_accepts_the_same_calls():
    broken = {}
    for name, released in python_api.pinned().items():
        try:
            now = python_api.parameters(python_api.resolve(name))
        except (ImportError, AttributeError) as error:
            broken[name] = f"{error}. Add a row to collectors/_renames.py."
            continue
        if not accepts_same_calls(released, now):
            broken[name] = f"its parameters were {released}, and are {now}"
    assert broken == {}


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        pytest.param("run now= *force= *extra=", True, id="a-new-optional-keyword"),
        pytest.param("run= now= force=", True, id="looser"),
        pytest.param("subject now= *force=", False, id="renamed"),
        pytest.param("run extra= now= *force=", False, id="inserted"),
        pytest.param("run now *force=", False, id="now-required"),
        pytest.param("run now=", False, id="removed"),
    ],
)
def test_which_parameter_changes_break_a_caller(after, expected):
    assert accepts_same_calls(["run", "now=", "*force="], after.split()) is expected
