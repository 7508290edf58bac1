"""`node_down`: a node has stopped reporting."""

from typing import ClassVar

from bot.clock import time_of_day
from bot.rules.base import EvalContext, Finding, NodeRule, Verdict
from bot.state.node import Node
from bot.text import phrases
from collectors.common.settings import PositiveDuration
from collectors.common.units import format_duration

_REPORTING = Finding(Verdict.CLEAR, "It is reporting again.")


class NodeDown(NodeRule):
    """Fires when a node has sent no event for `after`, or for two of its intervals if longer."""

    after: PositiveDuration = 120

    storm_title: ClassVar[str] = "{} nodes are down or unreachable"

    def limit_s(self, node: Node) -> float:
        """How long the node may be silent."""
        return max(self.after, 2 * (node.interval_s or 0))

    def judge(self, node: Node, at: EvalContext) -> Finding:
        silent_s = at.now - node.heard_at
        if silent_s < self.limit_s(node):
            # A restart of the bot resets `heard_at`. Only an event shows that the node is back.
            return _REPORTING if node.event_at is not None else Finding(Verdict.UNKNOWN)
        queue = at.cluster.queues.of_node(node.name)
        if queue and (reason := queue.nodes.get(node.name)):
            return Finding(Verdict.CLEAR, f"Its scheduler has it out of service: {reason}.")
        evidence = [
            f"Nothing has come from it for {format_duration(silent_s)}, "
            f"since {time_of_day(node.heard_at)}. Check its collector and the network."
        ]
        if runs := [f"{phrases.owner(run)}'s {run.title}" for run in at.cluster.runs_on(node)]:
            evidence.append(f"Unwatched until it is back: {phrases.listed(runs)}.")
        headline = f"Node {node.name} is down or unreachable"
        return Finding(Verdict.BREACHED, headline, tuple(evidence))
