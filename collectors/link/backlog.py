"""A collector's buffer of the events that have not been acknowledged yet."""

import heapq
import uuid
from itertools import count, takewhile
from typing import NamedTuple

from collectors.common.units import MIB
from collectors.events import Event, JobsEvent, RunEndedEvent, RunEvent
from collectors.link.frames import MAX_BYTES

_CAPACITY_BYTES = 8 * MIB


class Entry(NamedTuple):
    """One event in the backlog."""

    seq: int
    time: float
    line: bytes  # the event as JSON, which takes far less memory than the event object
    landmark: RunEvent | RunEndedEvent | None  # the event itself, if it describes or ends a run


class Backlog:
    """A size-limited buffer that numbers events and keeps them until they are acknowledged.

    When the backlog is full, it drops its oldest events. It never drops a run's end or a run's
    latest description (`RunEvent`).

    A large `JobsEvent` would crowd out every other event. So only the latest large one is kept,
    and it does not count towards the size limit.
    """

    def __init__(self, room_bytes: int = _CAPACITY_BYTES) -> None:
        self.stream = uuid.uuid4().hex
        self.dropped = 0  # how many events were dropped for lack of space
        self._free_bytes = room_bytes
        self._large_jobs_event_bytes = room_bytes // 8
        self._large_jobs_event_seq: int | None = None
        self._seqs = count()
        self._entries: dict[int, Entry] = {}  # by seq, oldest first
        self._droppable: list[int] = []  # a heap of the seqs of the entries that may be dropped
        # By run id, the seq of the latest description that is still in the backlog.
        self._description_seqs: dict[str, int] = {}
        # By run id, the latest acknowledged description, until the run's end is acknowledged too.
        self._acknowledged_runs: dict[str, RunEvent] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, event: Event) -> None:
        """Number and keep the event. Raises `ValueError` if it is too large or not encodable."""
        seq = next(self._seqs)
        # `stream` and `seq` are appended to the JSON text, because copying the frozen event to set
        # them would cost more than encoding it.
        fields = event.model_dump_json(exclude={"stream", "seq"}).removesuffix("}")
        line = f'{fields},"stream":"{self.stream}","seq":{seq}}}'
        landmark = event if isinstance(event, RunEvent | RunEndedEvent) else None
        entry = Entry(seq, event.time, line.encode(), landmark)
        if len(entry.line) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // MIB} MiB")
        if isinstance(event, JobsEvent) and len(entry.line) > self._large_jobs_event_bytes:
            if self._large_jobs_event_seq is not None:
                self._entries.pop(self._large_jobs_event_seq, None)
            self._entries[seq] = entry
            self._large_jobs_event_seq = seq
            return
        self._free_bytes -= len(entry.line)
        while self._free_bytes < 0 and self._droppable:
            self._remove(heapq.heappop(self._droppable))
            self.dropped += 1
        self._entries[seq] = entry
        if landmark is None:
            heapq.heappush(self._droppable, seq)
        elif isinstance(landmark, RunEvent):
            if landmark.run in self._description_seqs:  # the older description may now be dropped
                heapq.heappush(self._droppable, self._description_seqs[landmark.run])
            self._description_seqs[landmark.run] = seq

    def after(self, seq: int) -> list[Entry]:
        """Return the entries whose number is above `seq`, oldest first."""
        newest_first = reversed(self._entries.values())
        entries = list(takewhile(lambda entry: entry.seq > seq, newest_first))
        entries.reverse()
        return entries

    def oldest(self, room_bytes: int) -> list[Entry]:
        """Return the oldest entries that fit in `room_bytes`. The first need not fit."""
        entries: list[Entry] = []
        for entry in self._entries.values():
            room_bytes -= len(entry.line) + 1  # with its newline
            if entries and room_bytes < 0:
                break
            entries.append(entry)
        return entries

    def acknowledge(self, seq: int) -> None:
        """Remove the entries up to and including `seq`, which have been delivered."""
        while self._droppable and self._droppable[0] <= seq:
            heapq.heappop(self._droppable)
        for number in list(takewhile(lambda number: number <= seq, self._entries)):
            landmark = self._remove(number).landmark
            if isinstance(landmark, RunEndedEvent):
                self._acknowledged_runs.pop(landmark.run, None)
            elif landmark:
                self._acknowledged_runs[landmark.run] = landmark
                if self._description_seqs.get(landmark.run) == number:
                    del self._description_seqs[landmark.run]

    def run_descriptions(self, now: float) -> list[RunEvent]:
        """Return the runs' acknowledged descriptions, for a bot that may have lost them.

        The caller sends these ahead of the backlog.
        """
        # The copies have no `seq`, so the bot does not drop them as repeats. They are dated no
        # later than any entry, so they cannot revive a run whose end is in the backlog.
        time = min((entry.time for entry in self._entries.values()), default=now)
        stamp = {"stream": self.stream, "seq": None, "time": time}
        return [event.model_copy(update=stamp) for event in self._acknowledged_runs.values()]

    def _remove(self, seq: int) -> Entry:
        entry = self._entries.pop(seq)
        if seq != self._large_jobs_event_seq:
            self._free_bytes += len(entry.line)
        return entry
