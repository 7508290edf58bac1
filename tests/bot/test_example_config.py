import re
import tomllib
from pathlib import Path

from pydantic import BaseModel

from bot.config import Config, load_config
from bot.rules.registry import RULES

EXAMPLE = Path(__file__).parents[2] / "config.example.toml"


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

    # A rule that is still being written has no row in the manual, and needs no example yet.
    manual = (EXAMPLE.parent / "docs/rules.md").read_text()
    drafts = tuple(f"rules.{name}." for name in RULES if f"| `{name}` |" not in manual)
    published = [setting for setting in settings_of(Config) if not setting.startswith(drafts)]
    assert "rules.stall.after" in published
    assert [setting for setting in published if not is_there(setting)] == []


def test_its_examples_are_valid(tmp_path):
    (tmp_path / "all.toml").write_text(uncommented())
    assert load_config(tmp_path / "all.toml").rules.stall.after == 1200
