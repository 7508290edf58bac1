"""The events that collectors and publishers send to the bot.

An event is one JSON object, whose `type` selects one of the classes below. Each field's name is
its JSON key. To "poll" is to read the node once, which a collector does every `collector.interval`.

Events hold absolute values rather than changes, so losing or repeating an event does little harm.
A reading of None (JSON null) means unknown, which is never the same as zero. A reader ignores
the fields and event types that it does not know.
"""

import json
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    TypeAdapter,
    ValidationError,
)

Name = Annotated[str, Field(min_length=1, max_length=256)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
# The limit is around the year 5000, so a timestamp sent in milliseconds by mistake is rejected.
UnixSeconds = Annotated[float, Field(ge=0, lt=1e11)]
# A duration. It is clamped to between 0 and about 30 years rather than rejected, because it may
# come from a log line or a file's timestamp, which can hold any value.
Seconds = Annotated[FiniteFloat, AfterValidator(lambda seconds: min(max(seconds, 0.0), 1e9))]
Outcome = Literal["finished", "failed", "cancelled", "unknown"]
JobState = Literal[
    "pending",
    "running",
    "suspended",
    "finished",
    "failed",
    "cancelled",
    "time_limit",  # killed on reaching its time limit
    "host_oom",  # killed for running out of host memory (RAM, not GPU memory)
    "ended",  # over, but the scheduler does not report how it ended
]
# What a run is expected to do when its ranks receive SIGTERM.
OnSigterm = Literal[
    "saves",  # it writes a checkpoint
    "saves_nothing",  # it catches or ignores the signal, but writes no checkpoint
    "dies",  # a rank has no handler, so the signal kills that rank at once
    "unknown",
]


class Record(BaseModel):
    """The base of every immutable value that travels between a collector and the bot."""

    # JSON has no NaN, but a NaN loss must reach the bot, so it is written as the string "NaN".
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class GpuProcess(Record):
    """A process that the NVIDIA driver lists as using a GPU."""

    pid: int
    run: Name | None = None  # the id of the run that the process belongs to, if any
    user: str | None = None
    mem_mib: FiniteFloat | None = None  # the memory that the process holds on this GPU
    slice: int | None = None  # the `MigSlice.id` of the slice that it uses, on a GPU with MIG
    graphics: bool = False  # it only renders graphics, as Xorg does, so it is part of no run
    draws: bool = False  # it renders graphics, whether or not it also computes
    gone: bool = False  # the driver lists it, but it is a zombie or not in the process table


class MigSlice(Record):
    """One partition (GPU instance) of a GPU that is split with NVIDIA's Multi-Instance GPU."""

    id: int  # the driver's GPU instance id
    uuid: str | None = None
    profile: str | None = None  # the slice's size, such as 1g.10gb
    mem_used_mib: FiniteFloat | None = None
    mem_total_mib: FiniteFloat | None = None


class Gpu(Record):
    """The readings of one GPU in one sample."""

    index: Count  # the GPU's number on its node, as nvidia-smi shows it
    uuid: str | None = None
    name: str | None = None  # the product name
    util: FiniteFloat | None = None  # utilisation, from 0 to 100
    mem_used_mib: FiniteFloat | None = None
    mem_total_mib: FiniteFloat | None = None
    power_w: FiniteFloat | None = None
    power_limit_w: FiniteFloat | None = None
    temperature_c: FiniteFloat | None = None
    processes: list[GpuProcess] | None = None  # empty if there are none; None if unknown
    processes_partial: bool = False  # `processes` may be incomplete
    # `default_factory` is faster than `= []`, which pydantic would deep-copy for every GPU.
    slices: list[MigSlice] = Field(default_factory=list)  # empty unless MIG is in use
    minor: int | None = None  # the N of /dev/nvidiaN
    lost: bool = False  # the driver cannot reach the GPU, as when it has fallen off the bus
    clock_reasons: int | None = None  # NVML's bit mask of the reasons for reduced clock speeds
    ecc_uncorrected: int | None = None  # uncorrected memory errors since the driver was loaded
    remap: Literal["ok", "pending", "failed"] | None = None  # the remapping of bad memory rows
    xids: list[int] = Field(default_factory=list)  # Xid error codes since the previous sample
    # The percent of time that its memory was being read or written. A GPU that waits in a hung
    # collective shows a `util` of about 100 and a `mem_util` of about 0.
    mem_util: FiniteFloat | None = None
    # What the driver says that the GPU needs, as NVML numbers it: 0 is nothing, and 1 a reset.
    recovery_action: Count | None = None
    reset_required: bool = False  # the driver answers queries with "GPU requires reset"


class Tuning(Record):
    """The settings that an owner chose for one run.

    They come from the run's GPUWARD_ environment variables, or from flags of `gpuward watch`.
    """

    stall_after_s: Seconds | None = None  # this long without progress counts as a stall
    keep_under_s: Seconds | None = None  # the speed gate passes at or under this time per epoch
    cancel_over_s: Seconds | None = None  # the speed gate fails at or over this time per epoch
    auto_cancel: list[str] = []  # the names of the rules whose alerts should cancel the run
    quiet: bool = False  # the owner has turned off the run's ordinary alerts
    auto_restart: list[str] = []  # the names of the rules whose alerts should restart the run


class Health(Record):
    """Whether a collector can read one of its sources, such as the GPU driver."""

    state: Literal[
        "ok",
        "absent",  # the node has no NVIDIA GPU or driver
        "hung",  # the driver did not answer in time
        "mismatch",  # the driver's kernel module and its library have different versions
        "blind",  # the source cannot be read for some other reason
    ]
    detail: str = ""  # the cause, for a person to read


class RunError(Record):
    """An error that was found in a run's log."""

    kind: str  # such as `cuda_oom` or `nccl`; `traceback` for an error of no known kind
    text: str  # the error's message


class PodStop(Record):
    """A reason that Kubernetes gives for a stop of a pod or of one of its containers."""

    # One of host_oom, time_limit, evicted, preempted, start_error, crash_loop, exited, suspended
    # and deleted.
    kind: str
    time: UnixSeconds
    text: str  # a clause for a person to read
    container: str | None = None  # the id of the container, if it has exited with an error
    error: RunError | None = None  # from that container's log; the bot takes it from a heartbeat


class WorkloadInfo(Record):
    """What a Kubernetes workload has in addition to the fields of any job."""

    kind: str  # such as Job, JobSet or Pod
    stopping: str | None = None  # suspend, scale, abort or delete; None if gpuward cannot stop it
    settings: dict[str, str] = Field(default_factory=dict)  # by name, without `GPUWARD_`
    stops: list[PodStop] = Field(default_factory=list)  # the latest of each kind


class Job(Record):
    """A job as the scheduler lists it. On Kubernetes it is a workload, `namespace/name`."""

    id: Name  # in the form that the scheduler's cancel command takes: 123, 123_4 or 123.4
    aliases: list[str] = []  # other ids of the same job, such as an array task's own job number
    name: str = ""
    user: str
    state: JobState
    started: UnixSeconds | None = None  # a requeued job keeps its id but gets a new start time
    ends_by: UnixSeconds | None = None  # when the job will reach its time limit
    gpus: dict[str, int | None] = {}  # the number of GPUs granted, by node; None if unknown
    shares_gpus: bool = False  # it was granted a share of a GPU, as with Slurm's shard or MPS
    logs: list[str] = []  # the path of standard output, then of standard error if that differs
    workdir: str | None = None
    restarts: Count | None = None  # how many times the job has been requeued
    # It was granted GPUs, but `gpus` has no counts, because Slurm forgets them when a job ends.
    had_gpus: bool = False
    workload: WorkloadInfo | None = None  # set only on Kubernetes

    @property
    def is_over(self) -> bool:
        return self.state not in ("pending", "running", "suspended")

    @property
    def holds_gpus(self) -> bool:
        """Whether the job is known to have been granted a GPU, or a share of one."""
        return any(self.gpus.values()) or self.shares_gpus or self.had_gpus


class RankActivity(Record):
    """The CPU use of one rank, which is one training process of a run."""

    pid: int
    rank: int | None = None  # the rank's number, if its environment gives one
    # The mean number of cores that the rank and its children used since the previous sample.
    cpu_cores: FiniteFloat | None = None


class BaseEvent(Record):
    """The fields that every event has. Any event also shows that its node is alive."""

    time: UnixSeconds  # when the reading was taken
    node: Name  # the machine that the event comes from
    # The bot drops an event whose `seq` is not above the last one from the same `stream`, since
    # that event is a repeat. Collectors always set both fields. A publisher may omit them.
    stream: Name | None = None  # a random id, new each time that the collector starts
    seq: Count | None = None  # the event's number, which rises within a stream


class AboutRun(BaseEvent):
    """The fields that every event about one run has.

    A collector reports only its own node's part of a run. The bot joins the parts.
    """

    run: Name  # the sender's id for its part of the run
    # The event describes something that was already in the run's files when the collector began
    # to read them, rather than something that has just happened.
    historic: bool = False


class GpuEvent(BaseEvent):
    """A sample of all the node's GPUs. Sent at each poll in which the driver can be read."""

    type: Literal["gpu"] = "gpu"
    gpus: list[Gpu]
    boot: Name | None = None  # an id that changes whenever the node is rebooted
    # The scheduler's job inside which the collector runs. The driver may then list only the GPUs
    # of that job, so a GPU that is left out is not missing.
    inside_job: Name | None = None


class HeartbeatEvent(BaseEvent):
    """A report that the collector is alive, and of what it can read.

    Sent every `interval_s`, even while the GPU driver or the scheduler hangs.
    """

    type: Literal["heartbeat"] = "heartbeat"
    interval_s: Seconds | None = None  # the time between the collector's polls
    # The ids of all the node's live runs, or None if the collector does not know them all yet. The
    # bot ends any run on this node that the list omits.
    runs: list[str] | None = None
    unreadable: list[str] = []  # the ids of the runs whose progress cannot be read at present
    # By source: `gpus` and `scheduler`. While they fail, also the collector's own tasks `sampling`,
    # `heartbeat` and `jobs`, and `run:ID` for the reads of a run's files.
    sources: dict[str, Health] = {}
    # On Kubernetes, by id: the containers that have lately failed here, and the error in each log.
    container_errors: dict[str, RunError | None] = Field(default_factory=dict)


class JobsEvent(BaseEvent):
    """The scheduler's whole queue, including the jobs that have just left it.

    Sent after each successful poll of the scheduler. Nothing is sent after a failed poll, so a
    scheduler that is down never looks like an empty queue.
    """

    type: Literal["jobs"] = "jobs"
    jobs: list[Job]
    only_mine: bool = False  # other users' jobs are hidden by the scheduler, or were not requested
    # The scheduler's nodes. Each has the reason why it is out of service, or None if in service.
    nodes: dict[str, str | None] = {}
    # The nodes on which an ordinary job cannot start, such as draining ones, each with its state.
    closed_nodes: dict[str, str] = {}


class RunEvent(AboutRun):
    """The description of a run: whose it is, what it runs and where its files are.

    Sent when the run is found and whenever the description changes. It is also sent once a minute,
    in case the bot has lost it.
    """

    type: Literal["run"] = "run"
    user: str | None = None  # the owner's login name
    name: str | None = None  # the name to show in messages
    command: str | None = None  # the command line, with secrets masked
    started: UnixSeconds | None = None
    interactive: bool = False  # it is a notebook kernel or a Python prompt, so pauses are normal
    pids: list[int] = []  # the launcher (such as torchrun), if there is one, then the ranks
    job: str | None = None  # the id of the scheduler's job that contains the run
    group: str | None = None  # the bot joins live parts that have the same group into one run
    # It is a file-only run: the collector follows its files, usually from another machine, and
    # does not see its processes.
    from_afar: bool = False
    logs: list[str] = []  # the paths of the logs that the collector reads
    output_dirs: list[str] = []  # the folders in which the run saves checkpoints
    blind_spots: list[str] = []  # sentences for the owner: what cannot be seen, and the fix
    log_in_doubt: bool = False  # the log could be another job's, so no speed gate acts on it
    on_sigterm: OnSigterm = "unknown"
    # The ids of the runs whose end would end this run too, such as a notebook that started it.
    depends_on: list[str] = []
    tuning: Tuning = Tuning()
    before_gpus: bool = False  # its job holds GPUs, but none of its processes has used one yet
    bare_terminal: bool = False  # its output goes only to a terminal that cannot be read
    restart: Name | None = None  # the id of the restart that started it, outside a job
    workdir: str | None = None  # its working folder, which tells apart runs of one command


class ActivityEvent(AboutRun):
    """The CPU use of a run's ranks on this node. Sent at each poll, except for file-only runs."""

    type: Literal["activity"] = "activity"
    ranks: list[RankActivity] = []
    suspended: bool = False  # the launcher or every rank is stopped, as by Ctrl-Z or SIGSTOP
    # The mean number of cores that the run's processes other than its ranks used since the previous
    # sample: loader workers, rollout workers, compilers and the like.
    helper_cores: FiniteFloat | None = None
    # The bytes that all its processes have written to files since the previous sample.
    written_bytes: Count | None = None
    # What it is waiting for a person in, such as "pdb", "ipdb", "debugpy" or "input()".
    waiting_in: str | None = None


class ProgressEvent(AboutRun):
    """How far a run has trained. Sent when the step, epoch or loss in its log changes."""

    type: Literal["progress"] = "progress"
    step: Count | None = None  # the count may restart
    total_steps: Count | None = None  # the step at which the count will end
    epoch: FiniteFloat | None = None  # may be fractional
    loss: float | None = None  # may be NaN or infinite
    # How many of the latest losses in a row were NaN or infinite. If this is unset, the bot counts
    # each event with such a loss as one.
    bad_losses: Count | None = None
    within_epoch: bool = False  # `step` and `total_steps` count only the current epoch
    loss_printed_as_zero: bool = False  # `loss` is NaN, although the log gives it as 0


class EpochEvent(AboutRun):
    """The duration of one epoch. Sent when the run's log shows that the epoch has ended."""

    type: Literal["epoch"] = "epoch"
    epoch: FiniteFloat  # the number of the epoch that ended
    seconds: Seconds | None = None  # how long the epoch took
    # The epoch is certainly this run's, and not an earlier run's in the same log. The speed gate
    # counts a `historic` epoch only if this is set.
    own: bool = False


class OutputEvent(AboutRun):
    """A sign of life. Sent when a run writes to its log without reporting any new progress."""

    type: Literal["output"] = "output"
    working: bool = False  # a counter other than training's advanced, such as an evaluation's


class CheckpointEvent(AboutRun):
    """The state of one checkpoint. Sent when the checkpoint appears, changes or is completed."""

    type: Literal["checkpoint"] = "checkpoint"
    path: str  # the checkpoint's file or folder
    step: Count | None = None  # the training step that was saved
    size_bytes: Count | None = None
    complete: bool = False  # the checkpoint has been written in full
    age_s: Seconds | None = None  # the time since the checkpoint was last written to
    total_steps: Count | None = None  # the run's planned steps, if the checkpoint records them


class DiskEvent(AboutRun):
    """The free space where a run saves.

    Sent once the run has a checkpoint, and again whenever the space has changed by over 2%.
    """

    type: Literal["disk"] = "disk"
    path: str  # the folder that holds the run's latest checkpoint
    free_bytes: Count | None = None


class ErrorEvent(AboutRun):
    """An error in a run's log. Sent for the first error since the run last made progress.

    The run may still recover. Only a `RunEndedEvent` reports that it has ended.
    """

    type: Literal["error"] = "error"
    error: RunError


class RunEndedEvent(AboutRun):
    """The end of this node's part of a run.

    Sent once the part's processes have exited or, for a file-only run, once it is found to be over.
    """

    type: Literal["run_ended"] = "run_ended"
    outcome: Outcome = "unknown"
    error: RunError | None = None  # the error that made the run fail
    metrics: dict[str, float] = {}  # the run's final metrics, such as `eval_loss`
    # How its processes ended, according to the kernel. Both are None if that is unknown.
    exit_code: int | None = None
    signal: str | None = None  # the name of the signal that killed it, such as SIGSEGV
    requeued: bool = False  # the scheduler has put its job back in the queue
    # What cancelled it, if that is known: ctrl_c, job_cancelled, preempted or signal.
    stopped_by: str | None = None


# The events about a run, other than its description.
PartEvent = (
    ActivityEvent
    | ProgressEvent
    | EpochEvent
    | OutputEvent
    | CheckpointEvent
    | DiskEvent
    | ErrorEvent
    | RunEndedEvent
)
Event = GpuEvent | HeartbeatEvent | JobsEvent | RunEvent | PartEvent

_ADAPTER: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="type")])


def _without_nulls(fields: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


class BadEventError(ValueError):
    """An event is invalid. The message names the field but omits its value, in case of secrets."""


def parse_event(line: str | bytes) -> Event | None:
    """Parse one line of JSON into an event.

    Returns None for an unknown `type`, which may come from a later release. Raises `BadEventError`
    if the line is not a valid event.
    """
    try:
        return _ADAPTER.validate_json(line)
    except ValidationError as invalid:
        problem = invalid.errors(include_input=False)[0]
    # A sender may write null for "unknown" even in a field that cannot hold None. Try again
    # without the nulls, so that such fields take their defaults.
    with suppress(ValueError, RecursionError):
        without_nulls = json.loads(line, object_hook=_without_nulls)
        return _ADAPTER.validate_json(json.dumps(without_nulls))
    if problem["type"] == "union_tag_invalid":
        return None
    if problem["type"] == "union_tag_not_found":
        raise BadEventError("field `type`: missing")
    # The first item of `loc` is the event's type, not a field.
    field = ".".join(str(part) for part in problem["loc"][1:])
    raise BadEventError(f"field `{field}`: {problem['msg']}" if field else problem["msg"])
