"""Whether a run wrote a checkpoint, going by its step and by how much it was writing."""

from collections import deque

from collectors.checkpoints.scan import Checkpoint

# Any run may write less than this between two polls, in logs and progress bars.
_MORE_THAN_LOGS_BYTES = 2**20
# Ranks on other nodes write most of a sharded checkpoint.
_SHARDED = 8
_KEPT_POLLS = 4


class Authorship:
    def __init__(self) -> None:
        self._step: int | None = None
        self._steps: range | None = None  # that it went through in the last poll
        self._bytes_written: int | None = None
        self._writes: deque[int] = deque(maxlen=_KEPT_POLLS)  # bytes in each poll; newest last

    def note(self, step: int | None, bytes_written: int | None) -> None:
        """Call it at each poll."""
        last = self._step
        self._steps = None if step is None or last is None else range(last - 1, step + 2)
        if bytes_written is None or self._bytes_written is None:
            self._writes.clear()
        else:
            self._writes.append(max(0, bytes_written - self._bytes_written))
        self._step, self._bytes_written = step, bytes_written

    def is_likely(self, now: Checkpoint, earlier: Checkpoint | None, *, in_job: bool) -> bool:
        """Whether it has just grown, at the run's own step, by about as much as the run wrote."""
        grew = now.size_bytes - (earlier.size_bytes if earlier else 0)
        in_step = None if now.step is None or self._steps is None else now.step in self._steps
        if grew <= 0 or in_step is False:
            return False
        if not self._writes:
            return bool(in_step)
        *before, wrote = self._writes
        if in_step is None:
            return grew >= _MORE_THAN_LOGS_BYTES and 2 * (wrote - min(before, default=0)) >= grew
        share = _SHARDED if in_job else 2
        if grew >= _MORE_THAN_LOGS_BYTES:
            return share * wrote >= grew
        # A save's first or last few bytes could be anyone's, so a small one is judged whole.
        small = now.complete and now.size_bytes < _MORE_THAN_LOGS_BYTES
        return small and share * (wrote + sum(before[-1:])) >= now.size_bytes
