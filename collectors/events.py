"""What collectors tell the bot.

Events hold absolute values, so one may be lost or repeated. A reading of None is unknown, which
is never the same as zero. Readers ignore the fields and types that they do not know.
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
# Up to the year 5000, which catches milliseconds sent by mistake.
UnixSeconds = Annotated[float, Field(ge=0, lt=1e11)]
# Cut to about 30 years and not refused, since a log or a file's stamp can say anything.
Seconds = Annotated[FiniteFloat, AfterValidator(lambda seconds: min(max(seconds, 0.0), 1e9))]
Outcome = Literal["finished", "failed", "cancelled", "unknown"]
JobState = Literal[
    "pending",
    "running",
    "suspended",
    "finished",
    "failed",
    "cancelled",
    "time_limit",
    "host_oom",
    "ended",  # over, and the scheduler does not say how
]
OnSigterm = Literal["saves", "saves_nothing", "dies", "unknown"]


class Record(BaseModel):
    # JSON has no NaN, and a NaN loss is news, so it travels as the string "NaN".
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class GpuProcess(Record):
    pid: int
    run: Name | None = None
    user: str | None = None
    mem_mib: FiniteFloat | None = None
    slice: int | None = None  # the MIG GPU instance
    graphics: bool = False  # it only draws, as Xorg does
    draws: bool = False  # it draws, whether or not it also computes
    gone: bool = False  # a zombie, or not in the process table


class MigSlice(Record):
    id: int
    uuid: str | None = None
    profile: str | None = None
    mem_used_mib: FiniteFloat | None = None
    mem_total_mib: FiniteFloat | None = None


class Gpu(Record):
    index: Count
    uuid: str | None = None
    name: str | None = None
    util: FiniteFloat | None = None
    mem_used_mib: FiniteFloat | None = None
    mem_total_mib: FiniteFloat | None = None
    power_w: FiniteFloat | None = None
    power_limit_w: FiniteFloat | None = None
    temperature_c: FiniteFloat | None = None
    processes: list[GpuProcess] | None = None
    processes_partial: bool = False  # there may be more than those listed
    slices: list[MigSlice] = Field(default_factory=list)  # a plain default is deep-copied
    minor: int | None = None
    lost: bool = False
    clock_reasons: int | None = None  # NVML's bits
    ecc_uncorrected: int | None = None  # since the driver loaded
    remap: Literal["ok", "pending", "failed"] | None = None
    xids: list[int] = Field(default_factory=list)  # since the previous sample


class Tuning(Record):
    """What an owner set for their own run, through GPUWARD_ variables."""

    stall_after_s: Seconds | None = None
    keep_under_s: Seconds | None = None
    cancel_over_s: Seconds | None = None
    auto_cancel: list[str] = []  # rules
    quiet: bool = False


class Health(Record):
    state: Literal["ok", "absent", "hung", "mismatch", "blind"]
    detail: str = ""


class RunError(Record):
    kind: str  # such as cuda_oom; `traceback` if it is of no known kind
    text: str


class Job(Record):
    id: Name  # as the scheduler's cancel command takes it: 123, 123_4 or 123.4
    aliases: list[str] = []  # such as an array task's own number
    name: str = ""
    user: str
    state: JobState
    started: UnixSeconds | None = None  # a requeued job keeps its id, and gets a new start
    ends_by: UnixSeconds | None = None  # its time limit
    gpus: dict[str, int | None] = {}  # granted on each of its nodes; None if unknown
    shares_gpus: bool = False  # it was granted a share of a GPU, as with shard or MPS
    logs: list[str] = []  # its standard output, then its standard error if that differs
    workdir: str | None = None

    @property
    def is_over(self) -> bool:
        return self.state not in ("pending", "running", "suspended")


class RankActivity(Record):
    pid: int
    rank: int | None = None
    cpu_cores: FiniteFloat | None = None  # with its children, since the previous sample


class BaseEvent(Record):
    time: UnixSeconds
    node: Name
    stream: Name | None = None  # one life of one collector
    seq: Count | None = None  # rises within a stream, so that repeats can be dropped


class AboutRun(BaseEvent):
    run: Name
    historic: bool = False  # found on attaching; it did not happen just now


class GpuEvent(BaseEvent):
    type: Literal["gpu"] = "gpu"
    gpus: list[Gpu]


class HeartbeatEvent(BaseEvent):
    type: Literal["heartbeat"] = "heartbeat"
    interval_s: Seconds | None = None
    runs: list[str] | None = None  # every live run, if the collector knows
    unreadable: list[str] = []  # runs whose files do not answer
    sources: dict[str, Health] = {}


class JobsEvent(BaseEvent):
    """The whole queue, and the jobs that have just left it. Never sent if the scheduler fails."""

    type: Literal["jobs"] = "jobs"
    jobs: list[Job]
    only_mine: bool = False  # other users' jobs are hidden, or were not asked for
    nodes: dict[str, str | None] = {}  # each of its nodes, and why it is out of service, if it is


class RunEvent(AboutRun):
    type: Literal["run"] = "run"
    user: str | None = None
    name: str | None = None
    command: str | None = None
    started: UnixSeconds | None = None
    interactive: bool = False
    pids: list[int] = []  # the launcher, if there is one, then the ranks
    job: str | None = None
    group: str | None = None  # live parts with the same group are one run
    from_afar: bool = False  # followed through its job's files, from another machine
    logs: list[str] = []
    output_dirs: list[str] = []
    blind_spots: list[str] = []  # what cannot be seen, and how to improve that
    log_in_doubt: bool = False  # it could be another job's
    on_sigterm: OnSigterm = "unknown"
    tuning: Tuning = Tuning()


class ActivityEvent(AboutRun):
    type: Literal["activity"] = "activity"
    ranks: list[RankActivity] = []
    suspended: bool = False


class ProgressEvent(AboutRun):
    type: Literal["progress"] = "progress"
    step: Count | None = None
    total_steps: Count | None = None
    epoch: FiniteFloat | None = None
    loss: float | None = None
    bad_losses: Count | None = None  # NaN or infinite in a row; unset, each event counts as one
    within_epoch: bool = False  # the step and its total count this epoch only


class EpochEvent(AboutRun):
    type: Literal["epoch"] = "epoch"
    epoch: FiniteFloat
    seconds: Seconds | None = None
    own: bool = False  # though historic, it is certainly this run's and not an earlier one's


class OutputEvent(AboutRun):
    type: Literal["output"] = "output"
    working: bool = False  # some other count advanced, such as an evaluation's


class CheckpointEvent(AboutRun):
    type: Literal["checkpoint"] = "checkpoint"
    path: str
    step: Count | None = None
    size_bytes: Count | None = None
    complete: bool = False
    age_s: Seconds | None = None  # since it was last written to
    total_steps: Count | None = None


class DiskEvent(AboutRun):
    type: Literal["disk"] = "disk"
    path: str  # where the run saves
    free_bytes: Count | None = None


class ErrorEvent(AboutRun):
    """The first error since its last progress. It may yet carry on."""

    type: Literal["error"] = "error"
    error: RunError


class RunEndedEvent(AboutRun):
    type: Literal["run_ended"] = "run_ended"
    outcome: Outcome = "unknown"
    error: RunError | None = None
    metrics: dict[str, float] = {}


Event = (
    GpuEvent
    | HeartbeatEvent
    | JobsEvent
    | RunEvent
    | ActivityEvent
    | ProgressEvent
    | EpochEvent
    | OutputEvent
    | CheckpointEvent
    | DiskEvent
    | ErrorEvent
    | RunEndedEvent
)

_ADAPTER: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="type")])


def _without_nulls(fields: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


class BadEventError(ValueError):
    """Names the field at fault, never its value, which may be a secret."""


def parse_event(line: str | bytes) -> Event | None:
    """The event on one JSON line, or None if its type is from a later release."""
    try:
        return _ADAPTER.validate_json(line)
    except ValidationError as invalid:
        problem = invalid.errors(include_input=False)[0]
    # Null is unknown in every field, which for some means their default.
    with suppress(ValueError, RecursionError):
        return _ADAPTER.validate_json(json.dumps(json.loads(line, object_hook=_without_nulls)))
    if problem["type"] == "union_tag_invalid":
        return None
    if problem["type"] == "union_tag_not_found":
        raise BadEventError("field `type`: missing")
    field = ".".join(str(part) for part in problem["loc"][1:])
    raise BadEventError(f"field `{field}`: {problem['msg']}" if field else problem["msg"])
