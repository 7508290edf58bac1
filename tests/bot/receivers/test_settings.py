"""`[[receivers]]` as people write it."""

import json
import re
from pathlib import Path

import pytest

from bot.config import ReceiverSettings, load_config
from collectors.common.settings import ConfigError

URL = "https://hooks.example.com/s3cret"
ENTRY = f'name = "on-call"\ntype = "webhook"\nurl = "{URL}"\n'
FIRST = '[[receivers]]\nname = "am"\ntype = "alertmanager"\nurl = "am:9093"\n'


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "config.toml").write_text(text)
        return load_config(tmp_path / "config.toml").receivers

    return load


@pytest.mark.parametrize(
    "text",
    [
        f"[[receivers]]\n{ENTRY}",
        f"[receivers]\n{ENTRY}",
        f'[receivers.on-call]\ntype = " Webhook"\nurl = " {URL} "\nsecret = ""',
    ],
)
def test_ways_to_write_an_entry(load, text):
    assert load(text) == (ReceiverSettings(name="on-call", type="webhook", url=URL),)
    assert "s3cret" not in repr(load(text))


def test_variables_add_to_the_file_and_override_it(load, monkeypatch):
    monkeypatch.setenv("GPUWARD_RECEIVERS__ON_CALL__RULES", "Stall, node_down")
    monkeypatch.setenv("GPUWARD_RECEIVERS__MAIL__TYPE", "apprise")
    monkeypatch.setenv("GPUWARD_RECEIVERS__MAIL__URL", "mailto://example.com")
    found = [(each.name, each.rules) for each in load(f"{FIRST}[[receivers]]\n{ENTRY}")]
    assert found == [("am", ()), ("on-call", ("stall", "node_down")), ("mail", ())]


def test_one_variable_replaces_the_list(load, monkeypatch):
    entry = {"name": "hook", "type": "webhook", "url": URL}
    monkeypatch.setenv("GPUWARD_RECEIVERS", json.dumps([entry]))
    assert [each.name for each in load(FIRST)] == ["hook"]


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        (ENTRY.replace("url", "uri"), "Did you mean `url`? This is in entry 2 of [[receivers]]."),
        (ENTRY.replace('type = "webhook"', ""), "receivers.type: is required."),
        (ENTRY.replace("webhook", "pagerduty"), "'alertmanager', 'webhook' or 'apprise'"),
        (ENTRY.replace("https://", ""), "receivers.url: must be an http or https address"),
        (ENTRY.replace(".com", ".com:s3cret"), "receivers.url: must be an http or https address"),
        (ENTRY.replace("on-call", URL), "receivers.name: must be a short name"),
        (ENTRY.replace("on-call", "am"), 'more than one is named "am"'),
        (ENTRY + 'secret = "my s3cret!"', "receivers.secret: must be whsec_ and a key in base64"),
        (ENTRY.replace("webhook", "apprise") + 'secret = "s3cret"', "only for a webhook"),
        (ENTRY + 'rules = ["stal"]', "receivers.rules: must name rules"),
        (ENTRY + 'severity = "critical"', "Did you mean `min_severity`?"),
    ],
)
def test_a_mistake_is_named_without_the_secret(load, entry, said):
    with pytest.raises(ConfigError, match=re.escape(said)) as raised:
        load(f"{FIRST}[[receivers]]\n{entry}")
    assert "s3cret" not in str(raised.value)


def test_the_example_is_valid_and_names_every_setting(load):
    example = (Path(__file__).parents[3] / "config.example.toml").read_text()
    (entry,) = load(re.sub(r"^#   ", "", example, flags=re.MULTILINE))
    assert entry.model_fields_set == set(ReceiverSettings.model_fields)
