"""Seeded fuzzing of events, commands, durations and host ranges."""

import asyncio
import json
import logging
import math
import tempfile
import types
import typing
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from bot.alerts import messages
from bot.bus import Bus
from bot.cancel.report import CALL_OFF, STOP_NOW
from bot.commands import json_views
from bot.commands.base import Caller
from bot.commands.router import CONFIRMATION_ACTIONS, SHARE, Commands
from bot.config import Config
from bot.engine import Engine
from bot.ingest import limits
from bot.slack.blocks import render
from bot.store.opening import open_store
from bot.terminal.text import as_text
from bot.text.cards import Notice
from collectors.common.units import format_duration, parse_duration
from collectors.events import BadEventError, Event, parse_event
from collectors.ssh.hosts import MAX_HOSTS, expand_hosts
from tests.support.timeline import START, Timeline

ADMIN = Caller("the admin", admin=True)
CALLERS = [ADMIN, Caller("Ana", frozenset({"ana"}), person="U1"), Caller("Guest", person="U2")]


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


@contextmanager
def scratch_folder():
    """In memory where possible, as each example commits many times."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as name:
        yield Path(name)


@pytest.fixture(autouse=True)
def _nothing_is_caught_and_logged(caplog):
    yield
    errors = [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR]
    assert not errors, logging.Formatter().format(errors[0])


# Few names, so that events meet; and the edges of every type.
NAMES = ["a", "b", "1", "1_2"]
PLAIN = {
    bool: [False, False, True],
    int: [0, 1, 2, 3, 79, 1000, 2**63 - 1],
    float: [0, 1, 2, 5, 50, 100, 700, 0.5, -1, 1e-320, 1e-9, 1e18, 1e308, -1e308],
    str: [*NAMES, *NAMES, "", " ", "stall", "<!here> é\0\x1b[2J\n", "x" * 4096],
}


def made_up(kind, name, chance):
    """A value for one field, read off the model, so that new fields are fuzzed too."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        return made_up(arguments[0], name, chance)
    if origin in (typing.Union, types.UnionType):
        return made_up(chance.choice([*arguments, arguments[0], arguments[0]]), name, chance)
    if origin is typing.Literal:
        return chance.choice(arguments)
    if origin is list:
        return [made_up(arguments[0], name, chance) for _ in range(chance.randrange(4))]
    if origin is dict:
        keys = chance.sample([*NAMES, "gpus", "scheduler"], chance.randrange(3))
        return {key: made_up(arguments[1], "", chance) for key in keys}
    if kind is type(None):
        return None
    if issubclass(kind, BaseModel):
        return {
            key: made_up(field.annotation, key, chance)
            for key, field in kind.model_fields.items()
            if field.is_required() or key == "type" or chance.random() < 0.5
        }
    if name in ("node", "run", "id") and kind is str:
        return chance.choice(NAMES[:2] if name == "node" else NAMES)
    if name in ("started", "ends_by"):
        return chance.choice([0, START, START + 900, 9e10])
    return chance.choice(PLAIN[kind] + [math.nan, math.inf] * (name == "loss"))


@cache
def impatient():
    rules = {"stall": {"after": 20}, "clash": {"after": 1}, "failed": {"after": 1}}
    return Config(rules=rules, alerts={"storm_size": 3})


def show(card):
    assert as_text(card).encode() and json.dumps(render(card, []))


async def look_around(bus):
    commands = Commands(bus)
    for text in ["", "runs", "users", "free", "alerts", "usage", *NAMES, "cancel a", "cancel 1"]:
        show((await commands.run("gpus", text, ADMIN)).card)
    for listing in (json_views.list_gpus, json_views.list_runs, json_views.list_alerts):
        json.dumps(listing(bus.engine), allow_nan=False)


@pytest.mark.heavy
@seeded(40)
@given(st.randoms(use_true_random=True))
def test_any_valid_events_are_judged_stored_and_reloaded(chance):
    kinds = [*typing.get_args(Event), *chance.choices(typing.get_args(Event), k=2) * 8]
    now, applied = START, 0
    with scratch_folder() as folder:
        for _ in range(2):
            with open_store(folder) as store:
                engine = Engine(impatient(), now, store.load())
                for _ in range(100):
                    now += chance.choice([0, 0, 1, 10, 10, 10, 40, 40, 700])
                    fields = made_up(chance.choice(kinds), "", chance)
                    fields["time"] = chance.choice([now] * 20 + [now - 30, now + 86_000, 0])
                    try:
                        event = parse_event(json.dumps(fields))
                    except BadEventError:
                        continue
                    applied += 1
                    changes = [*engine.apply(event), *engine.tick(now)]
                    store.commit(changes, engine.cluster, now)
                    for notice in (each for each in changes if isinstance(each, Notice)):
                        show(store.messages.get(notice.key).notice.card)
                store.snapshot(engine.cluster, now)
                assert {run.id for run in store.load().runs} == set(engine.cluster.runs)
                asyncio.run(look_around(Bus(engine, store, lambda now=now: now)))
        assert not list(folder.glob("*.damaged-*"))
    assert applied > 50


JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.sampled_from(["gpu", "jobs", "run", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "time", "node", "gpus", "run"]), inner)
    ),
    max_leaves=8,
)


@seeded(200)
@given(JSON.map(json.dumps) | st.text())
def test_any_line_is_an_event_or_a_plain_refusal(line):
    with suppress(BadEventError):
        assert limits.trimmed(line.encode()) == line.encode()
        event = parse_event(line)
        assert event is None or parse_event(event.model_dump_json()).type == event.type


WORDS = [
    *["free", "notify", "runs", "users", "usage", "alerts", "clashes", "mute", "unmute", "log"],
    *["chart", "cancel", "audit", "link", "unlink", "help", "me", "all", "for", "job", "stall"],
    *["gpu1", "train", "gpu1-train", "gpu1:100", "100", "77", "ana", "@ana", "@U1", "<@U1|a>", "@"],
    *["2h", "0s", "1e9d", "0", "-1", "8", "²", "٣", "9" * 200, "H100", "nan", ":", "`", "(", "\0"],
]
TEXTS = st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=4).map(" ".join)
ACTIONS = [
    *sorted(CONFIRMATION_ACTIONS | {STOP_NOW, CALL_OFF, SHARE, ""}),
    *[messages.ACKNOWLEDGE, messages.NORMAL, messages.OFFER_CANCEL, messages.SHOW_LOG],
    messages.SNOOZE,
]


@seeded(40)
@given(st.lists(TEXTS, min_size=25, max_size=25), st.randoms(use_true_random=True))
def test_whatever_is_typed_or_pressed_gets_an_answer(texts, chance):
    line = Timeline({"rules": {"stall": {"after": 20}}})
    line.engine.cluster.node("gpu1", START).source = "collector"
    run = line.start(job="77")
    line.play(0.5)
    run.hang()
    line.play(0.7)
    values = [button.value for notice in line.messages for button in notice.card.buttons]
    assert values

    async def play(commands):
        for text in ["cancel train", *texts]:
            caller, value = chance.choice(CALLERS), chance.choice(values)
            spoilt = chance.choice([value, value, value[:-1], f"{value} {text}", text])
            for reply in (
                await commands.run(chance.choice(["gpus"] * 5 + ["cancel"]), text, caller),
                await commands.press(chance.choice(ACTIONS), spoilt, caller),
            ):
                show(reply.card)
                json.dumps(asdict(reply))
                values.extend(button.value for button in reply.card.buttons)

    with scratch_folder() as folder, open_store(folder) as store:
        asyncio.run(play(Commands(Bus(line.engine, store, lambda: line.now))))
        assert store.load().board == line.engine.board


PIECES = st.sampled_from([*"0159.- hmsd٣²", "ms", "min", "e9", "inf", "nan", "9" * 40])


@seeded(300)
@given(st.lists(PIECES).map("".join) | st.floats() | st.integers() | st.text())
@example(10**400)
def test_a_duration_is_finite_or_refused_with_an_example(typed):
    try:
        assert 0 <= parse_duration(typed) < math.inf
    except ValueError as error:
        assert '"1h30m"' in str(error)


@seeded(100)
@given(st.integers(0, 10**9))
def test_a_duration_reads_back_as_it_is_shown(seconds):
    assert 0 <= seconds - parse_duration(format_duration(seconds)) <= seconds / 24


HOST_PIECES = st.sampled_from([*"[],-@.:% 019", "gpu", "[1-3]", "[01-99]", "[0-999999999]", "é"])


@seeded(300)
@given(st.lists(HOST_PIECES, max_size=8).map("".join))
def test_hosts_are_few_and_no_option_for_ssh_or_else_refused(pattern):
    try:
        hosts = expand_hosts([pattern])
    except ValueError as error:
        assert "`" in str(error)
    else:
        assert len(set(hosts)) == len(hosts) <= MAX_HOSTS
        assert not any(host.startswith("-") or set(host) & set("[], %") for host in hosts)
        assert expand_hosts(hosts) == hosts
