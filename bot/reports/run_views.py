"""Ended runs as cards and as JSON. The JSON's keys are public."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from bot.accounting.ended_run import EndedRun
from bot.clock import date_and_time
from bot.reports.wording import gpu_hours, uses_in_words
from bot.text import phrases
from bot.text.cards import Card, shorten
from collectors.common.units import HOUR, format_duration

_HEADINGS = ("RUN", "USER", "OUTCOME", "ENDED", "TOOK", "WHERE")
_MAX_NAME_CHARACTERS = 20
_MAX_CELL_CHARACTERS = 24


def run_as_json(run: EndedRun) -> dict[str, Any]:
    """Describe an ended run, with the keys of a live run and more."""
    return {
        "run": run.id,
        "label": run.label,
        "name": run.name,
        "display_name": run.display_name,
        "user": run.user,
        "job": run.job,
        "nodes": run.nodes,
        "pids": run.pids,
        "gpus": [{"node": node, "index": i} for node, held in run.gpus.items() for i in held],
        "before_gpus": run.before_gpus,
        "command": run.command,
        "started": run.started,
        "ended": run.ended_at,
        "outcome": run.outcome,
        "ending": run.ending,
        "cause": run.cause,
        "error": run.error,
        "was_hung": run.was_hung,
        "exit_code": run.exit_code,
        "signal": run.signal,
        "requeued": run.ending == "requeued",
        "step": run.step,
        "total_steps": run.total_steps,
        "epoch": run.epoch,
        "loss": _number(run.loss),
        "metrics": {name: _number(value) for name, value in run.metrics.items()},
        "steps_per_second": None,
        "eta_seconds": None,
        "checkpoint": run.checkpoint and asdict(run.checkpoint),
        "alerts": run.alerts,
        "restarts": run.restarts,
        "job_restarts": run.job_restarts,
        "gpu_hours": {use: seconds / HOUR for use, seconds in run.gpu_s.items()},
        "logs": run.logs,
        "output_dirs": run.output_dirs,
    }


def runs_table(runs: Sequence[dict[str, Any]]) -> tuple[tuple[str, ...], ...]:
    """Lay out runs, as `run_as_json` gives them, under a row of headings."""
    return (_HEADINGS, *map(_row, runs)) if runs else ()


def run_card(run: EndedRun, now: float) -> Card:
    """Everything that is kept of one run."""
    save = run.checkpoint
    at_step = "" if save is None or save.step is None else f"step {save.step}, "
    of_total = f"/{run.total_steps}" if run.total_steps else ""
    spent_s = sum(run.gpu_s.values())
    facts = {
        "Owner": run.user or "an unknown user",
        "Job": run.job,
        "Where": _place(run),
        "Started": date_and_time(run.started),
        "Ended": date_and_time(run.ended_at),
        "Cause": run.cause,
        "Error": run.error,
        "Exit status": None if run.exit_code is None else str(run.exit_code),
        "Step": None if run.step is None else f"{run.step}{of_total}",
        "Epoch": None if run.epoch is None else f"{run.epoch:g}",
        "Loss": None if run.loss is None else f"{run.loss:.4g}",
        "Metrics": ", ".join(f"{name} {value:.5g}" for name, value in run.metrics.items()),
        "Last checkpoint": save and f"{save.path} ({at_step}{date_and_time(save.time)})",
        "GPU-hours": spent_s and f"{gpu_hours(spent_s)}: {uses_in_words(run.gpu_s)}",
        "Alerts": ", ".join(rule if n == 1 else f"{rule} ×{n}" for rule, n in run.alerts.items()),
        "Earlier restarts": run.restarts,
        "Earlier requeues": run.job_restarts,
        "Command": run.command,
        "Log": phrases.listed(run.logs),
        "Output": phrases.listed(run.output_dirs),
    }
    ago, took = format_duration(now - run.ended_at), format_duration(run.ended_at - run.started)
    return Card(
        f"{run.title} {run.how.removeprefix('has ')} {ago} ago, after {took}",
        lines=("It was hung when it ended.",) if run.was_hung else (),
        facts=tuple((name, str(value)) for name, value in facts.items() if value),
    )


def _row(run: dict[str, Any]) -> tuple[str, ...]:
    outcome = f"{run['ending']}: {run['cause']}" if run["cause"] else run["ending"]
    first, *others = run["nodes"]
    variant = run.get("display_name", "").removeprefix(run["name"])  # an older bot sends none
    return (
        f"{shorten(run['name'], _MAX_NAME_CHARACTERS)}{variant} ({shorten(run['label'], 18)})",
        shorten(run["user"] or "?", 12),
        shorten(outcome, _MAX_CELL_CHARACTERS),
        date_and_time(run["ended"]).rpartition(" ")[0],
        format_duration(run["ended"] - run["started"]),
        shorten(first, _MAX_CELL_CHARACTERS) + (f" +{len(others)}" if others else ""),
    )


def _place(run: EndedRun) -> str:
    gpus = (f"{node} GPU {','.join(map(str, held))}" for node, held in run.gpus.items())
    return phrases.listed(gpus) or phrases.listed(run.nodes)


def _number(value: float | None) -> float | str | None:
    """JSON has no NaN or infinity, so those become text."""
    return value if value is None or math.isfinite(value) else str(value)
