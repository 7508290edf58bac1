"""Estimates whether a run wrote a checkpoint, from the run's step and the bytes that it wrote."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from collectors.checkpoints.scan import Checkpoint
from collectors.common.units import MIB

# A run may write up to this much between two polls in logs and progress bars alone.
_MAX_LOG_BYTES = MIB
# In a job, ranks on other nodes may write most of a sharded checkpoint. The local ranks need only
# have written one of this many shards, or this many bytes if that is less.
_ASSUMED_SHARDS = 8
_SHARD_BYTES = 32 * MIB
_KEPT_POLLS = 4


@dataclass(frozen=True)
class Growth:
    """One checkpoint as seen at this poll and at the previous poll."""

    now: Checkpoint
    earlier: Checkpoint | None  # None if the checkpoint has just appeared

    @property
    def added_bytes(self) -> int:
        return self.now.size_bytes - (self.earlier.size_bytes if self.earlier else 0)

    @property
    def written_bytes(self) -> int:
        """The bytes written between the polls. A rewritten file, like last.pt, counts in full."""
        rewritten = (
            self.earlier and self.earlier.complete and self.earlier.written != self.now.written
        )
        return self.now.size_bytes if rewritten else self.added_bytes

    @property
    def is_small_and_whole(self) -> bool:
        """Whether the checkpoint looks finished, and is no larger than a poll's log output."""
        whole = self.now.complete or self.now.settling
        return whole and self.now.size_bytes < _MAX_LOG_BYTES


class Authorship:
    """A run's recent steps and write volumes, as evidence of which checkpoints it wrote.

    A checkpoint may be neither likely nor unlikely to be the run's, if the evidence is weak.
    """

    def __init__(self) -> None:
        self._in_job = False
        self._steps: deque[int] = deque(maxlen=_KEPT_POLLS)  # at each poll; newest last
        self._stride = 1  # the most that the run's step has advanced in one poll
        self._bytes_written: int | None = None
        # The bytes written between polls; newest last.
        self._writes: deque[int] = deque(maxlen=_KEPT_POLLS)

    def note(self, step: int | None, bytes_written: int | None, *, in_job: bool) -> None:
        """Record the run's step and the total bytes that it has written. Call this at each poll."""
        before = self._bytes_written
        self._bytes_written = bytes_written
        self._in_job = in_job
        if step is None:
            self._steps.clear()
        else:
            if self._steps:
                self._stride = max(self._stride, step - self._steps[-1])
            self._steps.append(step)
        # The total is a sum over live processes, so it falls when a rank exits.
        if bytes_written is None or before is None or bytes_written < before:
            self._writes.clear()
        else:
            self._writes.append(bytes_written - before)

    def is_likely(self, growth: Growth) -> bool:
        """Whether the checkpoint just grew, at the run's step, by about what the run wrote."""
        step, steps, grown_bytes = growth.now.step, self._steps, growth.written_bytes
        step_matches = None  # stays None if the steps cannot be compared
        if step is not None and len(steps) >= 2:
            step_matches = steps[-2] - 1 <= step <= steps[-1] + 1
        if grown_bytes <= 0 or step_matches is False:
            return False
        if not self._writes:
            return bool(step_matches)
        if step_matches is None:
            return grown_bytes >= _MAX_LOG_BYTES and 2 * self._extra_bytes >= grown_bytes
        if grown_bytes >= _MAX_LOG_BYTES:
            return self._wrote_its_share(grown_bytes, polls=1)
        # Any run could have written the first or last few bytes of a save. A small growth therefore
        # counts only if the whole checkpoint is small, and is judged by its full size.
        return growth.is_small_and_whole and self._wrote_its_share(growth.now.size_bytes, polls=2)

    def is_unlikely(self, growth: Growth) -> bool:
        """Whether the checkpoint grew by far more than the run wrote, or is far from its step."""
        step, steps, grown_bytes = growth.now.step, self._steps, growth.added_bytes
        if self._writes and grown_bytes >= _MAX_LOG_BYTES:
            return not self._wrote_its_share(grown_bytes, polls=2)
        step_is_evidence = growth.is_small_and_whole if self._writes else growth.earlier is None
        if grown_bytes <= 0 or not step_is_evidence or step is None or len(steps) < 2:
            return False
        # The stride allows for a log that shows only every hundredth step, for example.
        return not min(steps) - self._stride <= step <= max(steps) + self._stride

    def wrote_all(self, growths: Iterable[Growth]) -> bool:
        """Whether the run wrote enough in the latest poll to account for all these checkpoints.

        That is true of a run that saves best.pt beside last.pt, but not of two runs that save at
        the same step.
        """
        total = sum(growth.written_bytes for growth in growths)
        return bool(self._writes) and self._extra_bytes >= 0.9 * total

    @property
    def _extra_bytes(self) -> int:
        """The bytes written in the latest poll, above those of the quietest recent poll."""
        *before, latest = self._writes
        return latest - min(before, default=0)

    def _wrote_its_share(self, size_bytes: int, *, polls: int) -> bool:
        """Whether the run wrote enough in the last `polls` polls to account for `size_bytes`."""
        share = min(size_bytes / _ASSUMED_SHARDS, _SHARD_BYTES) if self._in_job else size_bytes / 2
        return sum(list(self._writes)[-polls:]) >= share
