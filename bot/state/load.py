"""Whether a run's GPUs are working, judged against its own history.

Utilisation only says that some kernel ran: a collective that waits for ever shows 100%. It gives
itself away by drawing little power, and always the same.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

from bot.state.node import GpuState

GpuLoad = Literal["work", "idle", "spin", "pinned"]  # pinned: 100%, with no power reading
RunLoad = Literal["work", "idle", "spin", "barrier"]  # barrier: some idle, the rest spinning

_FULL_UTIL = 95
_IDLE_UTIL = 3
_SAMPLES_FOR_NORM = 6
_NORM_MEMORY = 100
_FLAT_WINDOW = 8
_FAR_BELOW_NORM = 0.68
# Waiting draws a little more than idling, which is 10 to 25% of a data-centre GPU's limit.
_LOW_SHARE_OF_LIMIT = 0.4
_LOW_SHARE_ABOVE_IDLE = 0.25  # of the way to the limit: a T4 idles at half of its own
_LIGHT_WORK_UTIL = 70


@dataclass(slots=True)
class GpuUse:
    """One run's use of one GPU."""

    node: str
    index: int
    pids: list[int] = field(default_factory=list)
    load: GpuLoad | None = None
    sharers: int = 1  # the runs on it
    util: float | None = None
    power_w: float | None = None
    recent_util: float | None = None  # smoothed over a few samples
    usual_util: float = 0.0
    usual_power_w: float = 0.0
    idle_power_w: float | None = None
    work_samples: int = 0
    suspect_powers: list[float] = field(default_factory=list)

    @property
    def has_norm(self) -> bool:
        return self.work_samples >= _SAMPLES_FOR_NORM

    @property
    def shared(self) -> bool:
        """Whether the readings include another run's work."""
        return self.sharers > 1

    def observe(self, gpu: GpuState, *, has_peers: bool) -> None:
        self.index, self.util, self.power_w = gpu.index, gpu.util, gpu.power_w
        self.sharers = max(1, len(gpu.workers)) if len(gpu.occupants) > 1 else 1
        before, self.load = self.load, self._classify(gpu, has_peers)
        if before == self.load == "idle":  # power lags, so the first idle reading may be high
            self.idle_power_w = gpu.power_w
        if gpu.util is None:
            return
        recent = gpu.util if self.recent_util is None else self.recent_util
        self.recent_util = recent + (gpu.util - recent) / _SAMPLES_FOR_NORM
        if self.load in ("work", "pinned") and not self.shared:
            self.work_samples += 1
            weight = 1 / min(self.work_samples, _NORM_MEMORY)
            self.usual_util += (gpu.util - self.usual_util) * weight
            self.usual_power_w += ((gpu.power_w or 0) - self.usual_power_w) * weight

    def _classify(self, gpu: GpuState, has_peers: bool) -> GpuLoad | None:
        if gpu.util is None:
            return None
        if gpu.util < _FULL_UTIL or gpu.power_w is None or not self._is_low(gpu, has_peers):
            self.suspect_powers.clear()
            if gpu.util >= _FULL_UTIL and gpu.power_w is None:
                return "pinned"
            # A few per cent is a desktop drawing, unless this run never uses much more.
            return "idle" if gpu.util <= min(_IDLE_UTIL, self.usual_util / 10) else "work"
        self.suspect_powers = [*self.suspect_powers[1 - _FLAT_WINDOW :], gpu.power_w]
        middle = median(self.suspect_powers)
        spread = median(abs(each - middle) for each in self.suspect_powers)
        return "spin" if spread <= max(0.015 * middle, 0.004 * (gpu.power_limit_w or 0)) else "work"

    def _is_low(self, gpu: GpuState, has_peers: bool) -> bool:
        power_w = gpu.power_w or 0
        low_for_gpu = power_w < _LOW_SHARE_OF_LIMIT * (gpu.power_limit_w or 0)
        if not self.has_norm:
            return low_for_gpu and has_peers  # a lone GPU has nobody to wait for
        if self.usual_util < _LIGHT_WORK_UTIL and low_for_gpu:
            return True  # light work can draw less than waiting does
        # Alone, a drop is usually lighter work, such as generating, unless it is nearly to idle.
        may_wait = has_peers or self._is_near_idle(power_w, gpu.power_limit_w or self.usual_power_w)
        return may_wait and power_w < _FAR_BELOW_NORM * self.usual_power_w

    def _is_near_idle(self, power_w: float, most_w: float) -> bool:
        idle_w = self.idle_power_w or 0
        above_idle_w = idle_w + _LOW_SHARE_ABOVE_IDLE * (most_w - idle_w)
        return power_w < max(_LOW_SHARE_OF_LIMIT * most_w, above_idle_w)


def run_load(uses: Collection[GpuUse]) -> RunLoad | None:
    loads = {use.load for use in uses}
    dropped_out = any(use.load == "idle" and use.has_norm for use in uses)
    if "work" in loads or ("pinned" in loads and not dropped_out):
        return "work"
    if not loads or None in loads:
        return None
    if loads == {"idle"}:
        return "idle"
    return "barrier" if "idle" in loads else "spin"
