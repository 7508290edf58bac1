"""GPU time by user."""

from dataclasses import dataclass

from bot.state.run import Run
from collectors.units import HOUR


@dataclass
class Usage:
    held_s: float = 0.0
    idle_s: float = 0.0  # of that, with the GPU doing nothing


class Meter:
    """It holds only what has not been stored yet."""

    def __init__(self) -> None:
        self.unstored: dict[tuple[int, str], Usage] = {}  # by Unix hour and user

    def add(self, run: Run, time: float, seconds: float) -> None:
        if run.gpus and run.user:
            usage = self.unstored.setdefault((int(time // HOUR), run.user), Usage())
            # Runs that share a GPU share its time.
            for use in run.gpus.values():
                usage.held_s += seconds / use.sharers
                usage.idle_s += seconds / use.sharers * (use.load == "idle")
