"""The state of a node, of its GPUs and of the processes on them."""

import math
from dataclasses import dataclass, field
from typing import Literal

from bot.state.claim import Claim
from bot.state.gpu_time import Account
from bot.state.xids import CONTAINED_MEMORY_ERROR

NO_UUID_PREFIX = "index-"  # starts the id of a GPU that has never reported a UUID

# Bit masks of NVML's clock event reasons. Idling and the power cap are normal, so are left out.
_THROTTLING = {0x60: "thermal throttling", 0x80: "a power brake", 0x08: "a hardware slowdown"}
THROTTLING_BITS = sum(_THROTTLING)
# Drivers and desktops hold up to this much memory without any process being listed.
_UNOWNED_MIB = 1536
_LATE_S = 2.0  # a heartbeat that takes longer to arrive is late
_KEPT_STREAMS = 4  # a stream is the numbered events of one collector process


@dataclass(slots=True)
class Occupant:
    """One run on one GPU or MIG slice, or one process that belongs to no run."""

    run: str | None
    user: str | None
    slice: int | None  # the id of its MIG slice
    pids: list[int]
    mem_mib: float | None
    since_s: float  # when it arrived, on the node's watched clock
    graphics: bool = False
    gone: bool = False  # the driver lists it, but it is a zombie or no longer exists
    stray: bool = False  # only a bare CUDA context, left by a rank that works on another GPU


@dataclass(slots=True)
class Slice:
    """A MIG slice of a GPU."""

    id: int
    profile: str | None
    mem_used_mib: float | None
    mem_total_mib: float | None


@dataclass(slots=True)
class GpuState:
    """A GPU's latest readings, its occupants and its recent faults."""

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
    occupants_known: bool = False  # if false, `occupants` includes those last known
    lost: bool = False  # the driver can no longer reach the GPU
    clock_reasons: int | None = None  # NVML's bit mask
    remap: str | None = None  # the state of row remapping: "ok", "pending" or "failed"
    ecc_uncorrected: int | None = None
    # Moments on the node's watched clock:
    ecc_rose_s: float | None = None  # when `ecc_uncorrected` last rose
    xids_s: dict[int, float] = field(default_factory=dict)  # when each Xid was last seen
    throttled_s: tuple[float, float] | None = None  # the latest throttling's start and end
    mem_util: float | None = None  # the percent of time that its memory was read or written
    # The first and the latest sample that left it out, on the node's watched clock. While this is
    # set, the GPU also counts as `lost`, and `index` is the number that it last had.
    missing_s: tuple[float, float] | None = None
    recovery_action: int | None = None  # the last one that could be read, as NVML numbers it
    reset_required: bool = False  # the driver answers queries with "GPU requires reset"
    fatal_xids: list[int] = field(default_factory=list)  # those since it was last reset
    retired: bool = False  # an admin has said that it is gone for good, though it is still listed
    seen_free: bool = True  # its latest sample showed that nothing was using it
    # The sample from which it has stayed free, or else the latest one, on the node's sampled clock.
    # None if every sample has shown it free.
    free_since_s: float | None = None

    @property
    def title(self) -> str:
        """How messages name the GPU. Its index alone may since have passed to another GPU."""
        return f"GPU {self.index} ({self.uuid})" if self.has_uuid else f"GPU {self.index}"

    @property
    def is_faulty(self) -> bool:
        """Whether the GPU is unfit for new work."""
        return self.retired or self.is_broken

    @property
    def is_broken(self) -> bool:
        """Whether the GPU has a fault that makes it unfit for new work. A pending remap is none."""
        return bool(
            self.lost
            or self.recovery_action
            or self.reset_required
            or self.fatal_xids
            or self.remap == "failed"
            or (self.ecc_rose_s is not None and self.has_damaged_memory)
        )

    @property
    def has_damaged_memory(self) -> bool:
        """Whether it has new uncorrected ECC errors, which the driver has not shown to be over."""
        return (
            self.ecc_rose_s is not None
            and self.recovery_action != 0
            and CONTAINED_MEMORY_ERROR not in self.xids_s
        )

    @property
    def is_missing(self) -> bool:
        """Whether the driver no longer lists the GPU."""
        return self.missing_s is not None

    @property
    def has_uuid(self) -> bool:
        """Whether `uuid` is the GPU's own, and not one made up from its index."""
        return not self.uuid.startswith(NO_UUID_PREFIX)

    @property
    def workers(self) -> list[Occupant]:
        """The occupants that are runs computing on this GPU."""
        return [occupant for occupant in self.occupants if occupant.run and not occupant.stray]

    @property
    def throttling(self) -> str | None:
        """The abnormal reason for which the GPU's clock is slowed, in words, if any."""
        if not (reasons := self.clock_reasons):
            return None
        return next((name for bits, name in _THROTTLING.items() if reasons & bits), None)

    def occupancy(self, instance: int | None = None) -> Literal["free", "busy", "held"]:
        """Return what the occupants and memory say of the GPU, or of its MIG slice `instance`."""
        listed_mib, gone, has_unlisted_graphics = 0.0, False, False
        for occupant in self.occupants:
            listed_mib += occupant.mem_mib or 0
            if instance is None or occupant.slice == instance:
                if not (occupant.graphics or occupant.gone or occupant.stray):
                    return "busy"
                gone |= occupant.gone
                # A graphics process with no memory figure may explain the unlisted memory.
                has_unlisted_graphics |= occupant.graphics and occupant.mem_mib is None
        unowned = instance is None and (self.mem_used_mib or 0) - listed_mib > _UNOWNED_MIB
        return "held" if gone or (unowned and not has_unlisted_graphics) else "free"


@dataclass(frozen=True, slots=True)
class Drain:
    """An admin's decision that a node without a scheduler takes no new work."""

    reason: str
    by: str
    at: float


@dataclass(slots=True)
class Node:
    """A machine that events are about: its clocks, its GPUs and its live runs."""

    name: str
    heard_at: float  # when its latest event arrived, by the bot's clock
    event_at: float | None = None  # the time that event carried; None after a restart
    watched_s: float = 0.0  # time for which its events kept arriving
    interval_s: float | None = None  # its polling interval; None if it sends no heartbeats
    source: Literal["publisher", "collector", "ssh"] = "publisher"
    behind: bool = False  # its collector is sending a backlog
    backlog_until: float = 0.0  # events dated before this time count as backlog
    lag_s: float = 0.0  # how long its latest heartbeat took to arrive
    sampled_s: float | None = None  # the watched time of its GPU sample; None once stale
    gpus: list[GpuState] = field(default_factory=list)  # missing ones come last
    driver: str = "ok"  # the health of its GPU driver, from heartbeats
    driver_detail: str = ""
    driver_changed_s: float = 0.0  # on the watched clock
    stream: str | None = None  # identifies the collector process that sent its latest event
    seq: int = -1  # the last sequence number applied from that stream
    earlier_seqs: dict[str, int] = field(default_factory=dict)  # by stream, oldest first
    runs: set[str] = field(default_factory=set)  # the ids of its live runs
    # The cause for each source that its latest heartbeat reports as failing.
    failing_sources: dict[str, str] = field(default_factory=dict)
    # Where its latest GPU sample came from. See `GpuEvent`.
    sample_stream: str | None = None
    sample_boot: str | None = None
    sample_job: str | None = None
    drain: Drain | None = None  # a scheduler keeps its own drains, which are not recorded here
    accounted_at: float | None = None  # its GPUs' time is charged up to this event time
    just_vacated: bool = False  # a run that its latest sample shows has ended since
    accounts: dict[str, Account] = field(default_factory=dict)  # by holder and GPU model
    # The sampled clock: the watched time for which GPU samples kept arriving too. Unlike watched
    # time, it stands still while the driver does not answer.
    sampled_for_s: float = 0.0
    claims: list[Claim] = field(default_factory=list)
    claims_made: int = 0  # the number of its latest claim

    def claim_on(self, gpu: GpuState) -> Claim | None:
        return next((claim for claim in self.claims if gpu.uuid in claim.uuids), None)

    def gpus_of(self, claim: Claim) -> list[GpuState]:
        return [gpu for gpu in self.gpus if gpu.uuid in claim.uuids]

    def free_for_s(self, gpu: GpuState) -> float:
        """Return for how long samples have shown the GPU free: infinity if they always have."""
        return math.inf if gpu.free_since_s is None else self.sampled_for_s - gpu.free_since_s

    def time_of(self, watched_s: float) -> float:
        """Convert a moment on the watched clock to an event's time. Outages make it too late."""
        return (self.event_at or 0) - (self.watched_s - watched_s)

    def is_current(self, now: float) -> bool:
        """Return whether the node's GPU readings are recent enough to rely on."""
        max_age_s = max(120, 3 * (self.interval_s or 0))
        return self.sampled_s is not None and now - self.heard_at < max_age_s

    def note_lag(self, lag_s: float, now: float) -> None:
        """Record a heartbeat's lag. A late heartbeat means a backlog, unless the lag is steady."""
        # In a backlog, each heartbeat's lag is a whole interval less than the one before. The lag
        # of an overloaded bot or link drifts more slowly, and must not hold alerts back for ever.
        steady_s = (self.interval_s or 1) / 2
        if self.lag_s <= _LATE_S:
            steady_s = min(steady_s, _LATE_S / 2)
        if lag_s > _LATE_S and abs(lag_s - self.lag_s) > steady_s:
            self.backlog_until = now
        self.lag_s = lag_s

    def last_seq(self, stream: str) -> int:
        """Return the last sequence number applied from one collector process, or -1."""
        return self.seq if stream == self.stream else self.earlier_seqs.get(stream, -1)

    def check_and_record_seq(self, stream: str | None, seq: int | None) -> bool:
        """Return whether an event has been applied before. If not, record it as applied."""
        if stream is None or seq is None:
            return False
        if seq <= self.last_seq(stream):
            return True
        if stream != self.stream:
            if self.source != "publisher":
                self.event_at = None  # the node was not watched while its collector restarted
            # Earlier streams are remembered because a bot that was killed reads its last events
            # again, and those may come from a previous collector process.
            self.earlier_seqs.pop(stream, None)
            if self.stream:
                self.earlier_seqs[self.stream] = self.seq
            self.earlier_seqs = dict(list(self.earlier_seqs.items())[-_KEPT_STREAMS:])
        self.stream, self.seq = stream, seq
        return False
