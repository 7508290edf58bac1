"""What people see in Slack of a run on many nodes, and of a storm of nodes that are down."""

import json
import time

import pytest

from bot.alerts.board import Mute
from collectors.events import parse_event
from tests.support.processes import until
from tests.support.wide import WideCluster, WideCollectors, node_name

pytestmark = pytest.mark.heavy

NODES = 128
SHORT = 1500  # characters


async def publish(team, events):
    for event in events:
        # Without a stream, an event that a busy machine delays is not taken for a backlog.
        await team.bot.bus.publish(parse_event(json.dumps(event | {"stream": None})))
    nodes = team.engine.cluster.nodes
    await until(lambda: event["node"] in nodes and nodes[event["node"]].event_at == event["time"])


async def test_messages_about_a_wide_run_name_the_suspect_and_count_the_rest(team, slack):
    await team.start()
    cluster = WideCluster(NODES, start=time.time())
    WideCollectors(cluster, team.bot.bus)
    for phase in ("join", "work", "hang", "hang", "hang", "hang"):
        await publish(team, cluster.poll(phase))
    await slack.wait_for(f"rank {cluster.stuck * 8} on {node_name(cluster.stuck)}", 60)
    (alert,) = team.posted("has stalled")
    assert f"and {NODES - 4} more" in alert.text
    replies = [await team.click(alert, "Log"), await team.ask("pretrain")]
    replies.append(offer := await team.click(alert, "Cancel…"))
    await slack.click(offer, "Save and cancel", "U1")
    await slack.wait_for("Saved and cancelled", 60)
    await publish(team, cluster.poll("end"))
    await slack.wait_for("The run was cancelled", 60)
    replies.append(await team.ask("history"))
    for message in (*replies, *slack.messages):
        assert len(message.text) < SHORT


async def test_a_storm_of_down_nodes_is_one_message_and_its_lists_fit(team, slack):
    await team.start()
    await publish(team, WideCluster(NODES, wide=False, gpus=1, start=time.time()).poll("join"))
    for number in range(1000):
        team.engine.mute(Mute("node", f"old{number}", f"old{number}", time.time() + 3600, "ana"))
    for node in team.engine.cluster.nodes.values():
        node.heard_at -= 600
    team.engine.silent_nodes.next_check_at = 0
    storm = await slack.wait_for(f"{NODES} nodes are down", 60)
    assert f"and {NODES - 40} more" in storm.text
    listed = (await team.ask("alerts")).text
    assert "Older mutes: 980" in listed and listed.count("is down or unreachable") > 10
    assert "Acknowledged" in (await team.click(storm, "Acknowledge", "U3")).text
    assert "old3 and 996 more" in (await team.ask("unmute all", "U3")).text
    assert len(team.posted("down")) == 1
