"""The state of a run, and of the parts and ranks that it consists of."""

import re
from dataclasses import dataclass, field
from typing import Literal

from bot.state.activity import ActivityStats
from bot.state.gpu_time import Tally
from bot.state.history import History
from bot.state.load import GpuUse
from bot.state.run_summary import RunSummary
from bot.state.training import Training
from collectors.events import OnSigterm, Outcome

Ending = Literal["finished", "failed", "killed", "cancelled", "requeued", "unknown"]

_MAX_NARROW_PARTS = 16


@dataclass(slots=True)
class Rank:
    """One worker process of a run."""

    pid: int
    number: int | None = None  # its rank in the distributed job, if known
    cpu_cores: float | None = None  # smoothed over a few samples


@dataclass(slots=True)
class Failure:
    """An error from a run's log or from its scheduler."""

    kind: str
    text: str
    at_s: float  # on the run's watched clock
    advances: int  # the run's progress count at the time; later progress cancels the error


@dataclass(slots=True)
class Part:
    """What one collector or publisher reports of a run."""

    node: str
    id: str
    pids: list[int] = field(default_factory=list)
    ranks: list[Rank] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)
    output_dirs: list[str] = field(default_factory=list)
    blind_spots: list[str] = field(default_factory=list)  # what the collector cannot see
    on_sigterm: OnSigterm = "unknown"  # what the processes would do on SIGTERM
    from_afar: bool = False  # file-only: followed through its job's files, from another machine
    suspended: bool = False
    unreadable: bool = False  # reads of its files are hanging
    off_gpus_since_s: float | None = None  # when it left its GPUs, on its node's watched clock
    outcome: Outcome | None = None  # None while the part is live
    depends_on: list[str] = field(default_factory=list)  # parts whose end would end this one too
    helper_cores: float | None = None  # the CPU of its processes other than ranks, smoothed
    waiting_in: str | None = None  # what it waits for a person in, such as "pdb"
    before_gpus: bool = False  # its job holds GPUs, but none of its processes has used one yet
    bare_terminal: bool = False  # its output goes only to a terminal that cannot be read
    has_collector: bool = False  # a collector on its node sees its processes
    # Once it has ended: the kernel's verdict on it, and the error that it failed of.
    exit_code: int | None = None
    signal: str | None = None
    error: Failure | None = None


class _Unstored:
    """Gives a run an attribute that is no field, and so is neither stored nor compared."""

    __slots__ = ("_summary",)
    _summary: RunSummary

    def _keep(self, summary: RunSummary) -> RunSummary:
        self._summary = summary
        return summary


@dataclass(slots=True)
class Run(_Unstored):
    """One training, over any number of processes and nodes."""

    id: str
    started: float
    user: str | None = None
    name: str = "run"
    command: str = ""
    job: str | None = None
    job_nodes: list[str] = field(default_factory=list)  # where a file-only run's job runs
    group: str | None = None  # the rendezvous that its parts share
    interactive: bool = False
    model_server: bool = False
    ignored: bool = False  # by `runs.ignore_users` or `runs.ignore_commands`
    outsider: bool = False  # its owner is not in `runs.only_users`
    # The owner sets the next five through GPUWARD_ variables.
    quiet: bool = False  # suppresses alerts about its training
    stall_after_s: float | None = None
    keep_under_s: float | None = None  # the speed gate keeps a run whose epochs are shorter
    cancel_over_s: float | None = None  # the speed gate cancels a run whose epochs are longer
    auto_cancel: list[str] = field(default_factory=list)  # rules allowed to cancel the run
    log_in_doubt: bool = False  # its log could be another job's
    spared: list[str] = field(default_factory=list)  # rules whose policy has already tried once
    settled: list[str] = field(default_factory=list)  # rules no longer evaluated for this run
    parts: list[Part] = field(default_factory=list)
    reporter: str | None = None  # the part whose progress counts, as "NODE/PART_ID"
    gpus: dict[str, GpuUse] = field(default_factory=dict)  # by node and UUID
    rhythm: ActivityStats = field(default_factory=ActivityStats)  # activity timers and norms
    training: Training = field(default_factory=Training)
    history: History = field(default_factory=History)
    idle_s: float = 0.0  # how long it has held GPUs without using them, even while suspended
    free_bytes: int | None = None  # free disk space where it saves checkpoints
    last_error: Failure | None = None
    ended_at: float | None = None
    outcome: Outcome | None = None
    concluded: bool = False  # its outcome is final: no answer from the scheduler is awaited
    metrics: dict[str, float] = field(default_factory=dict)  # reported when it ended
    # The kernel's verdict on the process whose end explains the run's. Both are None if unknown.
    exit_code: int | None = None
    signal: str | None = None  # such as SIGSEGV
    requeued: bool = False  # its scheduler has put its job back in the queue
    # What cancelled it, if known: gpuward, restart, ctrl_c, job_cancelled, preempted or signal.
    stopped_by: str | None = None
    # Its job's start and count of restarts, as first seen. A requeue changes both.
    job_started: float | None = None
    job_restarts: int | None = None
    # When each Xid was last reported by a GPU that the run had to itself, on its watched clock.
    xids_s: dict[int, float] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    restarts: int = 0  # how many times gpuward had restarted this training before this run
    restarts_without_save: int = 0  # how many of those, in a row, followed no new checkpoint
    resumed_step: int | None = None  # that of the checkpoint from which gpuward restarted it
    auto_restart: list[str] = field(default_factory=list)  # rules allowed to restart the run
    restart_tried: bool = False  # a policy has already tried to restart it
    last_gpus: list[str] = field(default_factory=list)  # its GPUs' keys, noted when it leaves one
    workdir: str | None = None  # its working folder, if its collector reports one
    variant: str = ""  # what tells it from its owner's other runs of this name: "lr=3e-4 seed=2"
    # On Kubernetes: the kinds of its pods' failures that were reported, and when a new one showed.
    told_of_pods: list[str] = field(default_factory=list)
    pod_failed_at: float | None = None
    has_gpu_share: bool = False  # a queue has shown that its job was granted a share of a GPU

    @property
    def summary(self) -> RunSummary:
        """Its parts and GPUs by node, and their totals. Replacing either rebuilds it."""
        parts, gpus = self.parts, self.gpus
        try:
            known = self._summary
        except AttributeError:
            pass
        else:
            is_same = known.parts is parts and known.gpus is gpus
            if is_same and known.part_count == len(parts) and known.gpu_count == len(gpus):
                return known
        return self._keep(RunSummary(parts, gpus))

    @property
    def is_wide(self) -> bool:
        """Whether it has too many parts for work on all of them to be done at each one's events."""
        return len(self.parts) > _MAX_NARROW_PARTS

    @property
    def ending(self) -> Ending | None:
        """How the run ended, in more detail than `outcome`. None while it is live."""
        if self.outcome == "failed":
            return "killed" if self.signal else "failed"
        return "requeued" if self.outcome and self.requeued else self.outcome

    @property
    def before_gpus(self) -> bool:
        """Whether the run is a job that holds GPUs, none of whose processes has used one yet."""
        return self.parts[0].before_gpus

    @property
    def bare_terminal(self) -> bool:
        """Whether all of the run's output goes to terminals that cannot be read."""
        return self.parts[0].bare_terminal and not self.summary.flags.has_output

    @property
    def error(self) -> Failure | None:
        """The run's last error, unless the run has made progress since."""
        error = self.last_error
        if error and error.kind == "signal" and self.outcome == "cancelled":
            return None  # that signal was the cancel
        return error if error and error.advances == self.rhythm.advances else None

    @property
    def ended_early(self) -> bool:
        """Whether the run has ended although nobody wanted it to, so that it may be restarted."""
        has_vanished = self.outcome == "unknown" and not self.training.reached_total
        return self.outcome == "failed" or self.stopped_by == "restart" or has_vanished

    @property
    def stopped_by_gpuward(self) -> bool:
        return self.stopped_by in ("gpuward", "restart")

    @property
    def live_parts(self) -> list[Part]:
        return [part for part in self.parts if part.outcome is None]

    @property
    def nodes(self) -> list[str]:
        """The nodes that report on the run."""
        return list(dict.fromkeys(part.node for part in self.parts))

    @property
    def hosts(self) -> list[str]:
        """The nodes where the run executes. For a file-only run, these differ from `nodes`."""
        local = [part.node for part in self.parts if not part.from_afar]
        return list(dict.fromkeys([*local, *self.job_nodes])) or self.nodes

    @property
    def label(self) -> str:
        """What people type to name the run: its job id, or else its address."""
        return self.job or self.address

    @property
    def address(self) -> str:
        """The run's `NODE:PID`, or else its id. Unlike a label, no two runs in a job share it."""
        first = self.parts[0]
        return f"{first.node}:{first.pids[0]}" if first.pids else self.id

    @property
    def array(self) -> str | None:
        """The id of the array job that the run is a task of, if any."""
        task = re.fullmatch(r"(\d+)[_.]\d+", self.job or "")
        return task[1] if task else None

    @property
    def display_name(self) -> str:
        """The name, with what tells the run from the others of its sweep."""
        return with_variant(self.name, self.variant)

    @property
    def title(self) -> str:
        return with_label(self.display_name, self.label)

    @property
    def plain_title(self) -> str:
        """The title without the variant. It stays the same when other runs join the sweep."""
        return with_label(self.name, self.label)

    @property
    def suspended(self) -> bool:
        return self.summary.flags.suspended > 0

    @property
    def on_sigterm(self) -> OnSigterm:
        """What SIGTERM would do to the run: the worst of its parts, as a save needs every rank."""
        effects = {part.on_sigterm for part in self.live_parts}
        worst_first: tuple[OnSigterm, ...] = ("dies", "saves_nothing", "unknown", "saves")
        return next((effect for effect in worst_first if effect in effects), "unknown")

    @property
    def own_work(self) -> bool:
        """Whether a GPU that the run shares with no other run is working."""
        return self.summary.own_work

    @property
    def waiting_in(self) -> str | None:
        """What the run waits for a person in, such as "pdb". None if its GPUs go on working."""
        summary = self.summary
        return None if summary.own_work and not self.rhythm.wait else summary.waiting_in

    @property
    def helpers_are_busy(self) -> bool:
        """Whether processes other than the ranks, such as rollout workers, are using the CPU."""
        return self.summary.flags.helpers_are_busy > 0

    @property
    def cpu_is_busy(self) -> bool:
        """Whether a rank on an idle GPU is using the CPU.

        Ranks on other GPUs do not count, because spinning in a collective also uses a core.
        """
        return self.summary.flags.cpu_is_busy > 0

    def live_parts_on(self, node: str) -> list[Part]:
        return [part for part in self.summary.on(node).parts if part.outcome is None]

    def note_loads(self, node: str | None = None) -> None:
        """Update the run's activity from the loads of its GPUs, on one node or else on all."""
        if node:
            self.summary.note_gpus(node)
        else:
            self._keep(RunSummary(self.parts, self.gpus))
        self.note_summary()

    def note_summary(self) -> None:
        """Update the run's activity from its summary."""
        summary = self.summary
        self.rhythm.note_load(summary.load, own_work=summary.own_work)
        self.rhythm.note_wait(summary.wait)

    def note_history(self, time: float) -> None:
        """Add the current step, loss and mean GPU readings to the run's history."""
        if self.is_wide and abs(time - self.history.origin - self.history.noted_s) < 1:
            return  # as its parts end one after another, each is the first for one sample
        utils, powers, mem_utils = [], [], []
        for use in self.gpus.values():
            if use.load is None:
                continue
            if use.util is not None:
                utils.append(use.util)
            if use.power_w is not None:
                powers.append(use.power_w)
            if use.mem_util is not None:
                mem_utils.append(use.mem_util)
        self.history.note(
            time,
            step=self.training.step,
            loss=self.training.loss,
            util=sum(utils) / len(utils) if utils else None,
            power_w=sum(powers) / len(powers) if powers else None,
            mem_util=sum(mem_utils) / len(mem_utils) if mem_utils else None,
        )

    def ranks_on(self, use: GpuUse) -> list[Rank]:
        """Return the run's ranks that use this GPU."""
        return self.summary.on(use.node).ranks_on(use)


def with_variant(name: str, variant: str) -> str:
    """Return a run's name, followed by its variant if it has one."""
    return f"{name} {variant}" if variant else name


def with_label(name: str, label: str) -> str:
    """Return "NAME (LABEL)", or only the name of a Kubernetes workload, which is its label."""
    is_same = name == label or (name.endswith("…") and label.startswith(name[:-1]))
    return label if is_same and "/" in label else f"{name} ({label})"
