"""`/gpus RUN`: everything that is known about one run."""

from collections.abc import Iterator
from difflib import get_close_matches

from bot.commands.overview import is_halted, run_flags
from bot.commands.run_actions import run_actions
from bot.engine import Engine
from bot.rules.registry import POLICY_RULES, RESTART_RULES
from bot.state.run import Run
from bot.text import phrases
from bot.text.cards import Card
from bot.text.endings import exit_status, how_it_ended
from collectors.common.units import format_duration, format_mib

_MAX_HINTS = 3
_BEFORE_GPUS = "Its job holds GPUs, but none of its processes has used one yet."
_MAY_BE_OLD = "so what is shown may be old."


def detail(engine: Engine, run: Run) -> Card:
    training, now = run.training, engine.now
    rate, eta_s, save = training.steps.recent, training.eta_s, training.unfinished_save
    live = run.ended_at is None
    if live and is_halted(run_flags(engine, run)):
        rate = eta_s = None
    facts = {
        "Loss": None if training.loss is None else f"{training.loss:.4g}",
        "Speed": rate and phrases.speed(rate, "step"),
        "Last epoch": training.epoch_s and f"{training.epoch_s:.1f} s",
        "ETA": format_duration(eta_s) if live and eta_s is not None else None,
        "Exit status": exit_status(run),
        "Error": run.error and run.error.text,
        "Metrics": phrases.metrics(run),
        "GPU use": _gpu_use(engine, run) if live else None,
        "Incomplete checkpoint": save and phrases.checkpoint(save, now),
        "Log": phrases.listed(dict.fromkeys(log for part in run.parts for log in part.logs)),
        "Output": phrases.listed(dict.fromkeys(d for part in run.parts for d in part.output_dirs)),
    }
    blind_spots = [spot for part in run.parts[:1] for spot in part.blind_spots]
    if run.before_gpus:
        blind_spots = [_BEFORE_GPUS]
    blind_spots += dict.fromkeys(_failing_reads(engine, run))
    return Card(
        f"{run.title} {_state(engine, run)}",
        lines=(*blind_spots, *_unknown_rules(run)) if live else (),
        facts=(*phrases.summary(run, now), *((k, str(v)) for k, v in facts.items() if v)),
        buttons=run_actions(engine, run),
    )


def _failing_reads(engine: Engine, run: Run) -> Iterator[str]:
    """Yield a sentence for each lasting failure that the first part's blind spots do not give."""
    for part in run.live_parts:
        causes = engine.cluster.nodes[part.node].failing_sources
        if cause := causes.get("sampling") or causes.get("heartbeat"):
            yield f"The collector on {part.node} keeps failing ({cause}), {_MAY_BE_OLD}"
        elif cause := causes.get(f"run:{part.id}"):
            if not any(cause in spot for spot in run.parts[0].blind_spots):
                yield f"Reading its files on {part.node} keeps failing ({cause})."
        elif part.unreadable:
            yield f"Its files are not answering, {_MAY_BE_OLD}"


def _unknown_rules(run: Run) -> Iterator[str]:
    """Warnings about typos in a run's policies. The collector does not know the rules' names."""
    for variable, names, valid, verb in (
        ("GPUWARD_AUTO_CANCEL", run.auto_cancel, POLICY_RULES, "cancels"),
        ("GPUWARD_AUTO_RESTART", run.auto_restart, RESTART_RULES, "restarts"),
    ):
        unknown = [name for name in dict.fromkeys(names) if name not in valid]
        for name in unknown[:_MAX_HINTS]:
            close = get_close_matches(name, valid, n=1, cutoff=0.5)
            hint = f"Did you mean `{close[0]}`?" if close else f"Those that do: {', '.join(valid)}."
            yield f"{variable}: `{name}` is ignored, as it is no rule that {verb}. {hint}"


def _state(engine: Engine, run: Run) -> str:
    if run.ended_at is not None:
        outcome = how_it_ended(run).removeprefix("has ")
        ago, took = engine.now - run.ended_at, run.ended_at - run.started
        return f"{outcome} {format_duration(ago)} ago, after {format_duration(took)}"
    flags = ", ".join(run_flags(engine, run))
    state = f"has run for {format_duration(engine.now - run.started)}"
    return f"{state}: {flags}" if flags else state


def _gpu_use(engine: Engine, run: Run) -> str:
    held = engine.cluster.memory_mib(run)
    utils = [use.util for use in run.gpus.values() if use.util is not None and use.load]
    parts = []
    if utils:
        parts.append(f"{sum(utils) / len(utils):.0f}% load")
    if held:
        parts.append(format_mib(held))
    return ", ".join(parts)
