"""The stored state of a cancel: what was requested, and which stage it has reached."""

from dataclasses import dataclass, field
from typing import Literal

from bot.cancel.restart.record import Restart
from collectors.requests import Doubt, Request, SavedCheckpoint, StopStatus

Mode = Literal["save", "next_checkpoint", "now"]
Stage = Literal[
    "warning",  # a policy's grace period
    "preparing",  # every node records which processes belong to the run
    "signalling",  # every node sends SIGTERM to its ranks
    "saving",  # waiting for the checkpoint that SIGTERM started
    "asking",  # the run has not stopped, and a person must decide
    "waiting",  # for the run's next ordinary checkpoint, or for the end of a write in place
    "killing",  # killing its processes first, since the scheduler's SIGTERM would start a save
    "ending_job",  # asking the scheduler to end the job
    "ending",  # killing what is left, until the processes are gone and the GPUs are free
    # The next five are a restart's.
    "checking",  # the run's collector and its scheduler confirm that it can be started again
    "freeing",  # the run has stopped, and its GPUs are not free yet
    "starting",  # its collector puts any broken checkpoint aside, and starts it unless it is a job
    "releasing",  # its scheduler is told to start its job, which has been held
    "verifying",  # waiting for the new run's first steps
    "done",
]
RESTART_STAGES: tuple[Stage, ...] = ("checking", "freeing", "starting", "releasing", "verifying")
# "survived" means that some processes may still be running.
Result = Literal["stopped", "survived", "refused", "called_off", "dry_run"]


@dataclass
class Target:
    """A collector that is asked about one part of the run, or about its job."""

    node: str
    part: str
    has_processes: bool = True  # false for a file-only run
    request: str | None = None  # the id of the request whose answer is awaited
    ask_at: float = 0.0  # when the next request is due
    answered: bool = False  # in the current round of requests
    failure: str | None = None  # why the latest request failed
    status: StopStatus | None = None  # the latest that it reported


@dataclass
class JobEnding:
    """The step of a cancel that ends the run's job through its scheduler."""

    id: str
    target: Target  # the collector that calls the scheduler
    pending: bool = False  # the job had not started when the cancel was requested
    abruptly: bool = False  # no collector can kill its trainer first
    over: bool = False  # the scheduler has confirmed that the job ended
    problem: str | None = None
    note: str | None = None  # a sentence on the state in which its scheduler has left it
    run_started: float | None = None  # the start of the run that is being cancelled, if any


@dataclass
class Policy:
    """Why and when a policy will cancel a run."""

    rule: str
    reason: str
    acts_at_s: float  # in the run's watched time, so that an outage uses up no grace
    grace_s: float
    dry_run: bool


@dataclass
class Cancel:
    """One cancel of a run or of a whole job, or one restart of a run."""

    id: str
    run: str | None  # None for a cancel of a whole job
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
    deadline: float | None = None  # of the current stage
    written: str = ""  # a fingerprint of the checkpoints, which changes while one is written
    saved: SavedCheckpoint | None = None  # the new checkpoint, once every node has verified it
    saves_seen: int = 0
    # Who may still be writing the save. A "helper" is a process of the run that is not a rank.
    writer: Literal["ranks", "nobody", "helper"] = "ranks"
    signalled: bool = False  # SIGTERM has been requested
    gone: bool = False  # all its processes have exited
    sample_s: float = 10.0  # how often its nodes sample their GPUs
    step: int | None = None  # the run's latest, if it can be compared with a checkpoint's
    next_save_at: float | None = None
    result: Result | None = None
    reason: str = ""
    times_asked: int = 0  # how often it has entered the "asking" stage
    overruled_by: str | None = None  # who gave up on the save, or called it off
    takes_along: list[str] = field(default_factory=list)  # other runs' parts that its prompt listed
    can_save: bool = False  # "Save and cancel" was on offer too
    overwrites: bool = False  # the run may save over its only checkpoint
    save_gap_s: float | None = None  # the run's usual interval between saves
    overdue_at: float | None = None  # when a wait has become long enough to report
    overdue: bool = False  # the owner has been told why it is still waiting
    freezing: bool = False  # every node is to stop its processes before any node kills them
    forced: bool = False  # a person chose to kill the run while it overwrites its checkpoint
    has_saved: bool = False  # the run has had a complete checkpoint
    restart: Restart | None = None  # set if the run is to be started again
    starter: Target | None = None  # the collector that would start it
    asker: str | None = None  # the reader who asked for it, or who overruled its policy

    @property
    def subject(self) -> str:
        """The run's id, or "job ID". Each subject has at most one cancel in progress."""
        return self.run or f"job {self.job.id if self.job else ''}"

    @property
    def asked(self) -> list[Target]:
        """The targets that the current stage sends requests to."""
        if self.stage in ("warning", "done"):
            return []
        if self.stage not in (*RESTART_STAGES, "ending_job"):
            return self.targets
        asked = []
        if self.starter and self.stage in ("checking", "starting", "verifying"):
            asked.append(self.starter)
        if self.job and self.stage in ("checking", "ending_job", "releasing"):
            asked.append(self.job.target)
        return asked

    @property
    def statuses(self) -> list[StopStatus]:
        return [target.status for target in self.targets if target.status]

    @property
    def unfinished(self) -> list[str]:
        """The checkpoints that any node finds incomplete."""
        return sorted({path for status in self.statuses for path in status.unfinished})

    @property
    def doubts(self) -> list[Doubt]:
        """What the run has written that does not count as a save, oldest first."""
        every = (doubt for status in self.statuses for doubt in status.doubts)
        return list({doubt.path: doubt for doubt in every}.values())

    @property
    def overwriting(self) -> str | None:
        """The run's only checkpoint, while some node finds that it may be being overwritten."""
        return next((status.overwriting for status in self.statuses if status.overwriting), None)

    @property
    def needs_decision(self) -> bool:
        """Whether the cancel is unlikely to finish unless a person decides."""
        is_held_back = self.stage == "waiting" and self.mode != "next_checkpoint"
        return self.stage == "asking" or (
            (is_held_back or self.stage == "freeing") and self.overdue
        )

    @property
    def last_good(self) -> SavedCheckpoint | None:
        """The complete checkpoint with the highest step, new or old."""
        known = (status.last_good for status in self.statuses)
        unfinished = set(self.unfinished)
        good = [each for each in known if each and each.path not in unfinished]
        return max(good, key=lambda each: each.step or 0, default=None)

    @property
    def can_be_overruled(self) -> bool:
        """Whether a person can still stop the run now, or call off the cancel.

        They cannot while a requested save is being written, so that a click never cuts it short.
        """
        saved = self.stage == "saving" and self.saved is not None and not self.unfinished
        return saved or self.stage in ("warning", "asking", "waiting", "freeing")

    @property
    def succeeded(self) -> bool:
        """Whether the run stopped, its job ended, and any requested save was verified.

        For a restart: whether the run has resumed.
        """
        if self.restart:
            has_ended = self.restart.relaunch is not None and self.restart.relaunch.has_ended
            return self.restart.outcome == "resumed" and not has_ended
        saved = self.mode == "now" or self.saved is not None
        return self.result == "stopped" and saved and (self.job is None or self.job.over)

    def is_warning_for(self, rule: str) -> bool:
        """Whether this is the grace period of that rule's policy."""
        return self.stage == "warning" and self.policy is not None and self.policy.rule == rule


@dataclass(frozen=True)
class Dispatch:
    """A request for a collector. It is sent only after the state that led to it is stored."""

    node: str
    request: Request


@dataclass(frozen=True)
class AuditEntry:
    """One row of the audit log. The fields are in the order of the table's columns."""

    time: float
    who: str
    what: str
    title: str  # of the run or job
    owner: str | None
