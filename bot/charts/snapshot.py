"""Builds a chart from the engine's current state.

This is apart from `chart.py` so that the drawing process does not import the engine.
"""

from dataclasses import replace

from bot.alerts.alert import run_key
from bot.charts.chart import Chart, chart_of
from bot.charts.suspect import locate, named_in
from bot.engine import Engine
from bot.state.run import Run


def current_chart(engine: Engine, run: Run) -> Chart:
    """Return the run's chart up to the engine's time, with its firing alerts and their suspect."""
    subject_key = run_key(run.id)
    marks: list[tuple[float, str]] = []
    suspect = None
    for rule in engine.alerts.firing_on(subject_key):
        alert = engine.alerts.get(rule, subject_key)
        if alert and alert.fired_at is not None:
            marks.append((alert.fired_at, rule))
            if named := named_in(alert):
                suspect = locate(named, run, engine.cluster)
    return replace(chart_of(run, engine.now, marks), suspect=suspect)
