"""The lines of a case's events, which are gzipped JSON Lines.

The settings come first, then the state of the run's nodes, then that of the run. The rest are
events, and after each group of them the time at which the bot evaluated the rules.
"""

import json
from collections.abc import Iterable
from dataclasses import replace

from bot.config import Config
from bot.state.history import History
from bot.state.node import Node
from bot.state.run import Run
from bot.store.codec import encode
from collectors.events import Event, RunEndedEvent

# The types of the lines that are not events. They are stored, so they never change.
SETTINGS, NODE, RUN, TURN = "settings", "node_state", "run_state", "turn"

_NO_RUN = "(only the time)"


def settings_line(config: Config) -> bytes:
    """The settings that decide whether a rule fires. None of them is a secret."""
    sections = config.model_dump(mode="json", include={"rules", "runs"})
    return f"{json.dumps({'type': SETTINGS, 'state': sections})}\n".encode()


def snapshot_lines(run: Run, nodes: Iterable[Node]) -> bytes:
    """The state of a run and its nodes, without the chart and the accounts, which no rule reads."""
    states = [(NODE, encode(replace(node, accounts={}))) for node in nodes]
    states.append((RUN, encode(replace(run, history=History()))))
    return "".join(f'{{"type":"{kind}","state":{state}}}\n' for kind, state in states).encode()


def event_line(event: Event) -> bytes:
    return f"{event.model_dump_json(exclude_none=True)}\n".encode()


def clock_line(node: str, time: float, stream: str | None = None, seq: int | None = None) -> bytes:
    """An event that only advances a node's watched time, as the end of an unknown run does."""
    event = RunEndedEvent(time=time, node=node, stream=stream, seq=seq, run=_NO_RUN)
    return event_line(event)


def turn_line(now: float) -> bytes:
    return f'{{"type":"{TURN}","time":{now}}}\n'.encode()
