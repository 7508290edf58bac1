"""Chooses the runs whose events are collected, and keeps their memory within its limit."""

from collections.abc import Iterable, Iterator, Sequence

from bot.alerts.alert import Alert, run_key
from bot.engine import Engine
from bot.feedback import lines
from bot.feedback.capture import Capture
from bot.rules.base import RunRule
from bot.state.run import Run
from collectors.common.units import HOUR, MIB
from collectors.events import Event

_MAX_NODES = 512  # the snapshot of a larger run would hold up the event loop
# A run may show signs for days without an alert. Its capture starts afresh at either limit.
_MAX_LEAD_UP_S = 2 * HOUR
_MAX_LEAD_UP_BYTES = 4 * MIB
_ABOUT_THE_NODE = ("gpu", "heartbeat")
_CLOCK_STEP_S = 1.0


class Captures:
    """The captures in progress: *lead-ups*, whose rule has not fired, and those of alerts."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._cluster = engine, engine.cluster
        self._max_bytes = engine.config.feedback.buffer_mib * MIB
        self._rules = {
            name: rule
            for name, rule in engine.config.rules
            if isinstance(rule, RunRule) and rule.enabled and rule.asks_feedback
        }
        self.memory_bytes = 0
        self.of_alerts: dict[str, Capture] = {}  # by the alert's id
        self._lead_ups: dict[tuple[str, str], Capture] = {}  # by rule and run, oldest first
        self._by_node: dict[str, set[Capture]] = {}
        for alert in engine.alerts:  # their files were started before the bot was restarted
            if alert.asks_feedback and self._max_bytes and (run := self._run_of(alert)):
                capture = Capture(alert.rule, run, run.nodes, engine.now, alert, on_disk=True)
                self.of_alerts[alert.id] = self._keep(capture)

    def note_turn(self, events: Sequence[Event], fired: Iterable[Alert]) -> None:
        """Collect the events that the engine has just applied, and start and end captures."""
        if not self._max_bytes:
            return
        if self._by_node:
            self._collect(events)
        for alert in fired:
            self._note_fired(alert)
        nodes = filter(None, map(self._cluster.nodes.get, {event.node for event in events}))
        for run_id in {run_id for node in nodes if not node.behind for run_id in node.runs}:
            self._note_signs(self._cluster.runs[run_id])
        # If the alerts alone are over the limit, the disk is not taking their events.
        while self.memory_bytes > self._max_bytes:
            self.drop(next(iter(self._lead_ups.values() or self.of_alerts.values())))

    def take(self, capture: Capture) -> bytes:
        """Return the capture's unwritten lines, compressed, and free their memory."""
        self.memory_bytes -= capture.memory_bytes
        taken = capture.take()
        self.memory_bytes += capture.memory_bytes
        return taken

    def drop(self, capture: Capture) -> None:
        if capture.alert:
            del self.of_alerts[capture.alert.id]
        else:
            del self._lead_ups[capture.rule, capture.run.id]
        self.memory_bytes -= capture.memory_bytes
        for name in capture.nodes:
            self._by_node[name].remove(capture)
            if not self._by_node[name]:
                del self._by_node[name]

    def prune(self) -> None:
        """Drop the lead-ups of the runs that are over."""
        for capture in [each for each in self._lead_ups.values() if self.run_is_over(each)]:
            self.drop(capture)

    def run_is_over(self, capture: Capture) -> bool:
        run = capture.run
        return run.ended_at is not None or self._cluster.runs.get(run.id) is not run

    def _collect(self, events: Sequence[Event]) -> None:
        collected: dict[Capture, list[bytes]] = {}
        clocks: dict[str, float] = {}  # by node: the latest time that all its captures have
        for event in events:
            if captures := self._by_node.get(event.node):
                for capture, line in self._lines_for(event, captures, clocks):
                    collected.setdefault(capture, []).append(line)
        turn = lines.turn_line(self._engine.now)
        for capture, new in collected.items():
            self.memory_bytes -= capture.memory_bytes
            capture.add(b"".join([*new, turn]))
            self.memory_bytes += capture.memory_bytes

    def _lines_for(
        self, event: Event, captures: set[Capture], clocks: dict[str, float]
    ) -> Iterator[tuple[Capture, bytes]]:
        """Yield the line that each capture on the event's node needs.

        Of another run's event, or of the scheduler's queue, a capture needs only the time.
        """
        run = self._cluster.run_of(getattr(event, "run", ""))
        is_later = abs(event.time - clocks.get(event.node, 0)) >= _CLOCK_STEP_S
        if is_later:
            clocks[event.node] = event.time
        whole = clock = b""
        for capture in captures:
            if capture.run is run or event.type in _ABOUT_THE_NODE:
                yield capture, (whole := whole or lines.event_line(event))
            elif is_later:
                clock = clock or lines.clock_line(event.node, event.time, event.stream, event.seq)
                yield capture, clock

    def _note_fired(self, alert: Alert) -> None:
        """Give an alert its lead-up. Without one, a snapshot of this moment still fires it."""
        if (run := self._run_of(alert)) is None:
            return
        if (capture := self._lead_ups.get((alert.rule, run.id))) and self._is_outdated(capture):
            self.drop(capture)
            capture = None
        if capture := capture or self._start(alert.rule, run):
            capture.alert = alert
            self.of_alerts[alert.id] = self._lead_ups.pop((alert.rule, run.id))

    def _note_signs(self, run: Run) -> None:
        for name, rule in self._rules.items():
            capture, shows_signs = self._lead_ups.get((name, run.id)), rule.shows_signs(run)
            if capture and (not shows_signs or self._is_too_long(capture)):
                self.drop(capture)
            elif shows_signs and not capture and self._may_start(name, run):
                self._start(name, run)

    def _is_outdated(self, capture: Capture) -> bool:
        """Whether the snapshot is of another run with the same id, or lacks one of its nodes."""
        return self.run_is_over(capture) or capture.nodes != capture.run.nodes

    def _is_too_long(self, capture: Capture) -> bool:
        is_old = self._engine.now - capture.began > _MAX_LEAD_UP_S
        return is_old or capture.total_bytes > _MAX_LEAD_UP_BYTES

    def _may_start(self, rule: str, run: Run) -> bool:
        # Half the memory is left for growth, or each new lead-up would only push out another.
        if run.ignored or run.before_gpus or 2 * self.memory_bytes > self._max_bytes:
            return False
        return rule not in self._engine.alerts.firing_on(run_key(run.id))

    def _start(self, rule: str, run: Run) -> Capture | None:
        if len(names := run.nodes) > _MAX_NODES:
            return None
        nodes, now = [self._cluster.nodes[name] for name in names], self._engine.now
        capture = Capture(rule, run, names, now)
        capture.add(lines.snapshot_lines(run, nodes))
        # The rules are evaluated only after an event, and this turn's are in the snapshot already.
        latest = max(nodes, key=lambda node: node.event_at or 0)
        capture.add(lines.clock_line(latest.name, latest.event_at or now) + lines.turn_line(now))
        capture.compress()
        self._lead_ups[rule, run.id] = self._keep(capture)
        return capture

    def _keep(self, capture: Capture) -> Capture:
        self.memory_bytes += capture.memory_bytes
        for name in capture.nodes:
            self._by_node.setdefault(name, set()).add(capture)
        return capture

    def _run_of(self, alert: Alert) -> Run | None:
        return self._cluster.runs.get(alert.subject.run or "")
