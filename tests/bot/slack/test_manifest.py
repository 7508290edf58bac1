"""That the scopes suffice is shown by the tests beside this: `start` grants no others."""

import json
import re
from urllib.parse import parse_qs, urlsplit

import yaml
from typer.testing import CliRunner

from bot.cli.main import app


def printed(*arguments):
    result = CliRunner().invoke(app, ["manifest", *arguments])
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_yaml_its_link_and_the_json_are_one_document():
    text = printed()
    query = parse_qs(urlsplit(re.search(r"https://\S+", text)[0]).query)
    assert query["new_app"] == ["1"]
    assert yaml.safe_load(text) == yaml.safe_load(query["manifest_yaml"][0])
    assert yaml.safe_load(text) == json.loads(printed("--json"))


def test_it_asks_for_socket_mode_and_the_configured_commands(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text('[slack]\nbot_token = "xoxb-secret"\ncancel_command = "/stop"\n')
    text = printed("--config", str(path))
    manifest = yaml.safe_load(text)
    commands = manifest["features"]["slash_commands"]
    assert [each["command"] for each in commands] == ["/gpus", "/stop"]
    assert not any("url" in each for each in commands)
    assert manifest["settings"]["socket_mode_enabled"]
    assert manifest["settings"]["interactivity"]["is_enabled"]
    assert {"commands", "groups:history"} <= set(manifest["oauth_config"]["scopes"]["bot"])
    assert "secret" not in text
