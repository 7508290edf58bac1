"""Loading settings from a TOML file and the environment, with errors that people can act on."""

import codecs
import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
)
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from collectors.units import parse_duration

ENV_PREFIX = "GPUWARD_"
_DEFAULT_FILES = ("~/.config/gpuward/config.toml", "/etc/gpuward/config.toml")
# What comes unseen with text copied from a web page, or with files joined end to end.
_PASTED = str.maketrans({"\xa0": " ", "\u200b": "", "\ufeff": "", "\x1a": ""})
_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,])+")  # gpu[1,3] is one
_JSON_LIST = re.compile(r'\s*\[\s*("|\]\s*$)')  # [Ss]tep is not
_PLAIN_REASONS = {
    "tuple_type": 'should be a list, such as ["a", "b"]',
    "dict_type": 'should be a table, such as { ana = "U1" }',
    "string_type": "should be text, in double quotes",
    "path_type": "should be a path, in double quotes",
    "bool_type": "should be true or false",
    "bool_parsing": "should be true or false",
}


class ConfigError(Exception):
    """The settings cannot be used. The text says where, why and how to mend it."""


def _as_list(value: object) -> object:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):
        return _as_json(value)
    return [item.strip() for item in _ITEM.findall(value) if item.strip()]


def _as_one_or_list(value: object) -> object:
    if not isinstance(value, str):
        return value
    return _as_json(value) if _JSON_LIST.match(value) else [value] * bool(value.strip())


def _as_json(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError('must be JSON here, such as ["a", "b"] or {"ana": "U1"}') from None


def _as_table(value: object) -> object:
    """TOML reads `ana.lee = "U1"` as a table within a table, but here it is one dotted name."""
    table = _as_json(value)
    if not isinstance(table, dict):
        return table
    flat: dict[str, object] = {}
    for name, entry in table.items():
        inner = _as_table(entry) if isinstance(entry, dict) and entry else None
        if isinstance(inner, dict):
            flat |= {f"{name}.{rest}": each for rest, each in inner.items()}
        else:
            flat[name] = entry
    return flat


def _as_path(value: object) -> object:
    if isinstance(value, str) and (not value.strip() or "\0" in value):
        raise ValueError("must be a path; leave it out to use the default")
    return value


def _expanded(path: Path) -> Path:
    # Unlike Path's own, this does not raise for an unknown ~user.
    return Path(os.path.expanduser(os.path.expandvars(path))).absolute()  # noqa: PTH111


def _blank_as_unset(value: object) -> object:
    return (value.strip() or None) if isinstance(value, str) else value


Key = tuple[str, ...]
T = TypeVar("T")
Duration = Annotated[float, BeforeValidator(parse_duration)]
PositiveDuration = Annotated[Duration, Field(gt=0)]
# In the environment, a list is JSON or comma-separated, and a table is JSON.
Items = Annotated[tuple[T, ...], BeforeValidator(_as_list)]
# Texts that may hold commas of their own: a string is one of them, unless it is a JSON list.
Texts = Annotated[tuple[T, ...], BeforeValidator(_as_one_or_list)]
Table = Annotated[dict[str, T], BeforeValidator(_as_table)]
Secret = Annotated[SecretStr | None, BeforeValidator(_blank_as_unset)]
OptionalText = Annotated[str | None, BeforeValidator(_blank_as_unset)]
UserPath = Annotated[Path, BeforeValidator(_as_path), AfterValidator(_expanded)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        validate_default=True,
        str_strip_whitespace=True,
        hide_input_in_errors=True,
    )


class Settings(BaseSettings):
    """A whole file of sections. The environment wins over the file."""

    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX,
        env_nested_delimiter="__",
        env_ignore_empty=True,
        enable_decoding=False,
        frozen=True,
        hide_input_in_errors=True,
    )

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings


S = TypeVar("S", bound=Settings)


def load(model: type[S], given: Path | None, aliases: Mapping[str, str]) -> S:
    """`aliases` maps other environment variables to settings, as in `section.key`."""
    path = _find_file(given)
    values = _read_toml(path) if path else {}
    written = set(_paths(values))
    for variable, setting in aliases.items():
        section, name = setting.split(".")
        if os.environ.get(variable, "").strip() and isinstance(
            values.setdefault(section, {}), dict
        ):
            values[section][name] = os.environ[variable]
    # BaseSettings would take some as its own options, and others in any case.
    forbids = model.model_config.get("extra") == "forbid"
    unknown: list[Key] = [
        (name,)
        for name in values
        if name.startswith("_") or (forbids and name not in model.model_fields)
    ]
    problems = [_unknown_key(model, key) for key in unknown]
    lines = list(_misspelt_variables(model)) if forbids else []
    try:
        settings = model(**{name: values[name] for name in values if (name,) not in unknown})
    except ValidationError as invalid:
        problems += [_explain(model, problem) for problem in invalid.errors()]
    if not problems and not lines:
        return settings
    for key, reason in problems:
        origin = _variable_behind(key, aliases, is_written=key in written) or path or "environment"
        lines.append(f"{origin}: {'.'.join(key)}: {reason}")
    raise ConfigError(_masked("\n".join(dict.fromkeys(lines))))


def _paths(table: Mapping[str, Any], prefix: Key = ()) -> Iterator[Key]:
    for name, value in table.items():
        yield (*prefix, name)
        if isinstance(value, dict):
            yield from _paths(value, (*prefix, name))


def _masked(text: str) -> str:
    """A token pasted where a key belongs is still a secret."""
    return re.sub(r"(?i)(xox\w|xapp)-[\w.-]*\w", r"\1-…", text)


def _find_file(given: Path | None) -> Path | None:
    """The file named on the command line, else by GPUWARD_CONFIG, else the first default."""
    named = given or os.environ.get(f"{ENV_PREFIX}CONFIG")
    if named:
        return Path(os.path.expanduser(named))  # noqa: PTH111
    defaults = (_expanded(Path(name)) for name in _DEFAULT_FILES)
    return next((path for path in defaults if os.access(path, os.R_OK)), None)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None
    text = re.sub(r"\r\n?", "\n", decode_saved_text(data)).translate(_PASTED)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        problem = _masked(f"not valid TOML: {error}.{_toml_hint(text, error)}")
        raise ConfigError(f"{path}: {problem}") from None


def decode_saved_text(data: bytes) -> str:
    """Text as editors save it: UTF-8 or UTF-16 with or without a BOM, or Windows-1252."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if len(data) > 1 and data[:2].count(0) == 1:
        return data.decode("utf-16-le" if data[0] else "utf-16-be", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _toml_hint(text: str, error: tomllib.TOMLDecodeError) -> str:
    # The line itself is never shown: it may hold a token.
    place = re.search(r"line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
    if re.search("[“”‘’]", line):
        return ' Replace the curly quotes with straight ones (").'
    if line.startswith("```"):
        return " Remove the lines of backticks that were pasted with it."
    if re.search("overwrite|twice|Duplicate", str(error)):
        return " It is set twice; remove one."
    if re.match(r"\s*[\w.]+\s*:", line):
        return ' Write settings as key = "value", under a [section].'
    if re.search(r"=\s*(True|False|TRUE|FALSE)\b", line):
        return " Write true and false in lower case."
    if bare := re.match(r"\s*([\w.]+)\s*=\s*[^\"'\[{\s]", line):
        return f" Put the value of `{bare[1]}` in double quotes."
    return ""


def _misspelt_variables(model: type[BaseModel]) -> Iterator[str]:
    """Those that name no section. Runs, and Kubernetes, set GPUWARD_ variables of their own."""
    valid = [_variable(key) for key in _keys(model) if len(key) > 1]
    for name, value in os.environ.items():
        section, nested, _ = name.removeprefix(ENV_PREFIX).lower().partition("__")
        if name.startswith(ENV_PREFIX) and value and section not in model.model_fields:
            spelt = {_squeezed(each): each for each in valid}
            if close := get_close_matches(_squeezed(name), spelt, n=1, cutoff=0 if nested else 0.9):
                nearest = spelt[close[0]]
                yield f"environment variable {name}: no such setting. Did you mean `{nearest}`?"


def _variable(key: Key) -> str:
    return ENV_PREFIX + "__".join(key).upper()


def _squeezed(variable: str) -> str:
    return variable.removeprefix(ENV_PREFIX).replace("_", "").upper()


def _explain(model: type[BaseModel], problem: ErrorDetails) -> tuple[Key, str]:
    key = tuple(part for part in problem["loc"] if isinstance(part, str))
    if problem["type"] == "extra_forbidden":
        return _unknown_key(model, key)
    if problem["type"] == "model_type":
        return key, f"should be a section; write [{'.'.join(key)}] with its settings below."
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    return key, f"{_PLAIN_REASONS.get(problem['type'], reason).rstrip('.')}."


def _unknown_key(model: type[BaseModel], key: Key) -> tuple[Key, str]:
    valid = list(_keys(model))
    typed = key[-1].lower().replace("-", "_")
    siblings = {each[-1]: each for each in valid if each[:-1] == key[:-1]}
    close = [siblings[name] for name in get_close_matches(typed, siblings, n=1)]
    # The right name in the wrong section is likelier than a typo that spells another setting.
    misplaced = [each for each in valid if typed in (each[-1], "_".join(each[-2:]))]
    names = [".".join(each) for each in misplaced or close or valid]
    nearest = get_close_matches(".".join(key).lower(), names, n=1, cutoff=0)[0]
    return key, f"no such setting. Did you mean `{nearest}`?"


def _keys(model: type[BaseModel], prefix: Key = ()) -> Iterator[Key]:
    for name, field in model.model_fields.items():
        yield (*prefix, name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _keys(field.annotation, (*prefix, name))


def _variable_behind(key: Key, aliases: Mapping[str, str], *, is_written: bool) -> str | None:
    """The variable that made a setting, if one did. `is_written` if the file has it too."""
    given = {name.upper(): name for name, value in os.environ.items() if value}
    suspects = [_variable(key), *(each for each in aliases if aliases[each] == ".".join(key))]
    suspects += [_variable(key[:length]) for length in range(len(key) - 1, 1, -1)]  # a whole table
    if not is_written:
        suspects += [each for each in given if each.startswith(f"{_variable(key)}__")]
        suspects += [
            each for each in aliases if aliases[each].partition(".")[0] == key[0] == key[-1]
        ]
    found = next((given[each] for each in suspects if each in given), None)
    return found and f"environment variable {found}"
