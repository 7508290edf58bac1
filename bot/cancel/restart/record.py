"""The stored state that a restart has in addition to that of a cancel."""

from dataclasses import dataclass, field
from typing import Literal

from collectors.requests import Relaunch

Outcome = Literal[
    "resumed",
    "unclear",  # it is training, but nothing shows from which step
    "from_start",  # it ignored its checkpoint, so it was stopped again
    "exited",  # it crashed, or ended before it trained
    "stopped_again",  # a cancel or another restart stopped it before it trained
    "unverified",  # it was started, but was not seen to train
    "not_started",  # it is stopped, and a person must start it
]


@dataclass
class Restart:
    """How a run is to be started again, and what has become of it."""

    run_started: float
    gpus: list[str]  # the keys of the GPUs that it held, as in `Run.gpus`
    pids: list[int]  # its processes, which the driver may list for a while after their end
    number: int = 1  # 1 for the first restart of this training
    without_save: int = 1  # restarts in a row, this one included, since it last saved
    ended_at: float | None = None  # when the run failed, or was stopped
    alert_thread: str | None = None  # the message of the alert that the restart answers
    announced: bool = True  # false until a policy has something to tell the owner
    warned: bool = False  # a policy's grace period has begun
    avoid: list[str] = field(default_factory=list)  # nodes on which its job must not start
    attempt: str = ""  # identifies the attempt of its job that is being replaced
    scheduler_kills: bool = False  # the requeue itself kills the run, and starts no save
    checkpoint: str | None = None  # the one that it would resume from, described for a person
    checkpoint_step: int | None = None
    start_up_s: float = 0.0  # how long the old run took to begin training
    stopped: bool = False  # the old run is over
    obstacle: str | None = None  # what the current stage is waiting for
    relaunch: Relaunch | None = None
    started_at: float | None = None  # when the start was first requested
    logs: list[str] = field(default_factory=list)  # of the new attempt
    notes: list[str] = field(default_factory=list)  # the scheduler's, for the owner
    successor: str | None = None  # the id of the new run
    step: int | None = None  # the new run's step on which the outcome rests
    outcome: Outcome | None = None
