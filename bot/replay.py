"""Running the rules over recorded events, on the recording's own clock."""

from collections.abc import Callable, Iterable, Iterator

from bot.alerts.alert import AlertChange
from bot.config import Config
from bot.engine import Change, Engine
from bot.store.recording import STARTED
from collectors.events import BadEventError, Event, parse_event

Told = tuple[float, AlertChange]

_TICK_S = 1.0


class BadTraceError(Exception):
    pass


def replay(lines: Iterable[str], config: Config, warn: Callable[[str], None]) -> Iterator[Told]:
    """Each alert that fires or resolves, and when."""
    engine: Engine | None = None
    for event, after_gap in _events(lines, warn):
        engine = engine or Engine(config, event.time)
        if event.time > engine.now:
            yield from _told(engine, engine.tick(engine.now))
            if after_gap:
                engine.overlook(event.time - engine.now)
            else:
                yield from _wait(engine, event.time, config.rules.node_down.after)
            engine.now = event.time
        yield from _told(engine, engine.apply(event))
    if engine:
        yield from _told(engine, engine.tick(engine.now))


def _wait(engine: Engine, until: float, silent_node_s: float) -> Iterator[Told]:
    """Without events, nothing can happen but nodes being found silent."""
    if until - engine.now <= _TICK_S:
        return
    slowest_s = max((node.interval_s or 0 for node in engine.cluster.nodes.values()), default=0)
    last = min(until, engine.now + silent_node_s + 2 * (slowest_s + _TICK_S))
    while engine.now + _TICK_S < last:
        yield from _told(engine, engine.tick(engine.now + _TICK_S))


def _told(engine: Engine, changes: list[Change]) -> Iterator[Told]:
    for change in changes:
        if isinstance(change, AlertChange) and change.what in ("fired", "resolved"):
            yield engine.now, change


def _events(lines: Iterable[str], warn: Callable[[str], None]) -> Iterator[tuple[Event, bool]]:
    """Each event, and whether the bot was off just before it."""
    after_gap = has_events = False
    for number, line in enumerate(lines, start=1):
        if not (text := line.strip().removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")):
            continue
        try:
            event = parse_event(text)
        except BadEventError as error:
            if not (has_events and text.startswith("{") and "EOF while parsing" in str(error)):
                raise BadTraceError(f"line {number}: {error}") from None
            warn(f"line {number} is cut short, and was skipped")
            continue
        if event:
            yield event, after_gap
        after_gap, has_events = event is None and (after_gap or STARTED in text), True
