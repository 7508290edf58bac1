"""Loads settings from a TOML file and the environment, and defines the types that they use.

`settings_parsing.py` converts typed values, and `settings_errors.py` words the errors.
"""

import json
import math
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import charset_normalizer
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
)
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from collectors.common import settings_errors as errors
from collectors.common import settings_parsing as parsing
from collectors.common.units import parse_duration

ENV_PREFIX = "GPUWARD_"
_DEFAULT_FILES = ("~/.config/gpuward/config.toml", "/etc/gpuward/config.toml")
# Invisible characters that TOML rejects. No-break and zero-width spaces come with text copied from
# a web page. Byte order marks and DOS end-of-file marks are left by concatenating files.
_INVISIBLE_CHARACTERS = str.maketrans({"\xa0": " ", "\u200b": "", "\ufeff": "", "\x1a": ""})


class ConfigError(Exception):
    """An error in the settings. Its text says where the error is, why, and how to fix it."""


Key = errors.Key
T = TypeVar("T")
Duration = Annotated[float, BeforeValidator(parse_duration)]
PositiveDuration = Annotated[Duration, Field(gt=0)]
# A list. Given as a string, as in the environment, it is JSON or comma-separated.
Items = Annotated[tuple[T, ...], BeforeValidator(parsing.as_list)]
# A list of accounts or hosts, which people separate in more ways than with commas.
Names = Annotated[tuple[T, ...], BeforeValidator(parsing.as_names)]
# One of a few words, in any letter case.
Choice = Annotated[T, BeforeValidator(parsing.in_lower_case)]
# A list whose items may contain commas. A string is a single item, unless it is a JSON list.
Texts = Annotated[tuple[T, ...], BeforeValidator(parsing.as_one_or_list)]
# A mapping from names to values. In the environment it is JSON.
Table = Annotated[dict[str, T], BeforeValidator(parsing.as_table)]
# Sections that each have a `name`, written as `[[list]]` or as `[list.NAME]`.
Entries = Annotated[tuple[T, ...], BeforeValidator(parsing.as_entries)]
Secret = Annotated[SecretStr | None, BeforeValidator(parsing.blank_as_unset)]
OptionalText = Annotated[str | None, BeforeValidator(parsing.blank_as_unset)]
# A path that may contain `~` and environment variables. It is made absolute.
UserPath = Annotated[Path, BeforeValidator(parsing.check_path), AfterValidator(parsing.expand_path)]


class Section(BaseModel):
    """The base class for one `[section]` of the file. It is immutable and rejects unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        validate_default=True,
        str_strip_whitespace=True,
        hide_input_in_errors=True,
    )


class Settings(BaseSettings):
    """The base class for a whole configuration, whose fields are sections."""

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
        """Make the environment override the file, whose values `load` passes as arguments."""
        if isinstance(env_settings, EnvSettingsSource):
            # A file of variables can leave a space or a carriage return after each value.
            trimmed = {name: (text or "").strip() for name, text in env_settings.env_vars.items()}
            env_settings.env_vars = {name: text for name, text in trimmed.items() if text}
        return env_settings, init_settings


S = TypeVar("S", bound=Settings)


def load(model: type[S], given: Path | None, aliases: Mapping[str, str]) -> S:
    """Read and validate the settings, or raise ConfigError with one line for each problem.

    `given` is the file named on the command line. `aliases` maps further environment variables to
    settings, such as SLACK_BOT_TOKEN to `slack.bot_token`.
    """
    path = _find_file(given)
    values = _read_toml(path) if path else {}
    keys_in_file = set(_table_keys(values))
    for variable, setting in aliases.items():
        section, name = setting.split(".")
        if os.environ.get(variable, "").strip():
            table = values.setdefault(section, {})
            if isinstance(table, dict):
                table[name] = os.environ[variable].strip()
    for section, entries in values.items():
        # A variable would replace a whole list, but is merged into a table.
        if any(name.upper().startswith(f"{ENV_PREFIX}{section.upper()}__") for name in os.environ):
            values[section] = parsing.by_name(entries)
    # Unknown top-level names are found here, and not left to BaseSettings. It would take a name
    # such as `_env_file` as one of its own options, and would accept a section in any letter case.
    forbids_extra = model.model_config.get("extra") == "forbid"
    unknown = [
        name
        for name in values
        if name.startswith("_") or (forbids_extra and name not in model.model_fields)
    ]
    problems = [errors.explain_unknown(model, (name,)) for name in unknown]
    lines = list(errors.misspelt_variables(model, ENV_PREFIX)) if forbids_extra else []
    try:
        settings = model(**{name: values[name] for name in values if name not in unknown})
    except ValidationError as invalid:
        problems += [errors.explain_invalid(model, problem) for problem in invalid.errors()]
    if not problems and not lines:
        return settings
    for key, reason in problems:
        origin = errors.variable_behind(key, ENV_PREFIX, aliases, is_in_file=key in keys_in_file)
        lines.append(f"{origin or path or 'environment'}: {'.'.join(key)}: {reason}")
    raise ConfigError(errors.mask_slack_tokens("\n".join(dict.fromkeys(lines))))


def _table_keys(table: Mapping[str, Any], parent: Key = ()) -> Iterator[Key]:
    """Yield the key of every table and every value in a parsed TOML file."""
    for name, value in table.items():
        yield (*parent, name)
        if isinstance(value, dict):
            yield from _table_keys(value, (*parent, name))


def _find_file(given: Path | None) -> Path | None:
    """Return `given`, else the file in GPUWARD_CONFIG, else the first readable default file."""
    named = given or os.environ.get(f"{ENV_PREFIX}CONFIG", "").strip()
    if named:
        return Path(os.path.expanduser(named))  # noqa: PTH111
    defaults = (parsing.expand_path(Path(name)) for name in _DEFAULT_FILES)
    return next((path for path in defaults if os.access(path, os.R_OK)), None)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None
    text = re.sub(r"\r\n?", "\n", decode_saved_text(data)).translate(_INVISIBLE_CHARACTERS)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        problem = f"not valid TOML: {error}.{errors.toml_hint(text, error)}"
        raise ConfigError(f"{path}: {errors.mask_slack_tokens(problem)}") from None


def decode_saved_text(data: bytes) -> str:
    """Decode a file that an editor saved as UTF-8, UTF-16, UTF-32 or Windows-1252."""
    encodings = [json.detect_encoding(data).removesuffix("-sig"), "cp1252", "latin_1"]
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False
    )
    # The library's own ranking takes some short UTF-8 files for Windows-1252, so UTF goes first.
    return str(min(matches, key=lambda match: (match.encoding[:3] != "utf", match.encoding)))
