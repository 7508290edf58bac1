"""Words the problems in a configuration: what is wrong, where it was set and how to fix it."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import get_args

from pydantic import BaseModel
from pydantic_core import ErrorDetails

Key = tuple[str, ...]  # the path to a setting, such as ("rules", "stall", "after")

# Replacements for pydantic's messages that speak of Python's types, by pydantic's error type.
_PLAIN_REASONS = {
    "tuple_type": 'should be a list, such as ["a", "b"]',
    "dict_type": 'should be a table, such as { ana = "U1" }',
    "string_type": "should be text, in double quotes",
    "path_type": "should be a path, in double quotes",
    "missing": "is required",
    "bool_type": "should be true or false",
    "bool_parsing": "should be true or false",
}


def mask_slack_tokens(text: str) -> str:
    """Hide Slack tokens. Errors quote keys, and a user may paste a token where a key belongs."""
    return re.sub(r"(?i)(xox\w|xapp)-[\w.-]*\w", r"\1-…", text)


def toml_hint(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Return a sentence to append to a TOML syntax error, or "" if the mistake is not known."""
    # The faulty line is never quoted, because it may hold a token.
    if position := re.search(r"line (\d+)", str(error)):
        line = text.split("\n")[int(position[1]) - 1]
    else:  # the error is "at end of document"
        line = text.rstrip().rpartition("\n")[2]
    if re.search("[“”‘’]", line):
        return ' Replace the curly quotes with straight ones (").'
    if line.startswith("```"):
        return " Remove the lines of backticks that were pasted with it."
    if re.search("overwrite|twice|Duplicate", str(error)):
        return " This key or section is set twice; remove one."
    if re.match(r"\s*[\w.]+\s*:", line):
        return ' Write settings as key = "value", under a [section].'
    if re.search(r"=\s*(True|False|TRUE|FALSE)\b", line):
        return " Write true and false in lower case."
    if unquoted := re.match(r"\s*([\w.]+)\s*=\s*[^\"'\[{\s]", line):
        return f" Put the value of `{unquoted[1]}` in double quotes."
    return ""


def explain_invalid(model: type[BaseModel], problem: ErrorDetails) -> tuple[Key, str]:
    """Return the setting that a pydantic error is about, and the reason in plain words."""
    key = tuple(part for part in problem["loc"] if isinstance(part, str))
    match problem["loc"]:
        case (str(section), int(index), *rest) if entry := _entry_model(model, section):
            if not rest:
                return key, f"should be a list of sections; write [[{section}]] above each."
            _, reason = explain_invalid(entry, problem | {"loc": tuple(rest)})
            return key, f"{reason} This is in entry {index + 1} of [[{section}]]."
    if problem["type"] == "extra_forbidden":
        return explain_unknown(model, key)
    if problem["type"] == "model_type":
        return key, f"should be a section; write [{'.'.join(key)}] with its settings below."
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    return key, f"{_PLAIN_REASONS.get(problem['type'], reason).rstrip('.')}."


def explain_unknown(model: type[BaseModel], key: Key) -> tuple[Key, str]:
    """Return an unknown key, and a reason that suggests the nearest setting."""
    valid = list(_model_keys(model))
    typed = key[-1].lower().replace("-", "_")
    siblings = {known[-1]: known for known in valid if known[:-1] == key[:-1]}
    close = [siblings[name] for name in get_close_matches(typed, siblings, n=1)]
    # The right name in the wrong section is likelier than a typo that spells another setting.
    misplaced = [known for known in valid if typed in (known[-1], "_".join(known[-2:]))]
    names = [".".join(candidate) for candidate in misplaced or close or valid]
    nearest = get_close_matches(".".join(key).lower(), names, n=1, cutoff=0)[0]
    return key, f"no such setting. Did you mean `{nearest}`?"


def misspelt_variables(model: type[BaseModel], prefix: str) -> Iterator[str]:
    """Yield an error for each variable that names no section, but seems meant as a setting.

    pydantic ignores such variables. They cannot all be errors, because training runs and Kubernetes
    set GPUWARD_ variables of their own. A name without `__` must be very close to a setting's.
    """

    def comparable(variable: str) -> str:
        return variable.removeprefix(prefix).replace("_", "").upper()

    variables = [_variable_name(key, prefix) for key in _model_keys(model) if len(key) > 1]
    valid = {comparable(variable): variable for variable in variables}
    for name, value in os.environ.items():
        section, separator, _ = name.removeprefix(prefix).lower().partition("__")
        if name.startswith(prefix) and value.strip() and section not in model.model_fields:
            min_similarity = 0 if separator else 0.9
            if close := get_close_matches(comparable(name), valid, n=1, cutoff=min_similarity):
                nearest = valid[close[0]]
                yield f"environment variable {name}: no such setting. Did you mean `{nearest}`?"


def variable_behind(
    key: Key, prefix: str, aliases: Mapping[str, str], *, is_in_file: bool
) -> str | None:
    """Return "environment variable NAME" if a variable set this key, or else None."""
    present = {name.upper(): name for name, value in os.environ.items() if value.strip()}
    own_name = _variable_name(key, prefix)
    candidates = [own_name]
    candidates += [alias for alias, setting in aliases.items() if setting == ".".join(key)]
    # One variable can set the whole table that the key is in.
    candidates += [_variable_name(key[:length], prefix) for length in range(len(key) - 1, 1, -1)]
    if not is_in_file:
        # A variable for a setting below the key also creates the key.
        candidates += [name for name in present if name.startswith(f"{own_name}__")]
        for alias, setting in aliases.items():
            if setting.partition(".")[0] == key[0] == key[-1]:
                candidates.append(alias)
    for name in candidates:
        if name in present:
            return f"environment variable {present[name]}"
    return None


def _entry_model(model: type[BaseModel], section: str) -> type[BaseModel] | None:
    """Return the model of a section's entries, if the section is a list of them."""
    field = model.model_fields.get(section)
    for entry in get_args(field.annotation) if field else ():
        if isinstance(entry, type) and issubclass(entry, BaseModel):
            return entry
    return None


def _variable_name(key: Key, prefix: str) -> str:
    return prefix + "__".join(key).upper()


def _model_keys(model: type[BaseModel], parent: Key = ()) -> Iterator[Key]:
    """Yield the key of every section and every setting of the model."""
    for name, field in model.model_fields.items():
        yield (*parent, name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _model_keys(field.annotation, (*parent, name))
