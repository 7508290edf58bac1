"""Measures and corrects clock skew: the difference between a node's clock and the bot's."""

from collectors.events import Event, JobsEvent, RunEvent

# A smaller error affects no rule, and correcting it would make runs' start times jitter.
_TOLERANCE_S = 0.5


class Skew:
    """A running estimate of clock skew, made from ping round trips."""

    def __init__(self) -> None:
        self.seconds = 0.0  # what to add to the node's time to get the bot's

    def note(self, *, asked: float, bot_time: float, answered: float) -> None:
        """Update the estimate from one round trip.

        The bot read `bot_time` at some moment between `asked` and `answered`, which are on the
        node's clock. That bounds the skew. The estimate changes only if it is outside the bounds,
        so a slow round trip, whose bounds are wide, does not spoil a good estimate.
        """
        min_s, max_s = bot_time - answered, bot_time - asked
        if not min_s - _TOLERANCE_S <= self.seconds <= max_s + _TOLERANCE_S:
            self.seconds = (min_s + max_s) / 2


def shifted(event: Event, seconds: float) -> Event:
    """Return a copy of the event with `seconds` added to each of its timestamps."""

    def moved(time: float | None) -> float | None:
        return None if time is None else max(0.0, time + seconds)

    changes: dict[str, object] = {"time": moved(event.time)}
    if isinstance(event, RunEvent):
        changes["started"] = moved(event.started)
    elif isinstance(event, JobsEvent):
        changes["jobs"] = [
            job.model_copy(update={"started": moved(job.started), "ends_by": moved(job.ends_by)})
            for job in event.jobs
        ]
    return event.model_copy(update=changes)
