"""Replays a case twice: with the settings that it was kept under, and with those on trial."""

import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from bot.alerts.alert import run_key
from bot.config import Config
from bot.engine import Engine, EngineState
from bot.feedback import lines
from bot.feedback.folder import Answer
from bot.rules.base import RunRule
from bot.rules.registry import Rules
from bot.state.node import Node
from bot.state.run import Run
from bot.state.run_settings import RunSettings
from bot.store.codec import decode
from collectors.common.units import MIB
from collectors.events import Event, Outcome, parse_event

Result = Literal["fires", "silent", "undecided", "not_reproduced"]

_MAX_LINE_BYTES = 32 * MIB
_SAME_MOMENT_S = 30.0  # a replay that fires this close to the real alert has reproduced it


@dataclass(frozen=True)
class Trial:
    """What the settings on trial would have made of one alert."""

    result: Result
    # If it fires: how much later than the real alert. Negative is sooner.
    delay_s: float | None = None
    at_start: bool = False  # it fires as the kept events begin, so it may have fired sooner still
    followed_s: float | None = None  # if it does not: for how long after the alert that is known
    run_ended: bool = False  # that period ends with the run
    problem: str | None = None  # why it could not be reproduced


class _Replay:
    """One engine that follows a case, and what it has made of the case's rule."""

    def __init__(self, config: Config, rule: str, nodes: list[Node], run: Run) -> None:
        self._engine, self._rule, self._run_id = _engine_at(config, nodes, run), rule, run.id
        self.has_fired = self.is_firing = False
        # Whether the rule could still fire, if the trouble at the run's latest turn were to go on.
        self.may_fire = False
        self.outcome: Outcome | None = None

    def turn(self, events: list[Event], now: float) -> None:
        engine = self._engine
        engine.now = now
        for event in events:
            engine.apply(event)
        engine.tick(now)
        engine.cluster.meter.settled.clear()  # a replay has no store to take it
        self.is_firing = self._rule in engine.alerts.firing_on(run_key(self._run_id))
        self.has_fired |= self.is_firing
        if run := engine.cluster.runs.get(self._run_id):
            self.outcome = run.outcome
            if run.outcome is None:
                rule: RunRule = getattr(engine.config.rules, self._rule)
                is_judged = rule.enabled and not (run.ignored or run.outsider)
                # A run that stays halted passes any limit in the end. A slow one need not.
                self.may_fire = is_judged and (rule.means_halted or rule.shows_signs(run))


def try_case(answer: Answer, events: Path, config: Config) -> Trial:
    """Replay the events of an answered alert under `config`."""
    try:
        with gzip.open(events) as file:
            return _compare(answer, _records(file), config)
    except FileNotFoundError:
        problem = "its events were not kept"
    except PermissionError:
        problem = "its events can be read only by the bot's account"
    except (OSError, ValueError, LookupError, TypeError, StopIteration):
        problem = "its events are damaged, or are from a later gpuward"
    return Trial("not_reproduced", problem=problem)


def _compare(answer: Answer, records: Iterator[dict[str, Any]], config: Config) -> Trial:
    kept = next(records)["state"]
    sections = {"rules": Rules(**kept["rules"]), "runs": RunSettings(**kept["runs"])}
    nodes = []
    while (record := next(records))["type"] == lines.NODE:
        nodes.append(decode(Node, json.dumps(record["state"])))
    run = decode(Run, json.dumps(record["state"]))
    before = _Replay(config.model_copy(update=sections), answer.rule, nodes, run)
    after = _Replay(config, answer.rule, nodes, run)
    # Rules measure time by the events' own clock, which need not agree with the bot's.
    time, real_time, trial_time, at_start = 0.0, None, None, False
    for number, (events, now) in enumerate(_turns(records)):
        time = max([time, *(event.time for event in events)])
        before.turn(events, now)
        if before.has_fired and real_time is None:
            if abs(now - answer.fired_at) > _SAME_MOMENT_S:
                break
            real_time = time
        if trial_time is None:
            after.turn(events, now)
            trial_time, at_start = time if after.has_fired else None, number == 0
        if real_time is not None and (after.has_fired or not before.is_firing):
            break
    if real_time is None:
        problem = "even its original settings do not fire it at the same time"
        return Trial("not_reproduced", problem=problem)
    if trial_time is not None:
        return Trial("fires", trial_time - real_time, at_start)
    # Nobody knows how long a harmless pause would have lasted, had the run not been cancelled.
    is_cut_short = before.is_firing or (before.outcome == "cancelled" and not answer.right)
    result: Result = "undecided" if is_cut_short and after.may_fire else "silent"
    return Trial(result, followed_s=time - real_time, run_ended=before.outcome is not None)


def _records(file: gzip.GzipFile) -> Iterator[dict[str, Any]]:
    """Yield the file's lines. It may end in the middle, as the bot may be writing it."""
    with suppress(EOFError, zlib.error, gzip.BadGzipFile):
        while (line := file.readline(_MAX_LINE_BYTES)).endswith(b"\n"):
            yield json.loads(line)


def _turns(records: Iterator[dict[str, Any]]) -> Iterator[tuple[list[Event], float]]:
    """Yield each group of events, and the bot's time when it applied them."""
    events: list[Event] = []
    for record in records:
        if record["type"] == lines.TURN:
            yield events, float(record["time"])
            events = []
        elif event := parse_event(json.dumps(record)):
            events.append(event)


def _engine_at(config: Config, nodes: list[Node], run: Run) -> Engine:
    """Return an engine that goes on from a snapshot as if nothing had come between."""
    state = EngineState(deepcopy(nodes), [deepcopy(run)])
    engine = Engine(config, max(node.heard_at for node in nodes), state)
    # An engine takes stored state to follow a restart, and forgets what would then be stale.
    for node in nodes:
        if restored := engine.cluster.nodes.get(node.name):
            restored.event_at, restored.sampled_s = node.event_at, node.sampled_s
            restored.heard_at, restored.backlog_until = node.heard_at, node.backlog_until
    if restored_run := engine.cluster.runs.get(run.id):
        restored_run.rhythm, restored_run.gpus = deepcopy((run.rhythm, run.gpus))
    return engine
