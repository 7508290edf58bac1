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


class ConfigError(Exception):
    """The settings cannot be used. The text says where, why and how to mend it."""


def _as_list(value: object) -> object:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):
        return _as_json(value)
    return [item.strip() for item in value.split(",") if item.strip()]


def _as_json(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError('must be JSON here, such as ["a", "b"] or {"ana": "U1"}') from None


def _blank_as_unset(value: object) -> object:
    return (value.strip() or None) if isinstance(value, str) else value


Key = tuple[str, ...]
T = TypeVar("T")
Duration = Annotated[float, BeforeValidator(parse_duration)]
PositiveDuration = Annotated[Duration, Field(gt=0)]
# In the environment, a list is JSON or comma-separated, and a table is JSON.
Items = Annotated[tuple[T, ...], BeforeValidator(_as_list)]
Table = Annotated[dict[str, T], BeforeValidator(_as_json)]
Secret = Annotated[SecretStr | None, BeforeValidator(_blank_as_unset)]
OptionalText = Annotated[str | None, BeforeValidator(_blank_as_unset)]
UserPath = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)).absolute())]  # noqa: PTH111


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
    for variable, setting in aliases.items():
        section, name = setting.split(".")
        if os.environ.get(variable) and isinstance(values.setdefault(section, {}), dict):
            values[section][name] = os.environ[variable]
    # BaseSettings would take these as its own options.
    unknown: list[Key] = [(name,) for name in values if name.startswith("_")]
    if model.model_config.get("extra") == "forbid":
        unknown += _unknown_sections_in_environment(model)
    problems = [_unknown_key(model, key) for key in unknown]
    if not problems:
        try:
            return model(**values)
        except ValidationError as invalid:
            problems = [_explain(model, problem) for problem in invalid.errors()]
    lines = (f"{_locate(key, path, aliases)}: {reason}" for key, reason in problems)
    raise ConfigError("\n".join(dict.fromkeys(lines)))


def _find_file(given: Path | None) -> Path | None:
    """The file named on the command line, else by GPUWARD_CONFIG, else the first default."""
    named = given or os.environ.get(f"{ENV_PREFIX}CONFIG")
    if named:
        return Path(named).expanduser()
    defaults = (Path(name).expanduser() for name in _DEFAULT_FILES)
    return next((path for path in defaults if os.access(path, os.R_OK)), None)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None
    text = re.sub(r"\r\n?", "\n", decode_saved_text(data)).replace("\N{NO-BREAK SPACE}", " ")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path}: not valid TOML: {error}.{_toml_hint(text, error)}") from None


def decode_saved_text(data: bytes) -> str:
    """Text as editors save it: UTF-8 or UTF-16 with or without a BOM, or Windows-1252."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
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
    if re.search(r"=\s*(True|False|TRUE|FALSE)\b", line):
        return " Write true and false in lower case."
    if bare := re.match(r"\s*([\w.]+)\s*=\s*[^\"'\[{\s]", line):
        return f" Put the value of `{bare[1]}` in double quotes."
    return ""


def _unknown_sections_in_environment(model: type[BaseModel]) -> Iterator[tuple[str, ...]]:
    for name in os.environ:
        key = tuple(name.removeprefix(ENV_PREFIX).lower().split("__"))
        if name.startswith(ENV_PREFIX) and len(key) > 1 and key[0] not in model.model_fields:
            yield key


def _explain(model: type[BaseModel], problem: ErrorDetails) -> tuple[Key, str]:
    key = tuple(part for part in problem["loc"] if isinstance(part, str))
    if problem["type"] == "extra_forbidden":
        return _unknown_key(model, key)
    if problem["type"] == "model_type":
        return key, f"should be a section; write [{'.'.join(key)}] with its settings below."
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    return key, f"{reason.rstrip('.')}."


def _unknown_key(model: type[BaseModel], key: Key) -> tuple[Key, str]:
    valid = list(_keys(model))
    # With a wrong section, as in GPUWARD_SLAK__CHANNEL, the whole key is compared.
    siblings = {each[-1]: each for each in valid if each[:-1] == key[:-1]}
    close = [siblings[name] for name in get_close_matches(key[-1].lower(), siblings, n=1)]
    misplaced = [each for each in valid if each[-1] == key[-1].lower()]
    names = [".".join(each) for each in close or misplaced or valid]
    nearest = get_close_matches(".".join(key).lower(), names, n=1, cutoff=0)[0]
    return key, f"no such setting. Did you mean `{nearest}`?"


def _keys(model: type[BaseModel], prefix: Key = ()) -> Iterator[Key]:
    for name, field in model.model_fields.items():
        yield (*prefix, name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _keys(field.annotation, (*prefix, name))


def _locate(key: Key, path: Path | None, aliases: Mapping[str, str]) -> str:
    """Where a setting was made, and its name."""
    name, variable = ".".join(key), ENV_PREFIX + "__".join(key).upper()
    within = [each for each in os.environ if each.upper().startswith(f"{variable}__")]
    exact = [each for each in (variable, *aliases) if aliases.get(each, name) == name]
    source = next((each for each in exact if os.environ.get(each)), None)
    if source is None and path is None:
        source = next(iter(within), "")
    origin = (
        str(path)
        if source is None
        else f"environment variable {source}"
        if source
        else "environment"
    )
    # A token pasted where a key belongs is still a secret.
    return f"{origin}: " + re.sub(r"(xox\w|xapp)-[\w-]+", r"\1-…", name)
