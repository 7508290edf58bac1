"""One cancel: what was asked, and how far it has come."""

from dataclasses import dataclass, field
from typing import Literal

from collectors.requests import Request, SavedCheckpoint, StopStatus

Mode = Literal["save", "next_checkpoint", "now"]
Stage = Literal[
    "warning",  # a policy's grace period
    "preparing",  # every node freezes its set of processes
    "signalling",
    "saving",
    "asking",  # the run has not stopped, and a person must decide
    "waiting",  # for the next ordinary checkpoint
    "killing",  # its processes go before its job, or the scheduler's SIGTERM would start a save
    "ending_job",
    "ending",  # until its processes are seen to be gone, and its GPUs free
    "done",
]
Result = Literal["stopped", "survived", "refused", "called_off", "dry_run"]


@dataclass
class Target:
    """A collector that is asked about one part of the run, or about its job."""

    node: str
    part: str
    has_processes: bool = True
    request: str | None = None  # the id of the one that is awaited
    ask_at: float = 0.0
    answered: bool = False  # in this round
    failure: str | None = None
    status: StopStatus | None = None


@dataclass
class JobEnding:
    id: str
    target: Target
    pending: bool = False
    abruptly: bool = False  # no collector can stop its trainer first
    over: bool = False
    problem: str | None = None


@dataclass
class Policy:
    rule: str
    reason: str
    acts_at_s: float  # on the run's watched clock, so that a blind spell uses up no grace
    grace_s: float
    dry_run: bool


@dataclass
class Cancel:
    id: str
    run: str | None  # None: a job in which no run is known
    title: str
    owner: str | None
    by: str
    by_owner: bool
    mode: Mode
    asked_at: float
    targets: list[Target] = field(default_factory=list)
    job: JobEnding | None = None
    policy: Policy | None = None
    stage: Stage = "preparing"
    deadline: float | None = None
    written: str = ""
    saved: SavedCheckpoint | None = None
    saves_seen: int = 0
    writer: Literal["ranks", "nobody", "helper"] = "ranks"  # of its save, as last seen
    signalled: bool = False
    gone: bool = False
    sample_s: float = 10.0  # how often its nodes look at their GPUs
    step: int | None = None  # the run's latest, if it can be compared with a checkpoint's
    next_save_at: float | None = None
    result: Result | None = None
    reason: str = ""
    times_asked: int = 0
    overruled_by: str | None = None  # who gave up on the save, or called it off

    @property
    def subject(self) -> str:
        return self.run or f"job {self.job.id if self.job else ''}"

    @property
    def asked(self) -> list[Target]:
        """Those that this stage asks."""
        if self.stage in ("warning", "done"):
            return []
        return [self.job.target] if self.job and self.stage == "ending_job" else self.targets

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
    def can_be_overruled(self) -> bool:
        """A click cannot cut short a save that is still being written."""
        saved = self.stage == "saving" and self.saved is not None and not self.unfinished
        return saved or self.stage in ("warning", "asking", "waiting")

    @property
    def succeeded(self) -> bool:
        saved = self.mode == "now" or self.saved is not None
        return self.result == "stopped" and saved and (self.job is None or self.job.over)


@dataclass(frozen=True)
class Dispatch:
    """A request to send, once the state that it comes from is stored."""

    node: str
    request: Request


@dataclass(frozen=True)
class AuditEntry:
    time: float
    who: str
    what: str
    title: str  # of the run or job
    owner: str | None
