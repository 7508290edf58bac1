"""`/gpus RUN`: one run."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import get_args

from bot.alerts.messages import run_buttons
from bot.cards import Card
from bot.commands.overview import is_halted, troubles
from bot.config import PolicyRule
from bot.engine import Engine
from bot.state import phrases
from bot.state.run import Run
from collectors.units import format_duration, format_mib

_OUTCOMES = {"unknown": "ended", "cancelled": "was cancelled"}
_MOST_HINTS = 3


def detail(engine: Engine, run: Run) -> Card:
    training, now = run.training, engine.now
    rate, eta_s, save = training.steps.recent, training.eta_s, training.unfinished_save
    live = run.ended_at is None
    if live and is_halted(troubles(engine, run)):
        rate = eta_s = None
    facts = {
        "Loss": None if training.loss is None else f"{training.loss:.4g}",
        "Speed": rate and phrases.speed(rate, "step"),
        "Last epoch": training.epoch_s and f"{training.epoch_s:.1f} s",
        "ETA": format_duration(eta_s) if live and eta_s is not None else None,
        "Error": run.error and run.error.text,
        "Metrics": phrases.metrics(run),
        "GPU use": _gpu_use(engine, run) if live else None,
        "Incomplete checkpoint": save and phrases.checkpoint(save, now),
        "Log": phrases.listed(dict.fromkeys(log for part in run.parts for log in part.logs)),
        "Output": phrases.listed(dict.fromkeys(d for part in run.parts for d in part.output_dirs)),
    }
    blind_spots = [spot for part in run.parts[:1] for spot in part.blind_spots]
    if any(part.unreadable for part in run.live_parts):
        blind_spots.append("Its files are not answering, so what is shown may be old.")
    return Card(
        f"{run.title} {_state(engine, run)}",
        lines=(*blind_spots, *_unknown_rules(run)) if live else (),
        facts=(*phrases.summary(run, now), *((k, str(v)) for k, v in facts.items() if v)),
        buttons=run_buttons(run),
    )


def _unknown_rules(run: Run) -> Iterator[str]:
    """Its collector does not know the rules, so it cannot say this."""
    valid = get_args(PolicyRule)
    for name in [each for each in dict.fromkeys(run.auto_cancel) if each not in valid][
        :_MOST_HINTS
    ]:
        close = get_close_matches(name, valid, n=1, cutoff=0.5)
        hint = f"Did you mean `{close[0]}`?" if close else f"Those that do: {', '.join(valid)}."
        yield f"GPUWARD_AUTO_CANCEL: `{name}` is ignored, as it is no rule that cancels. {hint}"


def _state(engine: Engine, run: Run) -> str:
    if run.ended_at is not None:
        outcome = _OUTCOMES.get(run.outcome or "unknown", run.outcome)
        ago, took = engine.now - run.ended_at, run.ended_at - run.started
        return f"{outcome} {format_duration(ago)} ago, after {format_duration(took)}"
    flags = ", ".join(troubles(engine, run))
    return f"has run for {format_duration(engine.now - run.started)}" + f": {flags}" * bool(flags)


def _gpu_use(engine: Engine, run: Run) -> str:
    held = engine.cluster.memory_mib(run)
    utils = [use.util for use in run.gpus.values() if use.util is not None and use.load]
    load = [f"{sum(utils) / len(utils):.0f}% load"] if utils else []
    return ", ".join([*load, *[format_mib(held)] * bool(held)])
