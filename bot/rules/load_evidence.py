"""Describes what a stalled run's GPUs are doing, for its alert."""

from statistics import fmean

from bot.state.load import GpuUse
from bot.state.run import Run
from bot.text import phrases


def describe_load(run: Run) -> str:
    """One sentence on the readings, and on what they suggest."""
    uses, activity = list(run.gpus.values()), run.rhythm
    spinning = [use for use in uses if use.load in ("spin", "pinned")]
    if activity.load == "idle":
        return "Its GPUs are idle: it may be waiting for data, a lock or the file system."
    if activity.load == "spin":
        return f"Its GPUs show {_readings(spinning)}: the mark of a hung collective."
    if activity.load == "barrier" or activity.wait:
        others = [use for use in uses if use.load not in ("spin", "pinned")]
        if spinning and others:
            return _describe_split(run, spinning, others)
    if activity.load == "work" and run.own_work:
        return "Its GPUs are still busy: it may be in an endless loop or a hung collective."
    if not uses:
        return "Its GPUs cannot be seen, so this alert rests on its files alone."
    return "The load on its GPUs is unknown, or mixed with another run's."


def _describe_split(run: Run, spinning: list[GpuUse], others: list[GpuUse]) -> str:
    """Describe a run in which only some GPUs spin. A suspect is named only if it stands alone."""
    state = "idle" if all(use.load == "idle" for use in others) else "not waiting"
    rest = f"while the other GPUs spin, waiting. They show {_readings(spinning)}."
    # The readings of a shared GPU may be another run's, so they do not set its rank apart.
    if len(others) > 1 or (others[0].shared and others[0].load != "idle"):
        return f"{phrases.gpus(others)}: {state} {rest}"
    ranks = run.ranks_on(others[0])
    rank = f" (rank {ranks[0].number})" if len(ranks) == 1 and ranks[0].number is not None else ""
    return f"Suspect {phrases.gpus(others)}{rank}: {state} {rest}"


def _readings(uses: list[GpuUse]) -> str:
    known = all(use.has_norm for use in uses)
    if silent := [use for use in uses if use.no_traffic]:
        usual = [use.usual_mem_util for use in silent if use.usual_mem_util is not None]
        usually = f", against its usual {fmean(usual):.0f}%" if known and usual else ""
        now = fmean(use.mem_util or 0 for use in silent)
        return f"100% with {now:.0f}% memory utilisation{usually}"
    if any(use.power_w is None for use in uses):
        return "100%"
    usual_w = fmean(use.usual_power_w for use in uses)
    usually = f", against its usual {usual_w:.0f} W" if known else ""
    return f"100% at a flat {fmean(use.power_w or 0 for use in uses):.0f} W{usually}"
