"""A run's state in words, the same wherever it is shown."""

from collections import defaultdict
from collections.abc import Iterable

from bot.state.load import GpuUse
from bot.state.run import Run
from bot.state.training import Save
from collectors.units import format_duration, plural

_MOST_NODES_NAMED = 4


def owner(run: Run) -> str:
    return run.user or "an unknown user"


def whose(run: Run) -> str:
    return f"{owner(run)}'s run {run.title}"


def listed(names: Iterable[str]) -> str:
    every = list(names)
    more = len(every) - _MOST_NODES_NAMED
    return ", ".join(every[:_MOST_NODES_NAMED]) + (f" and {more} more" if more > 0 else "")


def gpus(uses: Iterable[GpuUse]) -> str:
    """As in "gpu1 GPU 0,1"."""
    by_node: dict[str, list[int]] = defaultdict(list)
    for use in uses:
        by_node[use.node].append(use.index)
    return listed(
        f"{node} GPU {','.join(map(str, sorted(indexes)))}" for node, indexes in by_node.items()
    )


def hosts(run: Run) -> str:
    return listed(run.hosts)


def place(run: Run) -> str:
    return gpus(run.gpus.values()) or hosts(run)


def step(run: Run) -> str | None:
    """As in "120/2000", or "epoch 3" when that is all there is."""
    training = run.training
    epoch = None if training.epoch is None else f"epoch {training.epoch:g}"
    if training.step is None:
        return epoch
    count = (
        f"{training.step}/{training.total_steps}" if training.total_steps else str(training.step)
    )
    return f"{count} of {epoch}" if training.within_epoch and epoch else count


def speed(per_second: float, unit: str) -> str:
    if per_second >= 1:
        return f"{per_second:,.{1 if per_second < 100 else 0}f} {unit}s/s"
    return f"{1 / per_second:,.1f} s/{unit}"


def metrics(run: Run) -> str:
    return ", ".join(f"{name} {value:.5g}" for name, value in run.metrics.items())


def checkpoint(save: Save, now: float) -> str:
    at_step = "" if save.step is None else f"step {save.step}, "
    return f"{save.path} ({at_step}{format_duration(now - save.at)} ago)"


def unsaved(run: Run, now: float) -> str:
    """What stopping it now would throw away."""
    save = run.training.last_save
    steps = run.training.steps_since(save)
    took = format_duration((run.ended_at or now) - max(save.at if save else 0, run.started))
    if save is None:
        return f"no checkpoint seen in {took}"
    return f"{took} of work" if steps is None else f"{plural(steps, 'step')} ({took})"


def summary(run: Run, now: float) -> tuple[tuple[str, str], ...]:
    """Whose it is, where it runs and what is at stake."""
    save = run.training.last_save
    facts = {
        "Owner": owner(run),
        "Job": run.job,
        "Where": place(run),
        "Step": step(run),
        "Last checkpoint": save and checkpoint(save, now),
        "Unsaved": None if run.interactive or run.model_server else unsaved(run, now),
        "Command": run.command,
    }
    return tuple((name, value) for name, value in facts.items() if value)
