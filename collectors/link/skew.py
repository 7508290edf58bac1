"""The difference between a node's clock and the bot's."""

from collectors.events import Event, JobsEvent, RunEvent

# A smaller error harms no rule, and correcting it would make start times wander.
_TOLERANCE_S = 0.5


class Skew:
    def __init__(self) -> None:
        self.seconds = 0.0  # what to add to the node's time to get the bot's

    def note(self, *, asked: float, bot_time: float, answered: float) -> None:
        """The bot read its clock between two readings of ours. A slow answer proves little."""
        least, most = bot_time - answered, bot_time - asked
        if not least - _TOLERANCE_S <= self.seconds <= most + _TOLERANCE_S:
            self.seconds = (least + most) / 2


def shifted(event: Event, seconds: float) -> Event:
    """The event with every moment in it moved."""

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
