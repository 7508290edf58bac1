"""Phrases that describe a run, shared so that all messages word them alike."""

from collections import defaultdict
from collections.abc import Iterable

from bot.state.load import GpuUse
from bot.state.run import Run
from bot.state.training import Save
from bot.text.cards import shorten
from collectors.common.units import format_duration, plural

_MAX_NODES_NAMED = 4


def owner(run: Run) -> str:
    """Return the owner's account, or "an unknown user"."""
    return run.user or "an unknown user"


def whose(run: Run) -> str:
    """Name the run with its owner, as in "ana's run train (1234)"."""
    return f"{owner(run)}'s run {run.title}"


def short_name(run: Run, most: int) -> str:
    """Cut the run's name to `most` characters, and add its variant, which is short already."""
    return f"{shorten(run.name, most)} {run.variant}".rstrip()


def listed(names: Iterable[str]) -> str:
    """Join the first few names and count the rest, as in "a, b, c, d and 2 more"."""
    all_names = list(names)
    more = len(all_names) - _MAX_NODES_NAMED
    return ", ".join(all_names[:_MAX_NODES_NAMED]) + (f" and {more} more" if more > 0 else "")


def gpus(uses: Iterable[GpuUse]) -> str:
    """List GPUs by node, as in "gpu1 GPU 0,1"."""
    by_node: dict[str, list[int]] = defaultdict(list)
    for use in uses:
        by_node[use.node].append(use.index)
    return listed(
        f"{node} GPU {','.join(map(str, sorted(indexes)))}" for node, indexes in by_node.items()
    )


def hosts(run: Run) -> str:
    """List the nodes where the run executes."""
    return listed(run.hosts)


def place(run: Run) -> str:
    """List the run's GPUs, or its nodes if no GPU is known."""
    return gpus(run.gpus.values()) or hosts(run)


def step(run: Run) -> str | None:
    """Describe the run's progress, as in "120/2000", or "epoch 3" if no step is known."""
    training = run.training
    epoch = None if training.epoch is None else f"epoch {training.epoch:g}"
    if training.step is None:
        return epoch
    count = (
        f"{training.step}/{training.total_steps}" if training.total_steps else str(training.step)
    )
    return f"{count} of {epoch}" if training.within_epoch and epoch else count


def speed(per_second: float, unit: str) -> str:
    """Format a rate, as in "2.5 steps/s", or "4.0 s/step" if it is below one per second."""
    if per_second >= 1:
        decimals = 1 if per_second < 100 else 0
        return f"{per_second:,.{decimals}f} {unit}s/s"
    return f"{1 / per_second:,.1f} s/{unit}"


def metrics(run: Run) -> str:
    """List the metrics that the run reported when it ended."""
    return ", ".join(f"{name} {value:.5g}" for name, value in run.metrics.items())


def checkpoint(save: Save, now: float) -> str:
    """Describe a checkpoint by its path, step and age."""
    at_step = "" if save.step is None else f"step {save.step}, "
    return f"{save.path} ({at_step}{format_duration(now - save.at)} ago)"


def unsaved(run: Run, now: float, since: Save | None = None) -> str:
    """Describe the work that a stop would lose: that after `since`, or else the last save."""
    save = since or run.training.last_save
    steps = run.training.steps_since(save)
    took = format_duration((run.ended_at or now) - max(save.at if save else 0, run.started))
    if save is None:
        return f"no checkpoint seen in {took}"
    # A buffered or sparse log may not show the steps since the save, so 0 is not reported.
    return f"{took} of work" if not steps else f"{plural(steps, 'step')} ({took})"


def summary(run: Run, now: float) -> tuple[tuple[str, str], ...]:
    """Return a card's facts about the run: its owner, place, progress and unsaved work."""
    save = run.training.last_save
    facts = {
        "Owner": owner(run),
        "Job": run.job,
        "Where": place(run),
        "Step": step(run),
        "Last checkpoint": checkpoint(save, now) if save else None,
        "Unsaved": None if run.interactive or run.model_server else unsaved(run, now),
        "Command": run.command,
    }
    return tuple((name, value) for name, value in facts.items() if value)
