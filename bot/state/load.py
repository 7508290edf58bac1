"""Classifies a run's GPUs as working, idle or spinning, compared with the run's own history.

Utilisation only shows that some kernel ran: a collective that waits forever shows 100%. Such a GPU
is *spinning*, and is recognised by having no memory traffic. Where memory utilisation is unknown,
or says nothing about the run, it is recognised by a power draw that is both low and constant.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

from bot.state.node import GpuState

# "pinned": fully utilised with no power reading, so either working or spinning.
GpuLoad = Literal["work", "idle", "spin", "pinned"]
# "barrier": some GPUs are idle and the rest spin, as when ranks wait for a rank that has hung.
RunLoad = Literal["work", "idle", "spin", "barrier"]
# How much of a run waits in a collective. "all": every GPU spins. "barrier": some spin, and none
# does work of the run's own. "most": some work, but at least as many spin.
Wait = Literal["all", "barrier", "most"]
# All that a run's load depends on in one GPU. See `GpuUse.kind`.
Kind = tuple[GpuLoad | None, bool, bool, bool, bool]

_FULL_UTIL = 95
_IDLE_UTIL = 3
_SAMPLES_FOR_NORM = 6  # working samples needed before the usual readings are trusted
_NORM_MEMORY = 100  # the number of recent samples that the usual readings roughly average
_FLAT_WINDOW = 8  # the number of samples over which the power must be constant
_FAR_BELOW_NORM = 0.68  # a share of the usual power
# Waiting draws a little more than idling, which is 10 to 25% of a data-centre GPU's limit.
_LOW_SHARE_OF_LIMIT = 0.4
# A share of the range from idle power to the limit. It covers a T4, which idles at half its limit.
_LOW_SHARE_ABOVE_IDLE = 0.25
_LIGHT_WORK_UTIL = 70
_NO_TRAFFIC = 1  # memory utilisation up to this is what a waiting GPU shows
_NEGLIGIBLE_SHARE = 0.06  # so is this share of its usual figure, up to `_MAX_NEGLIGIBLE`
_MAX_NEGLIGIBLE = 3
_CLEAR_TRAFFIC = 5  # memory utilisation from this up, at full utilisation, is certainly work
_HIGH_SHARE_OF_LIMIT = 0.8  # waiting has been seen to draw up to half of the power limit
_STEP_MEMORY = 4  # the number of recent steps that `cached_share` roughly averages


@dataclass(slots=True)
class GpuUse:
    """One run's use of one GPU."""

    node: str
    index: int
    pids: list[int] = field(default_factory=list)
    load: GpuLoad | None = None
    sharers: int = 1  # the number of runs on this GPU
    util: float | None = None
    power_w: float | None = None
    recent_util: float | None = None  # smoothed over a few samples
    usual_util: float = 0.0  # this and the next are averages over samples of unshared work
    usual_power_w: float = 0.0
    idle_power_w: float | None = None
    work_samples: int = 0
    # The latest consecutive power readings that were low at full utilisation.
    suspect_powers: list[float] = field(default_factory=list)
    mem_util: float | None = None
    usual_mem_util: float | None = None  # an average over samples of unshared work
    # The share of the run's recent steps that came while this GPU was fully utilised with no memory
    # traffic. It is high if the work fits in the GPU's cache.
    cached_share: float = 0.0
    no_traffic: bool = False  # it spins by its memory utilisation, which is surer than by its power
    traffic_samples: int = 0  # of heavy work with clear memory traffic, which loading data is not

    @property
    def has_norm(self) -> bool:
        """Whether enough work has been seen to trust the usual utilisation and power."""
        return self.work_samples >= _SAMPLES_FOR_NORM

    @property
    def shared(self) -> bool:
        """Whether the readings include another run's work."""
        return self.sharers > 1

    @property
    def computes(self) -> bool:
        """Whether the GPU does work that is certainly the run's own, and more than a flicker."""
        if self.load not in ("work", "pinned") or self.sharers > 1:
            return False
        return self.mem_util is None or self.mem_util > _NO_TRAFFIC or self._is_full

    @property
    def kind(self) -> Kind:
        """Its `load`, `has_norm`, `shared`, `computes` and `no_traffic`."""
        has_norm = self.work_samples >= _SAMPLES_FOR_NORM
        return self.load, has_norm, self.sharers > 1, self.computes, self.no_traffic

    @property
    def _is_full(self) -> bool:
        return self.util is not None and self.util >= _FULL_UTIL

    def note_progress(self) -> None:
        """Learn from the latest readings, which are those of a run that makes progress."""
        cached = self.mem_util is not None and self.mem_util <= _NO_TRAFFIC and self._is_full
        self.cached_share += (cached - self.cached_share) / _STEP_MEMORY

    def observe(
        self, gpu: GpuState, *, has_peers: bool, has_progressed: bool = False, overdue: bool = False
    ) -> None:
        """Classify a new sample and learn from it.

        `has_peers` means the run has other GPUs. `overdue` means that its next step is late. The
        sample may then be of a hang, so it does not change the usual readings.
        """
        util, mem_util = gpu.util, gpu.mem_util
        self.index, self.util, self.power_w, self.mem_util = gpu.index, util, gpu.power_w, mem_util
        self.sharers = max(1, len(gpu.workers)) if len(gpu.occupants) > 1 else 1
        if util is None:
            self.no_traffic, self.load = False, None
            return
        self.no_traffic = (
            mem_util is not None
            and mem_util <= _MAX_NEGLIGIBLE
            and util >= _FULL_UTIL
            and self._has_lost_traffic(gpu, has_peers, has_progressed)
        )
        before, self.load = self.load, self._classify(gpu, util, has_peers)
        if before == self.load == "idle":  # power lags, so the first idle reading may be high
            self.idle_power_w = gpu.power_w
        recent = util if self.recent_util is None else self.recent_util
        self.recent_util = recent + (util - recent) / _SAMPLES_FOR_NORM
        is_own_work = self.load in ("work", "pinned") and self.sharers == 1
        if is_own_work and not (overdue and self.has_norm):
            samples = self.work_samples = self.work_samples + 1
            weight = 1 / (samples if samples < _NORM_MEMORY else _NORM_MEMORY)
            self.usual_util += (util - self.usual_util) * weight
            self.usual_power_w += ((gpu.power_w or 0) - self.usual_power_w) * weight
            if mem_util is not None:
                usual = mem_util if self.usual_mem_util is None else self.usual_mem_util
                self.usual_mem_util = usual + (mem_util - usual) * weight
                if util >= _LIGHT_WORK_UTIL and mem_util >= _CLEAR_TRAFFIC:
                    self.traffic_samples += 1

    def _has_lost_traffic(self, gpu: GpuState, has_peers: bool, has_progressed: bool) -> bool:
        """Return whether the GPU has no memory traffic, and its work would have some."""
        negligible = min((self.usual_mem_util or 0) * _NEGLIGIBLE_SHARE, _MAX_NEGLIGIBLE)
        if gpu.mem_util is None or gpu.mem_util > max(_NO_TRAFFIC, negligible):
            return False
        if self.cached_share > 0.5:
            return False
        # Scaled to full utilisation, because light work has little traffic too.
        had_traffic = 100 * (self.usual_mem_util or 0) > _CLEAR_TRAFFIC * self.usual_util
        trained = has_progressed or self.traffic_samples > 0
        if self.has_norm and had_traffic and (has_peers or trained):
            return True
        if self.has_norm and self.usual_mem_util is not None and gpu.mem_util:
            return False  # so little traffic is usual for it
        # Its work may fit in its cache. Waiting is likelier if there are other ranks to wait for,
        # or if it had traffic while training, not just loading, unless the power is too high.
        may_wait = has_peers or (trained and had_traffic)
        high_w = _HIGH_SHARE_OF_LIMIT * (gpu.power_limit_w or math.inf)
        return may_wait and (gpu.power_w or 0) < high_w

    def _classify(self, gpu: GpuState, util: float, has_peers: bool) -> GpuLoad:
        if self.no_traffic or (util >= _FULL_UTIL and (gpu.mem_util or 0) >= _CLEAR_TRAFFIC):
            self.suspect_powers.clear()
            return "spin" if self.no_traffic else "work"
        if util < _FULL_UTIL or gpu.power_w is None or not self._is_low(gpu, has_peers):
            self.suspect_powers.clear()
            if util >= _FULL_UTIL and gpu.power_w is None:
                return "pinned"
            # A few per cent is a desktop drawing, unless this run never uses much more.
            return "idle" if util <= _IDLE_UTIL and util <= self.usual_util / 10 else "work"
        self.suspect_powers = [*self.suspect_powers[1 - _FLAT_WINDOW :], gpu.power_w]
        # Spinning draws constant power, so compare the median absolute deviation with a tolerance.
        middle = median(self.suspect_powers)
        spread = median(abs(power_w - middle) for power_w in self.suspect_powers)
        return "spin" if spread <= max(0.015 * middle, 0.004 * (gpu.power_limit_w or 0)) else "work"

    def _is_low(self, gpu: GpuState, has_peers: bool) -> bool:
        """Return whether the power is low enough that the GPU may be waiting, not working."""
        power_w = gpu.power_w or 0
        low_for_gpu = power_w < _LOW_SHARE_OF_LIMIT * (gpu.power_limit_w or 0)
        if not self.has_norm:
            return low_for_gpu and has_peers  # a run on one GPU has no other rank to wait for
        if self.usual_util < _LIGHT_WORK_UTIL and low_for_gpu:
            return True  # light work can draw less than waiting does
        # On a run's only GPU, a drop in power is usually lighter work, such as generating text,
        # unless the power falls nearly to idle.
        may_wait = has_peers or self._is_near_idle(power_w, gpu.power_limit_w or self.usual_power_w)
        return may_wait and power_w < _FAR_BELOW_NORM * self.usual_power_w

    def _is_near_idle(self, power_w: float, max_w: float) -> bool:
        idle_w = self.idle_power_w or 0
        above_idle_w = idle_w + _LOW_SHARE_ABOVE_IDLE * (max_w - idle_w)
        return power_w < max(_LOW_SHARE_OF_LIMIT * max_w, above_idle_w)


def run_load(uses: Collection[GpuUse]) -> RunLoad | None:
    """Combine the loads of a run's GPUs into one, or return `None` if the load is unknown."""
    return load_of({use.kind for use in uses})


def load_of(kinds: Collection[Kind]) -> RunLoad | None:
    """Like `run_load`, from the kinds of the run's GPUs."""
    # A pinned GPU counts as working, unless another GPU that used to work has gone idle.
    loads = {load for load, *_ in kinds}
    one_went_idle = any(load == "idle" and has_norm for load, has_norm, *_ in kinds)
    if "work" in loads or ("pinned" in loads and not one_went_idle):
        return "work"
    if not loads or None in loads:
        return None
    if loads == {"idle"}:
        return "idle"
    return "barrier" if "idle" in loads else "spin"


def wait_of(counts: Mapping[Kind, int]) -> Wait | None:
    """Return how much of a run waits in a collective, from the number of its GPUs of each kind.

    "all" and "barrier" have short limits, so they need the evidence of memory utilisation.
    """
    spinning = without_traffic = computing = shared_work = 0
    for (load, _, shared, computes, no_traffic), count in counts.items():
        if load is None:
            return None
        spinning += count * (load == "spin")
        without_traffic += count * (load == "spin" and no_traffic)
        computing += count * computes
        shared_work += count * (shared and load == "work")
    if not spinning:
        return None
    if computing:
        return "most" if computing <= spinning else None
    if not without_traffic:
        return "most" if load_of(counts) == "work" else None
    if spinning == sum(counts.values()):
        return "all"
    # The work on a shared GPU may be this run's, so it is discounted only if it is the exception.
    return "barrier" if shared_work <= spinning else None


def has_own_work(kinds: Collection[Kind]) -> bool:
    """Return whether a GPU of one of these kinds works, and is shared with no other run."""
    return any(load in ("work", "pinned") and not shared for load, _, shared, *_ in kinds)
