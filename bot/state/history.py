"""A run's past, thinned to a fixed size, for charts."""

from dataclasses import dataclass, field


@dataclass
class History:
    rows: list[tuple[float | None, ...]] = field(default_factory=list)

    def note(
        self,
        time: float,
        *,
        step: int | None,
        loss: float | None,
        util: float | None,
        power_w: float | None,
    ) -> None:
        self.rows = [*self.rows[-99:], (time, step, loss, util, power_w)]
