"""`node_down`: a node has stopped reporting."""

from bot.clock import time_of_day
from bot.rules.base import Finding, Moment, NodeRule, Verdict
from bot.state import phrases
from bot.state.node import Node
from collectors.settings import PositiveDuration
from collectors.units import format_duration

_BACK = Finding(Verdict.CLEAR, "It is reporting again.")


class NodeDown(NodeRule):
    after: PositiveDuration = 120

    def judge(self, node: Node, at: Moment) -> Finding:
        silent_s = at.now - node.heard_at
        if silent_s < max(self.after, 2 * (node.interval_s or 0)):
            # A restart of the bot resets the silence, but is no word from the node.
            return _BACK if node.event_at is not None else Finding(Verdict.UNKNOWN)
        queue = at.cluster.queues.of_node(node.name)
        if queue and (reason := queue.nodes.get(node.name)):
            return Finding(Verdict.CLEAR, f"Its scheduler has it out of service: {reason}.")
        runs = [f"{phrases.owner(run)}'s {run.title}" for run in at.cluster.runs_on(node)]
        evidence = (
            f"Nothing has come from it for {format_duration(silent_s)}, "
            f"since {time_of_day(node.heard_at)}. Check its collector and the network.",
            *[f"Unwatched until it is back: {phrases.listed(runs)}."] * bool(runs),
        )
        return Finding(Verdict.BREACHED, f"Node {node.name} is down or unreachable", evidence)
