"""Converts the text that people type for a list, a table or a path into that value.

The field types in `settings.py` use these functions as pydantic validators. A value of an
unexpected type is returned unchanged, so that pydantic reports it.
"""

import json
import os
import re
from pathlib import Path

# One item of a comma-separated list. A comma inside brackets, as in gpu[1,3], does not end it.
_LIST_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,])+")
# What people put between names. A name that held one of these would silently match nothing.
# Quotes count too: `docker run --env-file` leaves them in a variable's value.
_NAME_SEPARATORS = re.compile(r"[;\n\"]")
# The start of a JSON list of strings. A regular expression such as [Ss]tep does not match.
_JSON_LIST = re.compile(r'\s*\[\s*("|\]\s*$)')


def as_list(value: object) -> object:
    """Read a string as a JSON list, or else as comma-separated items."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):
        items = _as_json(value)
        if not isinstance(items, list):
            return items
        return [item.strip() if isinstance(item, str) else item for item in items]
    return [item.strip() for item in _LIST_ITEM.findall(value) if item.strip()]


def as_names(value: object) -> object:
    """Read a list of accounts or hosts, which may also be separated by semicolons or lines.

    Spaces separate names only in a string that has no other separator, because the name of a
    directory account can contain a space.
    """
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = as_list(value)
    if isinstance(value, str):
        names = _split_names(value)
        return names[0].split() if len(names) == 1 else names
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return [name for item in value for name in _split_names(item)]
    return value


def _split_names(text: str) -> list[str]:
    items = _LIST_ITEM.findall(_NAME_SEPARATORS.sub(",", text))
    return [name for item in items if (name := item.strip().strip("'"))]


def in_lower_case(value: object) -> object:
    """Strip a string and put it in lower case, for a setting that is one of a few words."""
    return value.strip().lower() if isinstance(value, str) else value


def as_one_or_list(value: object) -> object:
    """Read a string as a JSON list, or else as a single item. A blank string is an empty list."""
    if not isinstance(value, str):
        return value
    if _JSON_LIST.match(value):
        return _as_json(value)
    return [value] if value.strip() else []


def as_table(value: object) -> object:
    """Read a string as a JSON object, and flatten nested tables into dotted names.

    TOML reads `ana.lee = "U1"` as a table within a table, but the user means the account `ana.lee`.
    """
    table = _as_json(value)
    if not isinstance(table, dict):
        return table
    flat: dict[str, object] = {}
    for name, entry in table.items():
        inner = as_table(entry) if isinstance(entry, dict) and entry else None
        if isinstance(inner, dict):
            flat |= {f"{name}.{suffix}": leaf for suffix, leaf in inner.items()}
        else:
            flat[name] = entry
    return flat


def as_entries(value: object) -> object:
    """Read a list of tables, a single table, or tables under their names. A string is JSON."""
    try:
        entries = _as_json(value)
    except ValueError:
        entries = value
    if isinstance(entries, list | tuple):
        return entries
    if not isinstance(entries, dict):
        raise ValueError("must be a list of sections; in a variable, a JSON list of objects")
    if all(isinstance(entry, dict) for entry in entries.values()):
        return [{"name": name} | entry for name, entry in entries.items()]
    return [entries]


def by_name(entries: object) -> object:
    """Turn a list of tables into a table of them, under their names as a variable spells them."""
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        return entries
    named = {re.sub(r"\W", "_", str(entry.get("name")).lower()): entry for entry in entries}
    return named if len(named) == len(entries) else entries


def check_path(value: object) -> object:
    """Reject a string that cannot be a path. `Path` would read "" as the current folder."""
    if isinstance(value, str) and (not value.strip() or "\0" in value):
        raise ValueError("must be a path; leave it out to use the default")
    return value


def expand_path(path: Path) -> Path:
    """Expand `~` and environment variables, and make the path absolute."""
    # Unlike Path.expanduser, os.path.expanduser does not raise for an unknown ~user.
    return Path(os.path.expanduser(os.path.expandvars(path))).absolute()  # noqa: PTH111


def blank_as_unset(value: object) -> object:
    """Strip a string, and turn a blank one into None."""
    if isinstance(value, str):
        return value.strip() or None
    return value


def _as_json(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError('must be JSON here, such as ["a", "b"] or {"ana": "U1"}') from None
