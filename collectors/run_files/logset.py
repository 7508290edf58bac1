"""Reads all of one run's logs, and merges what they say into one `Reading`.

A run may write several logs at once: stdout, a log file and TensorBoard events. It may also start a
new log for each fold or stage. The log that supplies the step is called the lead.
"""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from collectors.common.copying import copy_with
from collectors.host.failures import Failures
from collectors.host.files import creation_time, printable
from collectors.logs.follow import Follower, follow
from collectors.logs.reading import Reading, Recovery
from collectors.logs.relayed import RelayFollower
from collectors.run_files.locations import FileId, LogFile, RunSource, log_at
from collectors.run_files.merging import FollowedLog, may_take_lead, merge, position, sort_key

_MAX_LOGS = 8
_CLOCK_SLACK_S = 0.5
# Another log becomes the lead after advancing in this many polls while the lead stands still. A
# buffered log that merely lags does so in at most two: at one flush, and as its writer exits.
_POLLS_TO_TAKE_OVER = 3


class LogSet:
    """The logs of one run."""

    def __init__(self, patterns: Sequence[str], failures: Failures | None = None) -> None:
        self._patterns = patterns
        self._failures = failures or Failures()
        self._unopened: dict[Path, LogFile] = {}  # by name: the logs that could not be opened
        self._logs: dict[FileId, FollowedLog] = {}
        self._match: FileId | None = None  # which of a glob's matches is being followed
        self._match_is_contested = False  # that match could be another job's
        # Set once the steps restart, because the log with the highest step is then not the latest.
        self._lead: FollowedLog | None = None
        self._work_elsewhere = 0  # counts the advances of other logs while the lead stood still
        self._recovery: Recovery | None = None
        self._dropped: set[FileId] = set()  # closed to make room, and never added again

    @property
    def names(self) -> dict[FileId, str]:
        """The paths to show as the run's logs, by file id."""
        shown = (log for log in self._logs.values() if not (log.file.guessed and log.shared))
        return {log.file.id: printable(log.file.name) for log in shown if not log.file.errors_only}

    @property
    def summary(self) -> object:
        """A value that changes whenever `names`, `guessed`, `problems` or `in_doubt` does."""
        logs = [(log.file, log.shared, *log.follower.problems) for log in self._logs.values()]
        return logs, self.in_doubt

    @property
    def guessed(self) -> frozenset[FileId]:
        """The logs that were only found near the run's output."""
        return frozenset(key for key, log in self._logs.items() if log.file.guessed)

    @property
    def _trusted(self) -> list[FollowedLog]:
        """The logs that count, best first. Guesses count only while no other shows progress."""
        logs = [log for log in self._logs.values() if not log.shared]
        if len(logs) <= 1:
            return logs
        logs.sort(key=lambda log: (log is not self._lead, sort_key(log)))
        own = [log for log in logs if not log.file.guessed]
        own_show_progress = any(log.reading.shows_progress for log in own)
        return own if own_show_progress else logs

    @property
    def problems(self) -> list[str]:
        """A message for each problem with the logs that the owner should know of."""
        shared = [
            f"Other runs write to {printable(log.file.name)} too: give each run a log of its own."
            for log in self._logs.values()
            if log.shared and not log.file.guessed
        ]
        from_readers = (problem for log in self._logs.values() for problem in log.follower.problems)
        return [*shared, *dict.fromkeys(from_readers)]

    @property
    def lead_is_failing(self) -> bool:
        """Whether reading the log that gives the run's progress keeps failing."""
        if not (lasting := self._failures.lasting):
            return False
        return any(_task(log.file) in lasting for log in self._trusted[:1])

    @property
    def holds_only_this_run(self) -> bool:
        """Whether every log that gives epoch times was created during this run."""
        return all(log.created_during_run for log in self._trusted if log.reading.epoch_times)

    @property
    def in_doubt(self) -> bool:
        """Whether a glob's match could be another job's log."""
        log = self._logs.get(self._match) if self._match else None
        if log is None or log.created_during_run is not False:
            return self._match_is_contested
        # The log existed before the job. It is this job's only if nothing wrote to it between the
        # job's start and its discovery, and its epochs then began again from the first.
        epochs = log.reading.epoch_times
        return (
            self._match_is_contested
            or not log.old_content_skipped
            or bool(epochs and epochs[0][0] > 1)
        )

    def add(self, files: Iterable[LogFile], subject: RunSource) -> None:
        """Start following those of the files that are new, as far as there is room."""
        since = subject.owns_since - _CLOCK_SLACK_S
        for file in files:
            existing = self._logs.get(file.id)
            if existing and existing.file.guessed and not file.guessed:
                # The guess has proved to be the run's own log.
                existing.file = file
                existing.shared = False
            # A new file under a known name is a rotation, which the follower handles by itself.
            known = any(file.name == log.file.name for log in self._logs.values())
            if known or file.id in self._logs or file.id in self._dropped or not self._make_room():
                continue
            created_at = None if file.open_relay else creation_time(file.path)
            predates_run = file.written < since and not file.open_relay
            created_during_run = True if file.open_relay else None  # it leaves out earlier runs
            if created_at is not None:
                created_during_run = created_at >= since and not predates_run
            if file.start is not None:
                created_during_run, predates_run = True, False  # all that is read is this run's
            try:
                follower = self._follow(
                    file,
                    skip_existing=predates_run,
                    all_new=bool(created_during_run) and subject.from_the_start,
                    inherited=created_during_run is False,
                )
            except Exception as error:
                if not file.guessed:  # a guess that the owner cannot open is not the run's log
                    self._unopened[file.name] = file
                    self._failures.note(_task(file), error)
            else:
                self._forget_unopened(file)
                self._logs[file.id] = FollowedLog(file, follower, created_during_run, predates_run)

    def _follow(
        self, file: LogFile, *, skip_existing: bool, all_new: bool, inherited: bool = False
    ) -> Follower:
        if file.open_relay and file.writer:
            return RelayFollower(file.open_relay(), self._patterns, file.writer)
        return follow(
            file.path,
            self._patterns,
            name=file.name,
            skip_existing=skip_existing,
            all_new=all_new,
            writer=file.writer,
            inherited=inherited,
            start=file.start or 0,
        )

    def reopen(self, subject: RunSource) -> None:
        """Try again to open the logs that could not be opened, and forget those that are gone."""
        for file in list(self._unopened.values()):
            now = next(log_at(file.path, file.name), None)
            if now and now.id not in self._logs:
                self.add([replace(file, id=now.id, written=now.written)], subject)
            else:
                self._forget_unopened(file)

    def _forget_unopened(self, file: LogFile) -> None:
        self._unopened.pop(file.name, None)
        self._failures.clear(_task(file))

    def _drop(self, key: FileId) -> None:
        log = self._logs.pop(key)
        self._failures.clear(_task(log.file))
        log.follower.close()

    def _make_room(self) -> bool:
        """Drop a retired log if the set is full. Returns whether there is room for another."""
        # The newest retired log is dropped. The first logs found are the run's stderr and stdout,
        # where an error would appear.
        retired = (key for key, log in reversed(self._logs.items()) if log.retired)
        if len(self._logs) >= _MAX_LOGS and (key := next(retired, None)):
            self._drop(key)
            self._dropped.add(key)
        return len(self._logs) < _MAX_LOGS

    def choose(
        self, newest_first: Sequence[LogFile], subject: RunSource, *, contested: bool
    ) -> None:
        """Follow one of a glob's matches. Switch to a newer match once the current one is quiet."""
        self._match_is_contested = contested or (subject.in_job and len(newest_first) > 1)
        if not newest_first or newest_first[0].id == self._match:
            return
        if self._match and (log := self._logs.get(self._match)):
            current = next((file for file in newest_first if file.id == self._match), log.file)
            if current.written != log.file.written:
                log.file = current
                return
            self._drop(self._match)
        for file in [each for each in self._unopened.values() if each.id == self._match]:
            self._forget_unopened(file)
        self._match = newest_first[0].id
        self.add(newest_first[:1], subject)

    def attach(self, others: Collection[FileId], their_guesses: Collection[FileId]) -> bool:
        """Read what newly added logs already hold. Returns whether there were any such logs.

        This also marks shared logs: `others` are the logs that other runs write to, and
        `their_guesses` are the logs that other runs have only guessed.
        """
        for key, log in self._logs.items():
            log.shared |= key in others or (log.file.guessed and key in their_guesses)
        added = [log for log in self._logs.values() if not log.polled]
        for log in added:
            log.polled = True
            self._read(log)
        return bool(added)

    def poll(self, *, final: bool = False) -> bool:
        """Read what is new in each log. Returns whether any log that counts has grown."""
        if len(self._logs) == 1:  # the usual case, in which there is no lead to choose
            (log,) = self._logs.values()
            return not log.shared and self._read(log, final=final)
        before = {log: log.reading for log in self._trusted}
        grown = [
            log for log in self._logs.values() if not log.shared and self._read(log, final=final)
        ]
        if grown and len(before) > 1 and not final:
            self._update_lead(before)
        return not set(grown).isdisjoint(self._trusted)

    def _update_lead(self, before: dict[FollowedLog, Reading]) -> None:
        """Pass the lead to a log that keeps advancing, as when each fold or stage has its own."""
        lead = next(iter(before))
        moved = [log for log, old in before.items() if position(log.reading) != position(old)]
        if lead in moved:
            for log in before:
                log.polls_ahead = 0
            reading = lead.reading
            if not reading.within_epoch and (reading.step or 0) < (before[lead].step or 0):
                self._give_lead_to(lead)  # its steps restarted, and it must not lose the lead
            return
        candidates = [log for log in moved if may_take_lead(log, lead)]
        self._work_elsewhere += len(candidates)
        for log in candidates:
            log.polls_ahead += 1
        successors = [log for log in candidates if log.polls_ahead >= _POLLS_TO_TAKE_OVER]
        if successors:
            lead.retired = True
            self._give_lead_to(successors[0])

    def _give_lead_to(self, lead: FollowedLog) -> None:
        self._lead = lead
        for log in self._logs.values():
            log.polls_ahead = 0
            log.ended_earlier = log is not lead and log.reading.finished

    def _read(self, log: FollowedLog, *, final: bool = False) -> bool:
        """Update one log's reading. Returns whether it has grown. An error costs only this log."""
        try:
            grew = log.follower.poll()
            found = log.follower.reading(final) if grew or final else None
        except Exception as error:
            log.failing = True
            self._failures.note(_task(log.file), error)
            if not isinstance(error, OSError):
                self._skip_content(log)
            return False
        if log.failing and (grew or not log.restarted):
            log.failing = log.restarted = False
            self._failures.clear(_task(log.file))
        if found is None or log.restarted:
            return False
        if log.file.errors_only:
            found = Reading(
                error=found.error,
                interrupted=found.interrupted,
                stop=found.stop,
                messages=found.messages,
            )
        if found.recovery != log.reading.recovery and self._errors_count(log):
            self._recovery = found.recovery
        log.reading = found
        if grew:
            log.retired = False
        return grew

    def _skip_content(self, log: FollowedLog) -> None:
        """Follow the log from its end with a new reader, as the same bytes would fail again."""
        with suppress(OSError):
            follower = self._follow(log.file, skip_existing=True, all_new=True)
            log.follower.close()
            log.follower, log.restarted = follower, True

    @property
    def reading(self) -> Reading:
        """The merged reading of the logs that count."""
        if len(logs := self._trusted) <= 1:
            if logs and logs[0].reading.recovery is self._recovery:
                return logs[0].reading
            return copy_with(logs[0].reading, recovery=self._recovery) if logs else Reading()
        merged = merge(logs, self._errors_count)
        side_work = merged.side_work + self._work_elsewhere
        return copy_with(merged, recovery=self._recovery, side_work=side_work)

    def _errors_count(self, log: FollowedLog) -> bool:
        """Whether errors in this log are the run's.

        Errors in a guessed log do not count if the run has a text log of its own.
        """
        own = (other for other in self._logs.values() if not (other.shared or other.file.guessed))
        return not log.file.guessed or not any(other.file.is_text for other in own)

    @property
    def lead_has_error(self) -> bool:
        return any(log.reading.error for log in self._trusted[:1])

    def tail(self, lines: int) -> list[str]:
        """Return the last lines of the log that has an error, or else of the best log."""
        shared = [log for log in self._logs.values() if log.shared and not log.file.guessed]
        logs = sorted([*self._trusted, *shared], key=lambda log: not log.reading.error)
        errors = []
        for log in logs:
            try:
                if found := log.follower.tail(lines):
                    return found
            except Exception as error:
                errors.append(error)
        if errors:  # no other log could stand in
            raise errors[0]
        return []

    def close(self) -> None:
        for log in self._logs.values():
            log.follower.close()


def _task(file: LogFile) -> str:
    """Return the name under which a log's failures are recorded and shown."""
    return f"Its log {printable(file.name)} cannot be read"
