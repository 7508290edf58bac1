"""The requests that the bot sends to a collector, and the collector's answers.

A request is one JSON object, whose `type` selects one of the classes below. Every request is
answered with an `Answer`. Requests are idempotent, so the bot repeats one that gets no answer.

A cancel begins with `Prepare`. `Signal` follows if the run should save first. The bot then polls
with `Verify` while it waits for a checkpoint, kills the run with `End`, and sends `EndJob` if the
run's job must end too.

A restart begins with `PlanRestart`, and stops the run as a cancel does. `StartAgain` follows, and
the bot then polls with `CheckResume`. For a job, `RequeueJob` takes the place of `EndJob`.
"""

from typing import Annotated, Literal

from pydantic import Field

from collectors.events import Name, Record

# Only hex digits are allowed, because the collector uses the id in a file name.
CancelId = Annotated[str, Field(pattern=r"^[0-9a-f]{8,64}$")]


class BaseRequest(Record):
    """The fields that every request has."""

    id: Name  # copied into the answer
    run: Name  # the collector's own id for its part of the run, as in its events
    expires: float  # the Unix time after which the collector must not act on the request


class CancelStep(BaseRequest):
    """The fields of the requests that make up a cancel on one node."""

    cancel: CancelId  # the same in every step of one cancel
    # Keep the job's script paused. The job is about to be ended, so the script must not start its
    # next command when the ranks exit. A step with this unset resumes the script.
    pause_script: bool = False
    # Folders inside this run's folders in which the owner's runs on other nodes save. The
    # checkpoints there are not this run's.
    others_dirs: list[str] = []
    # The ids of the other runs that the confirmation listed as stopping too. The step is refused if
    # any other would. An older bot leaves this unset.
    takes_along: list[str] | None = None


class KillGuard(Record):
    """The condition for a kill. The collector checks it while the run's processes are stopped."""

    # The checkpoints must be as they were when `StopStatus.written` had this value. If it is None,
    # the run must only not be overwriting its checkpoint.
    written: str | None = None


class Prepare(CancelStep):
    """The first step of a cancel: record the run's processes and its existing checkpoints.

    The collector stores them as the cancel's plan, and signals nothing yet.
    """

    type: Literal["prepare"] = "prepare"
    for_sigterm: bool  # `Signal` will follow, so refuse if SIGTERM would kill the run outright
    has_saved: bool = False  # the run has had a complete checkpoint, which may be gone by now


class Signal(CancelStep):
    """Send SIGTERM to the ranks that `Prepare` recorded, and to no other process.

    Sent, after every node has prepared, in a cancel that lets the run save a checkpoint first.
    """

    type: Literal["signal"] = "signal"
    # The wait before signalling. It counts from the request's arrival, so all nodes signal together
    # even if some take longer to record the signal on disk.
    delay_s: float = 0


class Verify(CancelStep):
    """Report a `StopStatus`: what the run has saved, and which of its processes are alive.

    Sent repeatedly while the bot waits for a checkpoint, or for a person's decision.
    """

    type: Literal["verify"] = "verify"
    # If this guard allows a kill, leave the run's processes stopped until the next step. A run on
    # several nodes is killed only once every node has done so.
    freeze_if: KillGuard | None = None


class End(CancelStep):
    """Send SIGKILL to the run's remaining processes, then report as `Verify` does.

    Sent once there is no save to wait for, and repeated until the processes have gone.
    """

    type: Literal["end"] = "end"
    only_if: KillGuard | None = None  # kill nothing unless this guard allows it


class EndJob(BaseRequest):
    """Cancel a job through its scheduler. Repeated until the answer has `job_over` set.

    The collector refuses if the job is no longer the one that the person chose to cancel: if it
    has another owner, or has since started or been requeued.
    """

    type: Literal["end_job"] = "end_job"
    job: Name  # the scheduler's id for the job
    user: Name  # the owner that the job must have
    asked_s_ago: float  # the time since the cancel began; a later start means a requeue
    pending: bool  # the job was still waiting in the queue when the cancel was requested
    # Skip the scheduler's SIGTERM. The trainer is still running, and would begin a save that the
    # scheduler then cuts short.
    abruptly: bool
    # The time since the run that is being cancelled began. It tells apart workloads of one name.
    run_age_s: float | None = None


class DiagnosticsRequest(BaseRequest):
    """Report `Diagnostics`: the end of the run's log, and its ranks' Python stacks.

    Sent when the owner or an admin asks to see the run's log, and when the run stalls. An older
    collector ignores the fields below.
    """

    type: Literal["peek"] = "peek"
    # Sample each rank several times, and report `Diagnostics.ranks` in place of `stacks`. This is
    # set only once progress has stopped, because the ranks of a healthy run differ by chance.
    compare_ranks: bool = False
    with_log: bool = True  # report `Diagnostics.lines`
    with_code: bool = True  # report the `stack` and `workers` of each `RankSample`


class PlanRestart(BaseRequest):
    """Report the `RestartPlan` of a live or failed run, or refuse with the reason and the fix.

    This changes nothing. It is sent for the offer, and again just before the run is stopped.
    """

    type: Literal["plan_restart"] = "plan_restart"


class StartAgain(BaseRequest):
    """Prepare a stopped run's checkpoints for a resume, start it again, and report a `Relaunch`.

    A run in a job is not started, because its scheduler does that. However often this is sent, and
    under whatever id, one run is started at most once.
    """

    type: Literal["start_again"] = "start_again"
    cancel: CancelId  # the restart's id, which the steps that stopped the run had too
    checkpoint: str | None = None  # the save that the stop has verified; else the last good one


class CheckResume(BaseRequest):
    """Report the `Relaunch` as it is now. Repeated until it has a `verdict`."""

    type: Literal["check_resume"] = "check_resume"
    cancel: CancelId
    logs: list[str] = []  # further logs of the new attempt, which may be those of the old one
    resumed: bool = False  # the bot has seen it resume, so the collector can stop watching


class RequeueJob(BaseRequest):
    """One step of having a scheduler run a job again. Repeated until `Requeue.done` is set.

    - `check` changes nothing, and refuses a job that cannot be run again.
    - `hold` ends the job's present attempt, and leaves the job waiting in the queue, held.
    - `release` lets it start as soon as possible.
    """

    type: Literal["requeue_job"] = "requeue_job"
    step: Literal["check", "hold", "release"] = "check"
    job: Name  # the scheduler's id for the job
    user: Name  # the owner that the job must have
    run_age_s: float = 0  # the time since the run began; a later start is another attempt's
    attempt: str = ""  # for `hold` and `release`: the `Requeue.attempt` that `check` gave
    avoid: list[str] = []  # the nodes on which it must not start again


class DrainNode(BaseRequest):
    """Have the scheduler start no more jobs on a node, or undo that. `run` is the node's name."""

    type: Literal["drain_node"] = "drain_node"
    reason: str | None = None  # None undoes a drain


Request = (
    Prepare
    | Signal
    | Verify
    | End
    | EndJob
    | DiagnosticsRequest
    | PlanRestart
    | StartAgain
    | CheckResume
    | RequeueJob
    | DrainNode
)


class SavedCheckpoint(Record):
    """A complete checkpoint of a run that is being cancelled."""

    path: str
    step: int | None = None
    resume: str | None = None  # how to resume training from it, for a person to read


class Doubt(Record):
    """Something that a run wrote during its cancel, and that does not count as a save."""

    path: str
    reason: str  # a clause for a person to read, such as "it is a copy of last.pt"
    vetoes: bool = False  # it must not count even if another node finds nothing wrong with it
    lasting: bool = False  # it has stayed unchanged for a while, so it may never count


class StopStatus(Record):
    """How far a cancel has got on one node. It answers `Verify` and `End`."""

    ranks_alive: int
    processes_alive: int  # counts the ranks, their launcher and their descendants
    gpus_held: bool | None = None  # any of those processes was on a GPU in the latest sample
    saved: SavedCheckpoint | None = None  # the best checkpoint completed since `Prepare`
    last_good: SavedCheckpoint | None = None  # `saved` if set, or else the best older checkpoint
    unfinished: list[str] = []  # the paths of incomplete checkpoints newer than `last_good`
    growing: bool = False  # a checkpoint is being written
    # A new checkpoint looks whole, and may count after a few more seconds of evidence.
    settling: bool = False
    written: str = ""  # an opaque value that changes whenever a checkpoint is written to
    script_pid: int | None = None  # the script that started the run, while that script is alive
    # The folder may hold other runs' checkpoints, so a checkpoint counts only if the collector has
    # evidence that this run wrote it.
    folder_in_doubt: bool = False
    doubts: list[Doubt] = []  # the newest few, oldest first
    overwriting: str | None = None  # the run's only checkpoint, while it may be being overwritten
    held_back: bool = False  # the request's `KillGuard` did not allow a kill, so the run continues


class RankSample(Record):
    """What one rank was doing in several samples, taken over about a second."""

    pid: int | None = None  # None if the process has gone
    rank: int | None = None  # the rank's number, if its environment gives one
    # "dead", "stopped" (as by SIGSTOP) or "io" (uninterruptible I/O), if it stayed in that state.
    state: str | None = None
    # An opaque value for each dump of its stack. Equal values mean the same place in the code.
    places: list[str] = []
    # "collective" or "loader" (a `DataLoader`'s workers), if every dump shows it waiting for that.
    waiting_for: str | None = None
    unread: str | None = None  # if `places` is empty: why, and any fix, in sentences for anyone
    stack: str | None = None  # its latest stack, on one line
    workers: list[str] = []  # if it waits for a loader: each distinct stack of its workers

    @property
    def name(self) -> str:
        return f"pid {self.pid}" if self.rank is None else f"rank {self.rank}"


class Diagnostics(Record):
    """What a run is doing now. Log lines and stacks go only to the owner and admins, unstored."""

    lines: list[str] = []  # the last lines of the run's log
    stacks: list[str] = []  # each distinct Python stack, with the ranks that have it
    notes: list[str] = []  # what could not be read, and why
    ranks: list[RankSample] | None = None  # answers `compare_ranks`; None from an older collector
    world_size: int | None = None  # the number of ranks on all nodes, if the environment gives it
    # A pattern, ending in `*`, for the files that PyTorch's Flight Recorder wrote during the run.
    flight_recorder: str | None = None


class RestartPlan(Record):
    """How a run would be started again. Its text goes only to the owner and admins, unstored."""

    checkpoint: SavedCheckpoint | None = None  # the last good one; None if it has none yet
    unfinished: list[str] = []  # the incomplete checkpoints that would be put aside
    command: str | None = None  # what would be run, with secrets masked; None for a job
    folder: str | None = None  # where it would be run
    log: str | None = None  # the file that its output would be appended to
    notes: list[str] = []  # sentences: why it is known to resume, and what would differ


class Relaunch(Record):
    """What has become of a run that was started again."""

    checkpoint: SavedCheckpoint  # the one that it is to resume from
    put_aside: dict[str, str] = {}  # where each incomplete checkpoint was moved to
    # A second name for the checkpoint, which the run cannot rotate away. It is removed once the run
    # has resumed.
    spare_copy: str | None = None
    pid: int | None = None  # None for a job
    log: str | None = None  # None for a job
    # "from_start": it did not resume. Outside a job, the collector has killed it.
    # "unclear": it is training, but nothing shows from where.
    # "exited": it crashed, or did not train.
    verdict: Literal["resumed", "from_start", "unclear", "exited"] | None = None
    step: int | None = None  # the step on which the verdict rests
    has_ended: bool = False  # it was training at the verdict, but its process has ended since
    error: str | None = None  # for "exited": its exit status or its error, with secrets masked
    notes: list[str] = []  # sentences for the run's thread


class Requeue(Record):
    """How far a `RequeueJob` step has got."""

    done: bool = False
    attempt: str = ""  # an opaque value that identifies the attempt that is being replaced
    command: str = ""  # for `check`: the scheduler's command, for a person to read
    avoidable: list[str] = []  # for `check`: those of the job's nodes that it could do without
    # For `check`: `hold` kills the job with no SIGTERM first, and fails once its script has ended.
    kills_outright: bool = False
    logs: list[str] = []  # for `release`: the logs of the next attempt
    notes: list[str] = []  # sentences for the owner, such as where the old log is kept


class Answer(Record):
    """A collector's reply to any request. With no `refusal` and no `failure`, it succeeded."""

    id: Name  # the request's id
    refusal: str | None = None  # why the request was refused; a retry will not help
    failure: str | None = None  # why the request failed; a retry may work
    status: StopStatus | None = None  # answers `Verify` and `End`
    glimpse: Diagnostics | None = None  # answers `DiagnosticsRequest`
    job_over: bool | None = None  # answers `EndJob`: whether the job has ended
    plan: RestartPlan | None = None  # answers `PlanRestart`
    relaunch: Relaunch | None = None  # answers `StartAgain` and `CheckResume`
    requeue: Requeue | None = None  # answers `RequeueJob`
    note: str | None = None  # for `DrainNode` or `EndJob`: a sentence on what the scheduler did


class RefusedError(Exception):
    """A collector refuses a request. The message gives the reason, for `Answer.refusal`."""
