"""What the bot asks of a collector, and what comes back. Asking twice does no more than once."""

from typing import Annotated, Literal

from pydantic import Field

from collectors.events import Name, Record

# It names a file on the node.
CancelId = Annotated[str, Field(pattern=r"^[0-9a-f]{8,64}$")]


class BaseRequest(Record):
    id: Name
    run: Name  # the collector's own name for its part of the run
    expires: float


class CancelStep(BaseRequest):
    cancel: CancelId
    pause_script: bool = False  # its job will be ended, so the job's script must not carry on
    others_dirs: list[str] = []  # where runs on other nodes save, among this run's folders


class Prepare(CancelStep):
    """Freeze the set of processes, and note the checkpoints that exist. Signals nothing."""

    type: Literal["prepare"] = "prepare"
    for_sigterm: bool


class Signal(CancelStep):
    """Send SIGTERM to the frozen ranks and to nothing else."""

    type: Literal["signal"] = "signal"
    # Counted from receipt, so that nodes act together however long each takes to record it.
    delay_s: float = 0


class Verify(CancelStep):
    """Report what has been saved and what still lives."""

    type: Literal["verify"] = "verify"


class End(CancelStep):
    """Kill whatever is left of the run, then report as `Verify` does."""

    type: Literal["end"] = "end"


class EndJob(BaseRequest):
    """Cancel a job through its scheduler, unless it has become another since it was shown."""

    type: Literal["end_job"] = "end_job"
    job: Name
    user: Name
    asked_s_ago: float
    pending: bool  # when it was asked for
    abruptly: bool  # its trainer still runs, and must not begin a save


class Peek(BaseRequest):
    """The run's last lines, and where each rank is in its code."""

    type: Literal["peek"] = "peek"


Request = Prepare | Signal | Verify | End | EndJob | Peek


class SavedCheckpoint(Record):
    path: str
    step: int | None = None
    resume: str | None = None  # how to carry on from it


class StopStatus(Record):
    ranks_alive: int
    processes_alive: int  # the ranks, their launcher and their children
    gpus_held: bool | None = None
    saved: SavedCheckpoint | None = None  # complete, and written since `Prepare` or `Signal`
    last_good: SavedCheckpoint | None = None
    unfinished: list[str] = []  # incomplete, and newer than the last good one
    growing: bool = False  # some checkpoint is being written
    settling: bool = False  # a file of no known format may prove complete in a few seconds
    written: str = ""  # changes whenever a checkpoint grows
    script_pid: int | None = None  # of the script that started it, while that lives
    folder_in_doubt: bool = False  # so a checkpoint counts only if it is seen to be the run's own


class Glimpse(Record):
    """For the owner and admins only. It is never stored."""

    lines: list[str] = []
    stacks: list[str] = []  # one for each place at which ranks are
    notes: list[str] = []  # what is missing, and why


class Answer(Record):
    id: Name
    refusal: str | None = None  # final: asking again will not help
    failure: str | None = None  # it may work next time
    status: StopStatus | None = None
    glimpse: Glimpse | None = None
    job_over: bool | None = None


class RefusedError(Exception):
    """The request will not be carried out. The text says why."""
