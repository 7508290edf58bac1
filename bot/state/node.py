"""A node and its GPUs."""

from dataclasses import dataclass, field
from typing import Literal

# NVML's clock reasons. Idling and the power cap are normal, and so are not here.
_THROTTLING = {0x60: "thermal throttling", 0x80: "a power brake", 0x08: "a hardware slowdown"}
_LATE_S = 2.0
_KEPT_STREAMS = 4


@dataclass(slots=True)
class Occupant:
    """One run on one GPU or MIG slice, or one process that belongs to no run."""

    run: str | None
    user: str | None
    slice: int | None
    pids: list[int]
    mem_mib: float | None
    since_s: float  # on the node's watched clock
    graphics: bool = False
    gone: bool = False
    stray: bool = False  # only a context that a rank of another GPU left here


@dataclass(slots=True)
class Slice:
    id: int
    profile: str | None
    mem_used_mib: float | None
    mem_total_mib: float | None


@dataclass(slots=True)
class GpuState:
    index: int
    uuid: str
    name: str = "GPU"
    util: float | None = None
    mem_used_mib: float | None = None
    mem_total_mib: float | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    temperature_c: float | None = None
    slices: list[Slice] = field(default_factory=list)
    occupants: list[Occupant] = field(default_factory=list)
    occupants_known: bool = False  # otherwise they are the last that were known
    lost: bool = False
    clock_reasons: int | None = None
    remap: str | None = None
    ecc_uncorrected: int | None = None
    # Moments on the node's watched clock:
    ecc_rose_s: float | None = None
    xids_s: dict[int, float] = field(default_factory=dict)  # each code's latest
    throttled_s: tuple[float, float] | None = None  # the first and last of the latest spell

    @property
    def workers(self) -> list[Occupant]:
        """The runs that compute here."""
        return [each for each in self.occupants if each.run and not each.stray]

    @property
    def throttling(self) -> str | None:
        if not (reasons := self.clock_reasons):
            return None
        return next((name for bits, name in _THROTTLING.items() if reasons & bits), None)


@dataclass(slots=True)
class Node:
    name: str
    heard_at: float  # when its latest event arrived, by the bot's clock
    event_at: float | None = None  # the time that event carried; None after a restart
    watched_s: float = 0.0  # time for which its events kept arriving
    interval_s: float | None = None  # known only from heartbeats
    source: Literal["publisher", "collector", "ssh"] = "publisher"
    behind: bool = False  # its collector is sending a backlog
    backlog_until: float = 0.0  # its events from before this may have more behind them
    lag_s: float = 0.0  # how long its latest heartbeat took to arrive
    sampled_s: float | None = None  # on the watched clock; None once the sample is stale
    gpus: list[GpuState] = field(default_factory=list)
    driver: str = "ok"
    driver_detail: str = ""
    driver_changed_s: float = 0.0
    stream: str | None = None
    seq: int = -1
    earlier_seqs: dict[str, int] = field(default_factory=dict)  # by stream, oldest first
    runs: set[str] = field(default_factory=set)  # the live ones

    def is_current(self, now: float) -> bool:
        """Whether its GPU readings still say how things are."""
        return self.sampled_s is not None and now - self.heard_at < max(
            120, 3 * (self.interval_s or 0)
        )

    def note_lag(self, lag_s: float, now: float) -> None:
        """A late heartbeat is from a backlog, unless they all come that late."""
        if lag_s > _LATE_S and abs(lag_s - self.lag_s) > min(self.interval_s or 1, _LATE_S) / 2:
            self.backlog_until = now
        self.lag_s = lag_s

    def last_seq(self, stream: str) -> int:
        """Of the events that were applied from one life of its collector."""
        return self.seq if stream == self.stream else self.earlier_seqs.get(stream, -1)

    def is_repeat(self, stream: str | None, seq: int | None) -> bool:
        if stream is None or seq is None:
            return False
        if seq <= self.last_seq(stream):
            return True
        if stream != self.stream:
            if self.source != "publisher":
                self.event_at = None  # nobody was looking between a collector's two lives
            # A bot that was killed reads its last events again, whichever life they are from.
            self.earlier_seqs.pop(stream, None)
            self.earlier_seqs |= {self.stream: self.seq} if self.stream else {}
            self.earlier_seqs = dict(list(self.earlier_seqs.items())[-_KEPT_STREAMS:])
        self.stream, self.seq = stream, seq
        return False
