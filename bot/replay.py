"""Runs the rules over a trace of recorded events, using the trace's own timestamps as the clock."""

from collections.abc import Callable, Iterable, Iterator
from typing import TextIO

from bot.alerts.alert import AlertChange
from bot.config import Config
from bot.engine import Change, Engine
from bot.ingest import limits
from bot.store.recording import STARTED
from collectors.common.units import MIB
from collectors.events import BadEventError, Event, parse_event
from collectors.link.frames import MAX_BYTES

TimedChange = tuple[float, AlertChange]  # the time in the trace, and the change

_TICK_S = 1.0


class BadTraceError(Exception):
    """A line of the trace is not a valid event. The text gives the line's number and the reason."""


def bounded_lines(file: TextIO) -> Iterator[str]:
    """Yield the file's lines. A line over the limit for one event is cut, and `replay` refuses it.

    Memory use is therefore bounded, even if the file has no line breaks.
    """
    return iter(lambda: file.readline(MAX_BYTES + 2), "")


def replay(
    lines: Iterable[str], config: Config, warn: Callable[[str], None]
) -> Iterator[TimedChange]:
    """Yield each alert that fires or resolves, with its time.

    A line that was cut short is reported to `warn` and skipped. Any other bad line raises
    BadTraceError.
    """
    engine: Engine | None = None
    for event, after_downtime in _events(lines, warn):
        if engine is None:
            engine = Engine(config, event.time)
            engine.cluster.trust_publishers()
        if event.time > engine.now:
            yield from _alert_changes(engine, engine.tick(engine.now))
            if after_downtime:
                engine.discount_downtime(event.time - engine.now)
            else:
                yield from _tick_through_silence(engine, event.time, config.rules.node_down.after)
            engine.now = event.time
            engine.cluster.meter.settled.clear()  # a replay has no store to take it
        yield from _alert_changes(engine, engine.apply(event))
    if engine:
        yield from _alert_changes(engine, engine.tick(engine.now))


def _tick_through_silence(
    engine: Engine, until: float, node_down_after_s: float
) -> Iterator[TimedChange]:
    """Tick the engine through a period in which no events arrived.

    All that can happen without events is that nodes are found to be down. The engine is therefore
    ticked only when that may happen, and no more once every node has had time to be found down.
    """
    all_down_at = None
    while (at := max(engine.silent_nodes.next_check_at, engine.now + _TICK_S)) < until:
        if all_down_at is None:
            nodes = engine.cluster.nodes.values()
            slowest_s = max((node.interval_s or 0 for node in nodes), default=0)
            all_down_at = engine.now + node_down_after_s + 2 * (slowest_s + _TICK_S)
        if at >= all_down_at:
            return
        yield from _alert_changes(engine, engine.tick(at))


def _alert_changes(engine: Engine, changes: list[Change]) -> Iterator[TimedChange]:
    for change in changes:
        if isinstance(change, AlertChange) and change.what in ("fired", "resolved"):
            yield engine.now, change


def _events(lines: Iterable[str], warn: Callable[[str], None]) -> Iterator[tuple[Event, bool]]:
    """Yield each event, and whether the bot was not running just before it."""
    after_downtime = False
    has_events = False
    for number, line in enumerate(lines, start=1):
        if len(line.removesuffix("\n").encode(errors="replace")) > MAX_BYTES:
            raise BadTraceError(f"line {number}: the line is over {MAX_BYTES // MIB} MiB")
        # Traces that were concatenated can have a byte order mark at the start of any line.
        if not (text := line.strip().lstrip("\N{ZERO WIDTH NO-BREAK SPACE}")):
            continue
        try:
            event = parse_event(limits.trimmed(text.encode(errors="replace")))
        except BadEventError as error:
            # A bot that was killed while recording leaves half a line. On the first line, the same
            # error more likely means that the file is not JSON Lines.
            is_cut_short = text.startswith("{") and "EOF while parsing" in str(error)
            if not (has_events and is_cut_short):
                raise BadTraceError(f"line {number}: {error}") from None
            warn(f"line {number} is cut short, and was skipped")
            continue
        has_events = True
        if event:
            yield event, after_downtime
            after_downtime = False
        elif STARTED in text:  # the line that the bot writes each time it starts recording
            after_downtime = True
