"""One cancel: what was asked, and how far it has come."""

from dataclasses import dataclass
from typing import Literal

from collectors.requests import Request, SavedCheckpoint, StopStatus

Mode = Literal["save", "next_checkpoint", "now"]
Stage = Literal[
    "preparing",  # every node freezes its set of processes
    "signalling",
    "saving",
    "asking",  # the save has stopped growing, and a person must decide
    "waiting",  # for the next ordinary checkpoint
    "ending",
    "done",
]
Result = Literal["stopped", "survived", "refused", "called_off"]


@dataclass
class Target:
    """One part of the run."""

    node: str
    part: str
    request: str | None = None  # the id of the one that is awaited
    ask_at: float = 0.0
    answered: bool = False  # in this round
    failure: str | None = None
    status: StopStatus | None = None


@dataclass
class Cancel:
    id: str
    run: str
    title: str
    owner: str | None
    by: str
    by_owner: bool
    mode: Mode
    asked_at: float
    targets: list[Target]
    stage: Stage = "preparing"
    deadline: float | None = None
    written: str = ""
    saved: SavedCheckpoint | None = None
    signalled: bool = False
    gone: bool = False
    sample_s: float = 10.0  # how often its nodes look at their GPUs
    step: int | None = None  # the run's latest, if it can be compared with a checkpoint's
    result: Result | None = None
    reason: str = ""
    times_asked: int = 0

    @property
    def statuses(self) -> list[StopStatus]:
        return [target.status for target in self.targets if target.status]

    @property
    def unfinished(self) -> list[str]:
        return sorted({path for status in self.statuses for path in status.unfinished})

    @property
    def last_good(self) -> SavedCheckpoint | None:
        known = (status.last_good for status in self.statuses)
        good = [each for each in known if each and each.path not in self.unfinished]
        return max(good, key=lambda each: each.step or 0, default=None)

    @property
    def succeeded(self) -> bool:
        return self.result == "stopped" and (self.mode == "now" or self.saved is not None)


@dataclass(frozen=True)
class Dispatch:
    """A request to send, once the state that it comes from is stored."""

    node: str
    request: Request
