"""Ranks a run's logs as sources of its step, and merges their readings into one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from collectors.common.copying import copy_with
from collectors.logs.follow import Follower
from collectors.logs.reading import Reading
from collectors.run_files.locations import LogFile
from collectors.run_files.outcome import took_last_step


@dataclass(eq=False)
class FollowedLog:
    """One log that is being followed, and what is known about it."""

    file: LogFile
    follower: Follower
    created_during_run: bool | None  # None if the file system records no creation time
    old_content_skipped: bool  # when found, it had not been written since before the run
    reading: Reading = field(default_factory=Reading)
    polled: bool = False
    shared: bool = False  # other runs write to it too, so its steps count for no run
    polls_ahead: int = 0  # the polls in which it has advanced since the lead last advanced
    retired: bool = False  # it lost the lead, and has not been written to since
    ended_earlier: bool = False  # the end that it reports is an earlier fold's or stage's
    restarted: bool = False  # its reader raised, and the new reader has read nothing yet
    failing: bool = False  # its latest read raised


def merge(logs: Sequence[FollowedLog], errors_count: Callable[[FollowedLog], bool]) -> Reading:
    """The first log is the lead. It gives the step, and the others fill in what it lacks."""
    readings = [
        log.reading if errors_count(log) else copy_with(log.reading, error=None) for log in logs
    ]

    def first(name: str) -> Any:
        values = (getattr(each, name) for each in readings)
        return next((value for value in values if value is not None), None)

    lead = readings[0]
    any_finished = any(log.reading.finished and not log.ended_earlier for log in logs)
    # A final summary in another log does not outweigh a lead whose progress bar stopped short.
    finished = lead.finished or (not lead.total_steps and any_finished)
    more_to_come = lead.more_to_come or any(map(_has_just_begun, logs[1:]))
    return copy_with(
        lead,
        **{name: first(name) for name in ("epoch", "total_epochs", "loss", "error", "trainer")},
        bad_losses=next((each.bad_losses for each in readings if each.loss is not None), 0),
        loss_printed_as_zero=any(each.loss_printed_as_zero for each in readings),
        epoch_times=next((each.epoch_times for each in readings if each.epoch_times), ()),
        metrics=next((each.metrics for each in readings if each.metrics), {}),
        interrupted=any(each.interrupted for each in readings),
        stop=max(
            (each.stop for each in readings if each.stop),
            key=lambda stop: stop.by_scheduler,
            default=None,
        ),
        messages=tuple(line for log in logs if errors_count(log) for line in log.reading.messages),
        finished=finished and not more_to_come,
        more_to_come=more_to_come,
        side_work=sum(each.side_work for each in readings),
    )


def sort_key(log: FollowedLog) -> tuple[bool, bool, bool, int]:
    """Rank a log as a source of steps. The lowest key is the best.

    A text log beats an event file, whose steps may count samples or epochs. Among logs of one kind
    the highest step wins, because a buffered log lags.
    """
    reading = log.reading
    return reading.step is None, not log.file.is_text, reading.within_epoch, -(reading.step or 0)


def position(reading: Reading) -> tuple[int | None, float | None]:
    return reading.step, reading.epoch


def may_take_lead(log: FollowedLog, lead: FollowedLog) -> bool:
    """Whether `log` may replace the lead.

    A worse kind of log may advance alone only because it is written more often, so it must wait
    until the lead has reached its end.
    """
    over = lead.reading.finished or lead.reading.more_to_come or took_last_step(lead.reading)
    return over or sort_key(log)[:3] <= sort_key(lead)[:3]


def _has_just_begun(log: FollowedLog) -> bool:
    """Whether the log looks like a new fold or stage.

    It has advanced since the lead did, and is further from its end than a buffer's lag explains.
    """
    reading = log.reading
    if reading.within_epoch or not reading.total_steps:
        done, total = reading.epoch, reading.total_epochs
    else:
        done, total = reading.step, reading.total_steps
    return bool(log.polls_ahead and done is not None and total and done < total / 2)
