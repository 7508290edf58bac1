"""Whether a run wrote a checkpoint, going by its step and by how much it was writing."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from collectors.checkpoints.scan import Checkpoint
from collectors.units import MIB

# Any run may write less than this between two polls, in logs and progress bars.
_MORE_THAN_LOGS_BYTES = MIB
# Ranks on other nodes write most of a sharded checkpoint.
_SHARDED = 8
_A_SHARD_BYTES = 32 * MIB
_KEPT_POLLS = 4


@dataclass(frozen=True)
class Growth:
    """A checkpoint at this poll, and at the one before."""

    now: Checkpoint
    earlier: Checkpoint | None

    @property
    def added_bytes(self) -> int:
        return self.now.size_bytes - (self.earlier.size_bytes if self.earlier else 0)

    @property
    def written_bytes(self) -> int:
        """A file such as last.pt is written anew, and keeps its size."""
        again = self.earlier and self.earlier.complete and self.earlier.written != self.now.written
        return self.now.size_bytes if again else self.added_bytes

    @property
    def is_small_and_whole(self) -> bool:
        whole = self.now.complete or self.now.settling
        return whole and self.now.size_bytes < _MORE_THAN_LOGS_BYTES


class Authorship:
    def __init__(self) -> None:
        self._in_job = False
        self._steps: deque[int] = deque(maxlen=_KEPT_POLLS)  # at each poll; newest last
        self._stride = 1  # the furthest that its step has moved in one poll
        self._bytes_written: int | None = None
        self._writes: deque[int] = deque(maxlen=_KEPT_POLLS)  # bytes in each poll

    def note(self, step: int | None, bytes_written: int | None, *, in_job: bool) -> None:
        """Call it at each poll."""
        before, self._bytes_written, self._in_job = self._bytes_written, bytes_written, in_job
        if step is None:
            self._steps.clear()
        else:
            self._steps.append(step)
            self._stride = max([self._stride, *(b - a for a, b in pairwise(self._steps))])
        # A rank that exits takes its count with it.
        if bytes_written is None or before is None or bytes_written < before:
            self._writes.clear()
        else:
            self._writes.append(bytes_written - before)

    def is_likely(self, growth: Growth) -> bool:
        """Whether it has just grown, at the run's own step, by about as much as the run wrote."""
        step, steps, grew = growth.now.step, self._steps, growth.written_bytes
        in_step = None if step is None or len(steps) < 2 else steps[-2] - 1 <= step <= steps[-1] + 1
        if grew <= 0 or in_step is False:
            return False
        if not self._writes:
            return bool(in_step)
        if in_step is None:
            return grew >= _MORE_THAN_LOGS_BYTES and 2 * self._unusual_bytes >= grew
        if grew >= _MORE_THAN_LOGS_BYTES:
            return self._wrote_its_share(grew, polls=1)
        # A save's first or last few bytes could be anyone's, so a small one is judged whole.
        return growth.is_small_and_whole and self._wrote_its_share(growth.now.size_bytes, polls=2)

    def is_unlikely(self, growth: Growth) -> bool:
        """Whether it grew while the run wrote far less, or appeared far from the run's step."""
        step, steps, grew = growth.now.step, self._steps, growth.added_bytes
        if self._writes and grew >= _MORE_THAN_LOGS_BYTES:
            return not self._wrote_its_share(grew, polls=2)
        telling = growth.is_small_and_whole if self._writes else growth.earlier is None
        if grew <= 0 or not telling or step is None or len(steps) < 2:
            return False
        # A log may show only every hundredth step.
        return not min(steps) - self._stride <= step <= max(steps) + self._stride

    def wrote_all(self, growths: Iterable[Growth]) -> bool:
        """As when it saves best.pt beside last.pt, and unlike two runs that save in step."""
        total = sum(each.written_bytes for each in growths)
        return bool(self._writes) and self._unusual_bytes >= 0.9 * total

    @property
    def _unusual_bytes(self) -> int:
        *before, latest = self._writes
        return latest - min(before, default=0)

    def _wrote_its_share(self, size_bytes: int, *, polls: int) -> bool:
        share = min(size_bytes / _SHARDED, _A_SHARD_BYTES) if self._in_job else size_bytes / 2
        return sum(list(self._writes)[-polls:]) >= share
