"""What the doctor finds in Slack."""

import json

import pytest

from bot.app import running
from bot.store.messages import remembered_channels
from bot.text.cards import Card, Notice
from tests.standins.slack.records import Channel
from tests.support.processes import until
from tests.support.serve import gpuward, slack_settings, write_config


async def test_a_sound_set_up_opens_no_socket_and_posts_nothing(doctor, slack):
    slack.groups["S1"] = ["U3"]
    people = {"slack.admins": ["S1", "U3"], "slack.users": {"ana": "Alice@example.com"}}
    report = await doctor(slack_settings(slack), people, {"slack.channel": "C1"})
    for check in ("bot token", "app token", "scopes", "channel", "admins", "users"):
        assert [line[:2] for line in report.of(check)] == ["ok"], report
    assert not slack.messages and not slack.sockets
    assert "link" not in {method for _, method, _ in slack.calls}


@pytest.mark.parametrize(("name", "wrong"), [("bot", "xoxb-wrong"), ("app", "xapp-wrong")])
async def test_a_wrong_token(doctor, slack, name, wrong):
    report = await doctor(slack_settings(slack), {f"slack.{name}_token": wrong})
    assert report.problems == [f"{name} token"]
    assert wrong not in str(report)


async def test_an_outage_is_one_problem(doctor, slack):
    slack.outage = True
    assert (await doctor(slack_settings(slack))).problems == ["slack"]


async def test_scopes_for_commands_matter_only_with_an_app_token(doctor, slack):
    slack.scopes -= {"commands"}
    assert not (await doctor(slack_settings(slack), {"slack.app_token": None})).problems
    slack.scopes -= {"files:write"}
    (line,) = (await doctor(slack_settings(slack))).of("scopes")
    assert line.startswith("problem: The app lacks files:write, commands.")


@pytest.mark.parametrize("by_name", [False, True], ids=["by-id", "by-test-post"])
@pytest.mark.parametrize(
    ("channel", "said"),
    [
        (Channel("oncall", member=False), "/invite"),
        (Channel("oncall", member=False, private=True), "not found"),
        (Channel("oncall", archived=True), "archived"),
    ],
)
async def test_an_unusable_oncall_channel(doctor, slack, channel, said, by_name):
    slack.channels["C3"] = channel
    channels = {"slack.channel": "C1", "slack.oncall_channel": "#oncall" if by_name else "C3"}
    good, bad = (await doctor(slack_settings(slack), channels, send_test=by_name)).of("channel")
    assert good.startswith("ok") and bad.startswith("problem") and said in bad


async def test_a_test_alert_reaches_each_channel_and_pings_nobody(doctor, slack):
    slack.channels["C3"] = Channel("oncall")
    report = await doctor(
        slack_settings(slack), {"slack.oncall_channel": "#oncall"}, send_test=True
    )
    assert [line[:2] for line in report.of("channel")] == ["ok", "ok"]
    assert [message.channel for message in slack.messages] == ["C1", "C3"]
    assert all("Test alert" in each.text and not each.mentions for each in slack.messages)


async def test_a_test_alert_needs_tokens(doctor):
    assert (await doctor(send_test=True)).problems == ["slack"]


async def test_a_name_is_checked_once_a_running_bot_has_posted(doctor, configure, slack, tmp_path):
    settings = slack_settings(slack)
    (line,) = (await doctor(settings)).of("channel")
    assert line.startswith("note") and "--send-test" in line
    async with running(configure(settings)) as bot:
        await slack.connected()
        bot.bus.commit([Notice("key", Card("Hello"))])
        await until(lambda: remembered_channels(tmp_path / "state/gpuward.db"))
        slack.channels["C1"].member = False
        report = await doctor(settings)
        assert report.problems == ["channel"] and len(slack.sockets) == 1
        assert report.of("bot") == ["ok: It is running here, and is healthy."]
        slack.channels["C1"] = Channel("renamed")
        assert (await doctor(settings)).of("channel") == [line]


async def test_people_who_are_not_found(doctor, slack):
    slack.groups["S2"] = []
    users = {"ana": "alice@example.com", "bo": "bo@example.com", "cy": "U9"}
    report = await doctor(
        slack_settings(slack), {"slack.users": users, "slack.admins": ["S1", "S2"]}
    )
    assert [line.split(".")[0] for line in report.of("admins")] == [
        "problem: S1: not found in Slack",
        "problem: S2: the group is empty",
    ]
    (line,) = report.of("users")
    assert line.startswith("problem: U9, bo@example.com: not found")


async def test_the_oncall_group_is_checked(doctor, slack):
    slack.groups["S1"] = ["U3"]
    for group, verdict in (("S1", "ok"), ("S9", "problem: S9: not found")):
        (line,) = (await doctor(slack_settings(slack), {"slack.oncall": group})).of("oncall")
        assert line.startswith(verdict)


async def test_a_large_lab_leaves_the_bot_its_lookups(doctor, slack):
    slack.users |= {f"U1{n}": f"u{n}@example.com" for n in range(300)}
    users = {f"u{n}": f"u{n}@example.com" for n in range(300)}
    (line,) = (await doctor(slack_settings(slack), {"slack.users": users})).of("users")
    assert line.startswith("note") and "280 are unchecked" in line
    assert {outcome for _, _, outcome in slack.calls} == {"ok"}


@pytest.mark.heavy
async def test_the_command(slack, tmp_path):
    settings = slack_settings(slack) | {
        "server.state_dir": tmp_path,
        "server.heartbeat_url": "http://127.0.0.1:1/s3cret",
        "collector.enabled": False,
        "collector.scheduler": "none",
    }
    config = write_config(tmp_path / "c.toml", settings)
    good = await gpuward("doctor", "--config", config, "--send-test", "--json")
    assert (good.returncode, json.loads(good.stdout)["ok"], len(slack.messages)) == (0, True, 1)
    slack.scopes.remove("chat:write")
    bad = await gpuward("doctor", "--config", config)
    assert bad.returncode == 1 and bad.stdout.endswith("1 problem to mend.\n")
    write_config(config, settings | {"server.heartbeat_url": "http://127.0.0.1:port/s3cret"})
    wrong = await gpuward("doctor", "--config", config)
    assert wrong.returncode == 2 and "server.heartbeat_url" in wrong.stderr
    shown = "".join(each.stdout + each.stderr for each in (good, bad, wrong))
    assert not any(each in shown for each in (slack.bot_token, slack.app_token, "s3cret"))


async def test_an_app_without_the_home_tab_is_told_what_it_lacks(doctor, slack):
    settings = slack_settings(slack), {"slack.admins": ["S9", "gone@example.com", "U3"]}
    assert (await doctor(*settings)).of("app home")[0].startswith("ok")
    assert list(slack.homes) == ["U3"]
    slack.has_home_tab = False
    (line,) = (await doctor(*settings)).of("app home")
    assert line.startswith("note: The app lacks the Home tab") and "app_home_opened" in line
