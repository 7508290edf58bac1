import os
import subprocess
import sys
from pathlib import Path

import pytest

from bot.config import load_config
from collectors.common.settings import ConfigError

SAMPLE = """\
# Zoë's lab
[slack]
bot_token = "xoxb-s3cret"
channel = "#training"
admins = ["U3", "S1"]
users = { ana = "U1", bo = "bo@example.com" }

[rules.stall]
after = "1h30m"
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "config.toml"


@pytest.fixture
def load(path, monkeypatch):
    def load(text="", **variables):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return load_config(path)

    return load


@pytest.fixture
def problem(load):
    def problem(text="", **variables):
        with pytest.raises(ConfigError) as raised:
            load(text, **variables)
        assert "s3cret" not in str(raised.value).lower()
        return str(raised.value)

    return problem


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(SAMPLE.encode("utf-8-sig"), id="bom"),
        pytest.param(SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"), id="crlf"),
        pytest.param(SAMPLE.replace("\n", "\r").encode(), id="cr"),
        pytest.param(SAMPLE.replace(" = ", "\xa0=\xa0").encode(), id="no-break-spaces"),
        pytest.param(SAMPLE.replace("[rules", "\ufeff[rules").encode(), id="two-files-joined"),
        *(
            pytest.param(SAMPLE.encode(c), id=c)
            for c in ("utf-16", "utf-16-le", "utf-16-be", "cp1252")
        ),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(load, saved):
    config = load(saved)
    assert config == load(SAMPLE)
    assert (config.slack.channel, config.rules.stall.after) == ("#training", 5400)


@pytest.mark.parametrize(
    ("text", "key", "nearest"),
    [
        ('[slack]\nchanel = "#a"', "slack.chanel", "slack.channel"),
        ('[slack]\nChannel = "#a"', "slack.Channel", "slack.channel"),
        ('[slack]\nbot-token = "xoxb-s3cret"', "slack.bot-token", "slack.bot_token"),
        ('[slak]\nbot_token = "xoxb-s3cret"', "slak", "slack"),
        ('[Slack]\nchannel = "#a"', "Slack", "slack"),
        ('channel = "#a"', "channel", "slack.channel"),
        ('[server]\nbot_token = "xoxb-s3cret"', "server.bot_token", "slack.bot_token"),
        ("[stall]\nafter = 5", "stall", "rules.stall"),
        ("[rule.stall]\nafter = 5", "rule", "rules"),
        ("[rules.stal]\nafter = 5", "rules.stal", "rules.stall"),
        ("[rules.stall]\nenable = false", "rules.stall.enable", "rules.stall.enabled"),
        ('[users]\nana = "U1"', "users", "slack.users"),
    ],
)
def test_an_unknown_key_gets_the_nearest_valid_one(problem, path, text, key, nearest):
    assert problem(text) == f"{path}: {key}: no such setting. Did you mean `{nearest}`?"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[rules.stall]\nafter = "5 parsecs"', "rules.stall.after: must be a number of seconds"),
        ("[rules.stall]\nafter = -1", "rules.stall.after: must be a number of seconds"),
        ("[rules.stall]\nafter = true", "rules.stall.after: must be a number of seconds"),
        ("[rules.stall]\nafter = 00:20:00", "rules.stall.after: must be a number of seconds"),
        ("[collector]\ninterval = 0", "collector.interval: should be greater than 0"),
        ('[collector]\nenabled = "maybe"', "collector.enabled: should be true or false"),
        ('[collector]\nscheduler = "pbs"', "collector.scheduler: should be 'auto', 'slurm'"),
        ("[rules]\nstall = false", "rules.stall: should be a section"),
        ('[[slack]]\nchannel = "#a"', "slack: should be a section"),
        ("[slack]\nchannel = 5", "slack.channel: should be text"),
        ("[slack]\nadmins = 5", "slack.admins: should be a list"),
        ('[slack]\nadmins = ["@ana"]', "slack.admins: must be Slack member ids"),
        ('[slack]\nusers = ["ana"]', "slack.users: should be a table"),
        ('[slack.users]\nana = "Ana Lee"', "slack.users.ana: must be a Slack member id"),
        ('[slack]\nbot_token = "xapp-s3cret"', "slack.bot_token: must be the bot token"),
        ('[slack]\nbot_token = ["xoxb-s3cret"]', "slack.bot_token: should be text"),
        ('[slack]\napp_token = "xapp-s3cret"', "slack: app_token is set without bot_token"),
        ("[slack]\nxoxb-s3cret = 1", "slack.xoxb-…: no such setting"),
        ('_env_file = "a"', "_env_file: no such setting"),
        ('[server]\nlisten = "8765"', "server.listen: must be a host and a port"),
        ('[server]\nstate_dir = ""', "server.state_dir: must be a path"),
    ],
)
def test_a_wrong_value_gets_file_key_and_reason(problem, path, text, expected):
    assert problem(text).startswith(f"{path}: {expected}")


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("bot_token = xoxb-s3cret", "`bot_token` in double quotes"),
        ("channel = #alerts", "`channel` in double quotes"),
        ("bot_token = “xoxb-s3cret”", "curly quotes"),
        ("enabled = True", "lower case"),
        ("bot_token: xoxb-s3cret", 'key = "value"'),
        ("[slack]", "set twice"),
        ("```", "backticks"),
        ("users = { xoxb-s3cret = 1, xoxb-s3cret = 2 }", "set twice"),
    ],
)
def test_bad_toml_gets_its_line_and_a_hint(problem, path, line, hint):
    text = problem(f"[slack]\n{line}\n")
    assert text.startswith(f"{path}: not valid TOML")
    assert "line 2" in text
    assert hint in text


def test_every_problem_is_reported_at_once(problem):
    text = problem('[slak]\n[slack]\nchanel = "a"\nadmins = 5', GPUWARD_SEVER__LISTEN="a:1")
    assert len(text.splitlines()) == 4


@pytest.mark.parametrize("name", ["missing.toml", ".", "~no-such-user/config.toml"])
def test_a_file_that_cannot_be_read_is_named(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=f"^{name}: cannot be read"):
        load_config(Path(name))


def test_the_file_is_found_by_flag_then_variable_then_home(path, monkeypatch):
    default = Path.home() / ".config/gpuward/config.toml"
    default.parent.mkdir(parents=True)
    for file, channel in (
        (path, "flag"),
        (Path(os.environ["GPUWARD_CONFIG"]), "variable"),
        (default, "home"),
    ):
        file.write_text(f'slack.channel = "{channel}"')
    assert load_config(path).slack.channel == "flag"
    assert load_config().slack.channel == "variable"
    monkeypatch.delenv("GPUWARD_CONFIG")
    assert load_config().slack.channel == "home"


def test_unix_names_keep_their_dots_and_case(load):
    text = '[slack.users]\nana.lee = "U1"\n"bo.k" = "U2"\nJSmith = "U3"\n1001 = "U4"'
    assert load(text).slack.users == {"ana.lee": "U1", "bo.k": "U2", "JSmith": "U3", "1001": "U4"}
    assert load(GPUWARD_SLACK__USERS='{"J.Smith": "U3"}').slack.users == {"J.Smith": "U3"}


@pytest.mark.parametrize("written", ["~/state", "$HOME/state", "${HOME}/state"])
def test_a_path_may_start_at_home(load, written):
    assert load(f'server.state_dir = "{written}"').server.state_dir == Path.home() / "state"


def test_the_environment_wins_one_setting_at_a_time(load):
    config = load(
        SAMPLE,
        GPUWARD_SLACK__CHANNEL="#other",
        GPUWARD_SLACK__USERS__CY="U5",
        GPUWARD_SLACK__ADMINS="",
        GPUWARD_RULES__STALL__ENABLED="false",
        GPUWARD_COLLECTOR__INTERVAL="2.5",
        GPUWARD_COLLECTOR__NODE="007",
    )
    assert (config.slack.channel, config.slack.admins) == ("#other", ("U3", "S1"))
    assert config.slack.users == {"ana": "U1", "bo": "bo@example.com", "cy": "U5"}
    assert (config.rules.stall.enabled, config.rules.stall.after) == (False, 5400)
    assert (config.collector.interval, config.collector.node) == (2.5, "007")


@pytest.mark.parametrize("admins", ['["U1", "U2"]', "U1,U2", " U1, U2, "])
def test_a_list_in_the_environment(load, admins):
    assert load(GPUWARD_SLACK__ADMINS=admins).slack.admins == ("U1", "U2")


def test_slacks_own_variable_comes_between_the_file_and_gpuwards_variable(load):
    def token(**variables):
        return load(SAMPLE, **variables).slack.bot_token.get_secret_value()

    assert token(SLACK_BOT_TOKEN=" ") == "xoxb-s3cret"
    assert token(SLACK_BOT_TOKEN="xoxb-theirs\r\n") == "xoxb-theirs"
    assert token(GPUWARD_SLACK__BOT_TOKEN="xoxb-ours") == "xoxb-ours"


def test_variables_that_are_not_settings_are_no_error(load):
    plain = load(SAMPLE)
    of_runs = "RUN_NAME LOG OUTPUT_DIR STALL_AFTER KEEP_UNDER CANCEL_OVER AUTO_CANCEL QUIET"
    of_kubernetes = (
        "PORT SERVICE_HOST SERVICE_PORT SERVER_PORT COLLECTOR_PORT COLLECTOR_SERVICE_HOST"
    )
    names = f"{of_runs} {of_kubernetes}".split()
    assert load(SAMPLE, **{f"GPUWARD_{name}": "1" for name in names}) == plain


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("GPUWARD_SLACK__CHANEL", "#a", "`slack.channel`?"),
        ("GPUWARD_SLAK__CHANNEL", "#a", "`GPUWARD_SLACK__CHANNEL`?"),
        ("GPUWARD_SLACK_CHANNEL", "#a", "`GPUWARD_SLACK__CHANNEL`?"),
        ("GPUWARD_SLACK_BOT_TOKEN", "xoxb-s3cret", "`GPUWARD_SLACK__BOT_TOKEN`?"),
        ("GPUWARD_RULES__STAL__AFTER", "5", "`rules.stall`?"),
        ("GPUWARD_RULES__STALL_AFTER", "5", "`rules.stall.after`?"),
        ("GPUWARD_RULES__STALL__AFTER", "soon", "must be a number of seconds"),
        ("GPUWARD_SLACK__ADMINS", "[U1]", "must be JSON"),
        ("GPUWARD_SLACK__USERS", "ana=U1", "must be JSON"),
        ("GPUWARD_SLACK__USERS", '{"ana": "me"}', "slack.users.ana: must be a Slack member id"),
        ("GPUWARD_CANCEL", "5", "should be a section"),
        ("SLACK_BOT_TOKEN", "s3cret", "must be the bot token"),
    ],
)
def test_a_wrong_variable_is_blamed_and_not_the_file(problem, name, value, expected):
    text = problem(SAMPLE, **{name: value})
    assert text.startswith(f"environment variable {name}: ")
    assert expected in text


def test_an_app_token_alone_in_the_environment(problem):
    assert problem(SLACK_APP_TOKEN="xapp-s3cret").startswith("environment variable SLACK_APP_TOKEN")


def test_the_command_exits_2_with_one_plain_line(path):
    path.write_text(SAMPLE.replace("bot_token", "bot_tokn"))
    program = "from bot.cli.main import main; main()"
    command = [sys.executable, "-c", program, "manifest", "--config", path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == (
        f"gpuward: {path}: slack.bot_tokn: no such setting. Did you mean `slack.bot_token`?\n"
    )


@pytest.mark.parametrize(
    ("setting", "typed", "expected"),
    [
        ("ssh.hosts", "gpu[01,03], box", ("gpu[01,03]", "box")),
        ("ssh.options", "-F,/a,-4,-J,b,c", ("-F", "/a", "-4", "-J", "b,c")),
        ("ssh.options", "-oCiphers=a,b, -v", ("-oCiphers=a,b", "-v")),
        ("ssh.options", '["-J", "a,b"]', ("-J", "a,b")),
        ("collector.log_patterns", r"(?P<step>\d{1,5}), done", (r"(?P<step>\d{1,5}), done",)),
        ("collector.log_patterns", "[Ss]tep (?P<step>.+)", ("[Ss]tep (?P<step>.+)",)),
        (
            "collector.log_patterns",
            '["(?P<step>1)", "(?P<loss>2)"]',
            ("(?P<step>1)", "(?P<loss>2)"),
        ),
        ("collector.log_patterns", "[]", ()),
    ],
)
def test_a_list_in_one_string_keeps_its_items_own_commas(load, setting, typed, expected):
    section, name = setting.split(".")
    in_file = load(f"{setting} = '{typed}'")
    in_environment = load(**{f"GPUWARD_{section}__{name}".upper(): typed})
    assert in_file == in_environment
    assert getattr(getattr(in_file, section), name) == expected


@pytest.mark.parametrize(
    "typed",
    [
        '"ana bo"',
        '"ana; bo"',
        '["ana, bo", ""]',
        '"""\nana\nbo\n"""',
        """'"ana,bo"'""",
        '"ana,bo,"',
    ],
)
def test_names_are_told_apart_however_they_are_separated(load, typed):
    keys = ("only_users", "ignore_users", "shared_accounts", "ignore_nodes")
    config = load("\n".join([f"ssh.hosts = {typed}", *(f"runs.{key} = {typed}" for key in keys)]))
    assert {config.ssh.hosts, *(getattr(config.runs, key) for key in keys)} == {("ana", "bo")}


@pytest.mark.parametrize("typed", ['["ana lee", "bo"]', '"ana lee,bo"'])
def test_an_account_in_a_list_keeps_its_space(load, typed):
    assert load(f"runs.only_users = {typed}").runs.only_users == ("ana lee", "bo")


def test_a_scheduler_is_named_in_any_case(load):
    assert load('collector.scheduler = "Slurm"').collector.scheduler == "slurm"


def test_ignored_nodes_are_written_as_hosts_are(load):
    config = load('[runs]\nignore_nodes = ["n[1-2,04]", "box.lab.org"]')
    assert set(config.runs.ignore_nodes) == {"n1", "n2", "n04", "box", "box.lab.org"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[runs]\nignore_nodes = ["n[4-1]"]', "runs.ignore_nodes: `n[4-1]` has a bad range"),
        (
            "[rules.speed_gate]\nkeep_under = 60\ncancel_over = 50",
            "rules.speed_gate: keep_under must not be above cancel_over",
        ),
        (
            '[slack]\ngpus_command = "/cancel"',
            "slack: gpus_command and cancel_command are the same",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused(problem, text, expected):
    assert expected in problem(text)
