"""The events that the bot has not acknowledged."""

import heapq
import uuid
from itertools import count, takewhile
from typing import NamedTuple

from collectors.events import Event, JobsEvent, RunEndedEvent, RunEvent
from collectors.link.frames import MOST_BYTES

_ROOM_BYTES = 8 * 2**20


class Entry(NamedTuple):
    seq: int
    time: float
    line: bytes  # a fraction of the size of the event that it encodes
    landmark: RunEvent | RunEndedEvent | None


class Backlog:
    """When full it drops the oldest, except each run's end and its latest description.

    A long queue of jobs would crowd out all else, so only the latest is kept, beside the rest.
    """

    def __init__(self, room_bytes: int = _ROOM_BYTES) -> None:
        self.stream = uuid.uuid4().hex
        self.dropped = 0
        self._free_bytes = room_bytes
        self._long_queue_bytes = room_bytes // 8
        self._long_queue_at: int | None = None
        self._numbers = count()
        self._entries: dict[int, Entry] = {}
        self._droppable: list[int] = []  # a heap
        self._described_at: dict[str, int] = {}  # each run's latest description in here
        self._introduced: dict[str, RunEvent] = {}  # acknowledged, and their ends are not

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, event: Event) -> None:
        """Numbers the event. Raises `ValueError` if it cannot be sent."""
        seq = next(self._numbers)
        # Copying the event in order to number it would cost more than encoding it.
        fields = event.model_dump_json(exclude={"stream", "seq"}).removesuffix("}")
        line = f'{fields},"stream":"{self.stream}","seq":{seq}}}'
        landmark = event if isinstance(event, RunEvent | RunEndedEvent) else None
        entry = Entry(seq, event.time, line.encode(), landmark)
        if len(entry.line) > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES // 2**20} MiB")
        if isinstance(event, JobsEvent) and len(entry.line) > self._long_queue_bytes:
            if self._long_queue_at is not None:
                self._entries.pop(self._long_queue_at, None)
            self._entries[seq], self._long_queue_at = entry, seq
            return
        self._free_bytes -= len(entry.line)
        while self._free_bytes < 0 and self._droppable:
            self._remove(heapq.heappop(self._droppable))
            self.dropped += 1
        self._entries[seq] = entry
        if landmark is None:
            heapq.heappush(self._droppable, seq)
        elif isinstance(landmark, RunEvent):
            if landmark.run in self._described_at:
                heapq.heappush(self._droppable, self._described_at[landmark.run])
            self._described_at[landmark.run] = seq

    def after(self, seq: int) -> list[Entry]:
        """Oldest first."""
        return list(takewhile(lambda each: each.seq > seq, reversed(self._entries.values())))[::-1]

    def oldest(self, room_bytes: int) -> list[Entry]:
        """As many as fit, but at least one if there is one."""
        entries: list[Entry] = []
        for entry in self._entries.values():
            room_bytes -= len(entry.line) + 1
            if entries and room_bytes < 0:
                break
            entries.append(entry)
        return entries

    def acknowledge(self, seq: int) -> None:
        """The bot has everything up to this number."""
        while self._droppable and self._droppable[0] <= seq:
            heapq.heappop(self._droppable)
        for number in list(takewhile(lambda each: each <= seq, self._entries)):
            landmark = self._remove(number).landmark
            if isinstance(landmark, RunEndedEvent):
                self._introduced.pop(landmark.run, None)
            elif landmark:
                self._introduced[landmark.run] = landmark
                if self._described_at.get(landmark.run) == number:
                    del self._described_at[landmark.run]

    def reminders(self, now: float) -> list[RunEvent]:
        """Descriptions to send ahead of the backlog, for a bot that may have forgotten them."""
        # With no number they are no repeats. Dated no later than the backlog, they revive no
        # run whose end is in it.
        time = min((entry.time for entry in self._entries.values()), default=now)
        stamp = {"stream": self.stream, "seq": None, "time": time}
        return [event.model_copy(update=stamp) for event in self._introduced.values()]

    def _remove(self, seq: int) -> Entry:
        entry = self._entries.pop(seq)
        if seq != self._long_queue_at:
            self._free_bytes += len(entry.line)
        return entry
