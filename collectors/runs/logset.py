"""All of one run's logs, read as one."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from collectors.host.files import born_at, printable
from collectors.logs.follow import Follower, follow
from collectors.logs.reading import Reading, Recovery
from collectors.runs.clues import FileId, LogFile, Subject
from collectors.runs.outcome import took_last_step

_MOST_LOGS = 8
_CLOCK_SLACK_S = 0.5
# A lagging log moves alone in at most two polls: one flush, and another as its writer exits.
_POLLS_TO_TAKE_OVER = 3


@dataclass(eq=False)
class _Log:
    file: LogFile
    follower: Follower
    born_with_run: bool | None  # None: its file system does not say
    lay_still: bool  # since before the run, so what it held was passed over
    reading: Reading = field(default_factory=Reading)
    polled: bool = False
    shared: bool = False  # other runs write to it too, so its steps are nobody's
    moves_alone: int = 0  # the polls in which it has moved since the lead last did
    retired: bool = False  # it lost the lead, and has not been written to since
    ended_earlier: bool = False  # the end that it tells of is an earlier fold's or stage's


class LogSet:
    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._logs: dict[FileId, _Log] = {}
        self._match: FileId | None = None
        self._rival_matches = False
        self._lead: _Log | None = None  # once steps have begun anew, the highest is not the latest
        self._work_elsewhere = 0
        self._recovery: Recovery | None = None
        self._dropped: set[FileId] = set()

    @property
    def names(self) -> dict[FileId, str]:
        shown = (log for log in self._logs.values() if not (log.file.guessed and log.shared))
        return {x.file.id: printable(x.file.name) for x in shown if not x.file.errors_only}

    @property
    def guessed(self) -> frozenset[FileId]:
        return frozenset(key for key, log in self._logs.items() if log.file.guessed)

    @property
    def _trusted(self) -> list[_Log]:
        """Best first. A guess counts only while the run's own logs tell nothing."""
        logs = [log for log in self._logs.values() if not log.shared]
        if len(logs) <= 1:
            return logs
        logs.sort(key=lambda log: (log is not self._lead, _standing(log)))
        own = [log for log in logs if not log.file.guessed]
        tell = any(log.reading.shows_progress for log in own)
        return own if tell else logs

    @property
    def problems(self) -> list[str]:
        shared = [
            f"Other runs write to {printable(log.file.name)} too: give each run a log of its own."
            for log in self._logs.values()
            if log.shared and not log.file.guessed
        ]
        return [
            *shared,
            *{each: 0 for log in self._logs.values() for each in log.follower.problems},
        ]

    @property
    def holds_only_this_run(self) -> bool:
        return all(log.born_with_run for log in self._trusted if log.reading.epoch_times)

    @property
    def in_doubt(self) -> bool:
        """Whether a glob's match could be another job's log."""
        log = self._logs.get(self._match) if self._match else None
        if log is None or log.born_with_run is not False:
            return self._rival_matches
        # It was there before the job. It is this job's if it lay still until its epochs began anew.
        epochs = log.reading.epoch_times
        return self._rival_matches or not log.lay_still or bool(epochs and epochs[0][0] > 1)

    def add(self, files: Iterable[LogFile], subject: Subject) -> None:
        since = subject.owns_since - _CLOCK_SLACK_S
        for file in files:
            if file.id in self._logs and not file.guessed and self._logs[file.id].file.guessed:
                self._logs[file.id].file, self._logs[file.id].shared = file, False
            # A follower keeps up with rotation by itself.
            known = any(file.name == log.file.name for log in self._logs.values())
            if known or file.id in self._logs or file.id in self._dropped or not self._make_room():
                continue
            born, lay_still = born_at(file.path), file.written < since
            born_with_run = None if born is None else born >= since and not lay_still
            with suppress(OSError):
                follower = follow(
                    file.path,
                    self._patterns,
                    name=file.name,
                    skip_existing=lay_still,
                    all_new=bool(born_with_run) and subject.from_the_start,
                )
                self._logs[file.id] = _Log(file, follower, born_with_run, lay_still)

    def _make_room(self) -> bool:
        # Of the newest, since the first found are its own output, where an error would come.
        retired = (key for key, log in reversed(self._logs.items()) if log.retired)
        if len(self._logs) >= _MOST_LOGS and (key := next(retired, None)):
            self._logs.pop(key).follower.close()
            self._dropped.add(key)
        return len(self._logs) < _MOST_LOGS

    def choose(self, newest_first: Sequence[LogFile], subject: Subject, *, contested: bool) -> None:
        """Follow one of a glob's matches, and move to a newer one once that has gone quiet."""
        self._rival_matches = contested or (subject.in_job and len(newest_first) > 1)
        if not newest_first or newest_first[0].id == self._match:
            return
        if self._match and (log := self._logs.get(self._match)):
            now = next((file for file in newest_first if file.id == self._match), log.file)
            if now.written != log.file.written:
                log.file = now
                return
            self._logs.pop(self._match).follower.close()
        self._match = newest_first[0].id
        self.add(newest_first[:1], subject)

    def attach(self, others: Collection[FileId], their_guesses: Collection[FileId]) -> bool:
        """Take in what newly added logs already hold, and say whether there were any."""
        for key, log in self._logs.items():
            log.shared |= key in others or (log.file.guessed and key in their_guesses)
        fresh = [log for log in self._logs.values() if not log.polled]
        for log in fresh:
            log.polled = True
            self._read(log)
        return bool(fresh)

    def poll(self, *, final: bool = False) -> bool:
        """Whether anything was written."""
        before = {log: log.reading for log in self._trusted}
        grown = [x for x in self._logs.values() if not x.shared and self._read(x, final=final)]
        if grown and len(before) > 1 and not final:
            self._follow_the_work(before)
        return any(log in self._trusted for log in grown)

    def _follow_the_work(self, before: dict[_Log, Reading]) -> None:
        """With a log for each fold or stage, the lead passes to the one that keeps moving."""
        lead = next(iter(before))
        moved = [log for log, old in before.items() if _place(log.reading) != _place(old)]
        if lead in moved:
            for log in before:
                log.moves_alone = 0
            now = lead.reading
            if not now.within_epoch and (now.step or 0) < (before[lead].step or 0):
                self._give_lead_to(lead)
            return
        heirs = [log for log in moved if _may_succeed(log, lead)]
        self._work_elsewhere += len(heirs)
        for log in heirs:
            log.moves_alone += 1
        if heir := next((x for x in heirs if x.moves_alone >= _POLLS_TO_TAKE_OVER), None):
            lead.retired = True
            self._give_lead_to(heir)

    def _give_lead_to(self, lead: _Log) -> None:
        self._lead = lead
        for log in self._logs.values():
            log.moves_alone, log.ended_earlier = 0, log is not lead and log.reading.finished

    def _read(self, log: _Log, *, final: bool = False) -> bool:
        with suppress(OSError):  # a stale NFS handle costs that log alone
            grew = log.follower.poll()
            if grew or final:
                found = log.follower.reading(final)
                if log.file.errors_only:
                    found = Reading(error=found.error, interrupted=found.interrupted)
                if found.recovery != log.reading.recovery and self._errors_count(log):
                    self._recovery = found.recovery
                log.reading, log.retired = found, log.retired and not grew
            return grew
        return False

    @property
    def reading(self) -> Reading:
        """The best-placed log gives the step; the others fill in what it lacks."""
        if len(logs := self._trusted) <= 1:
            return replace(logs[0].reading, recovery=self._recovery) if logs else Reading()
        readings = [
            log.reading if self._errors_count(log) else replace(log.reading, error=None)
            for log in logs
        ]

        def first(name: str) -> Any:
            return next((v for each in readings if (v := getattr(each, name)) is not None), None)

        lead = readings[0]
        said_so = any(log.reading.finished and not log.ended_earlier for log in logs)
        # A summary in one log does not outweigh a bar in another that stopped short.
        finished = lead.finished or (not lead.total_steps and said_so)
        more_to_come = lead.more_to_come or any(map(_has_just_begun, logs[1:]))
        return replace(
            lead,
            **{name: first(name) for name in ("epoch", "total_epochs", "loss", "error", "trainer")},
            bad_losses=next((each.bad_losses for each in readings if each.loss is not None), 0),
            epoch_times=next((each.epoch_times for each in readings if each.epoch_times), ()),
            metrics=next((each.metrics for each in readings if each.metrics), {}),
            interrupted=any(each.interrupted for each in readings),
            recovery=self._recovery,
            finished=finished and not more_to_come,
            more_to_come=more_to_come,
            side_work=self._work_elsewhere + sum(each.side_work for each in readings),
        )

    def _errors_count(self, log: _Log) -> bool:
        """If the run has a log of its own, its errors are there."""
        own = (x for x in self._logs.values() if not (x.shared or x.file.guessed))
        return not log.file.guessed or not any(x.file.is_text for x in own)

    @property
    def lead_has_error(self) -> bool:
        return any(log.reading.error for log in self._trusted[:1])

    def tail(self, lines: int) -> list[str]:
        """The end of the log with the error, or else of the best-placed one."""
        shared = [log for log in self._logs.values() if log.shared and not log.file.guessed]
        logs = sorted([*self._trusted, *shared], key=lambda log: not log.reading.error)
        return next(filter(None, (log.follower.tail(lines) for log in logs)), [])

    def close(self) -> None:
        for log in self._logs.values():
            log.follower.close()


def _standing(log: _Log) -> tuple[bool, bool, bool, int]:
    """Lowest is best. An event file's steps may count samples or epochs; a buffered log lags."""
    reading = log.reading
    return reading.step is None, not log.file.is_text, reading.within_epoch, -(reading.step or 0)


def _place(reading: Reading) -> tuple[int | None, float | None]:
    return reading.step, reading.epoch


def _may_succeed(log: _Log, lead: _Log) -> bool:
    """A poorer kind of log may only be written more often, unless the lead has reached its end."""
    over = lead.reading.finished or lead.reading.more_to_come or took_last_step(lead.reading)
    return over or _standing(log)[:3] <= _standing(lead)[:3]


def _has_just_begun(log: _Log) -> bool:
    """It moved after the lead did, and is further from its end than a buffer's lag explains."""
    now = log.reading
    by_epochs = now.within_epoch or not now.total_steps
    done, total = (now.epoch, now.total_epochs) if by_epochs else (now.step, now.total_steps)
    return bool(log.moves_alone and done is not None and total and done < total / 2)
