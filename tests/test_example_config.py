import re
import tomllib
from pathlib import Path

from pydantic import BaseModel

from bot.config import Config, load_config

EXAMPLE = Path(__file__).parents[1] / "config.example.toml"


def settings_of(model, prefix=""):
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from settings_of(field.annotation, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"


def uncommented():
    return re.sub(r"^# (\w+ = )", r"\1", EXAMPLE.read_text(), flags=re.MULTILINE)


def test_its_live_lines_are_the_defaults():
    assert load_config(EXAMPLE).model_dump() == load_config().model_dump()


def test_it_names_every_setting():
    def is_there(setting):
        *sections, key = setting.split(".")
        table = tomllib.loads(uncommented())
        for section in sections:
            table = table.get(section, {})
        return key in table

    assert [setting for setting in settings_of(Config) if not is_there(setting)] == []


def test_its_examples_are_valid(tmp_path):
    (tmp_path / "all.toml").write_text(uncommented())
    assert load_config(tmp_path / "all.toml").rules.stall.after == 1200
