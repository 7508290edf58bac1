"""A run: one training, however many processes and nodes it has."""

import re
from dataclasses import dataclass, field

from bot.state.history import History
from bot.state.load import GpuUse
from bot.state.rhythm import Rhythm
from bot.state.training import Training
from collectors.events import OnSigterm, Outcome

_BUSY_CORES = 0.5


@dataclass(slots=True)
class Rank:
    pid: int
    number: int | None = None
    cpu_cores: float | None = None  # smoothed over a few samples


@dataclass(slots=True)
class Failure:
    kind: str
    text: str
    at_s: float  # on the run's watched clock
    advances: int  # the run's count at the time; any progress since makes this nothing


@dataclass(slots=True)
class Part:
    """What one collector reports of the run."""

    node: str
    id: str
    pids: list[int] = field(default_factory=list)
    ranks: list[Rank] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)
    output_dirs: list[str] = field(default_factory=list)
    blind_spots: list[str] = field(default_factory=list)
    on_sigterm: OnSigterm = "unknown"
    from_afar: bool = False  # followed through its job's files, from another machine
    suspended: bool = False
    unreadable: bool = False
    off_gpus_since_s: float | None = None  # on its node's watched clock
    outcome: Outcome | None = None


@dataclass(slots=True)
class Run:
    id: str
    started: float
    user: str | None = None
    name: str = "run"
    command: str = ""
    job: str | None = None
    job_nodes: list[str] = field(default_factory=list)  # where one followed from afar really is
    group: str | None = None
    interactive: bool = False
    model_server: bool = False
    ignored: bool = False
    outsider: bool = False  # not one of the users whom this site's alerts are for
    quiet: bool = False
    stall_after_s: float | None = None
    keep_under_s: float | None = None
    cancel_over_s: float | None = None
    auto_cancel: list[str] = field(default_factory=list)  # the rules that its owner named
    log_in_doubt: bool = False
    spared: list[str] = field(default_factory=list)  # rules whose policy has had its one attempt
    settled: list[str] = field(default_factory=list)  # rules that have had their last word on it
    parts: list[Part] = field(default_factory=list)
    reporter: str | None = None  # the part whose progress counts
    gpus: dict[str, GpuUse] = field(default_factory=dict)  # by node and UUID
    rhythm: Rhythm = field(default_factory=Rhythm)
    training: Training = field(default_factory=Training)
    history: History = field(default_factory=History)
    idle_s: float = 0.0  # for which it has held GPUs and not used them, suspended or not
    free_bytes: int | None = None  # where it saves
    last_error: Failure | None = None
    ended_at: float | None = None
    outcome: Outcome | None = None
    concluded: bool = False  # its outcome is final, and has been told
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def error(self) -> Failure | None:
        """An error that it has not carried on from."""
        error = self.last_error
        return error if error and error.advances == self.rhythm.advances else None

    @property
    def live_parts(self) -> list[Part]:
        return [part for part in self.parts if part.outcome is None]

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(part.node for part in self.parts))

    @property
    def hosts(self) -> list[str]:
        """Where it runs. `nodes` are those that report on it."""
        near = [part.node for part in self.parts if not part.from_afar]
        return list(dict.fromkeys([*near, *self.job_nodes])) or self.nodes

    @property
    def label(self) -> str:
        """What people type to name it."""
        return self.job or self.address

    @property
    def address(self) -> str:
        """Unlike its label, which trainings in one job share, this is its own."""
        first = self.parts[0]
        return f"{first.node}:{first.pids[0]}" if first.pids else self.id

    @property
    def array(self) -> str | None:
        """The array job that it is a task of."""
        task = re.fullmatch(r"(\d+)[_.]\d+", self.job or "")
        return task[1] if task else None

    @property
    def title(self) -> str:
        return f"{self.name} ({self.label})"

    @property
    def suspended(self) -> bool:
        return any(part.suspended for part in self.live_parts)

    @property
    def on_sigterm(self) -> OnSigterm:
        """The worst of its parts: a save needs every rank."""
        effects = {part.on_sigterm for part in self.live_parts}
        worst_first: tuple[OnSigterm, ...] = ("dies", "saves_nothing", "unknown", "saves")
        return next((effect for effect in worst_first if effect in effects), "unknown")

    @property
    def own_work(self) -> bool:
        """Whether the work seen on its GPUs can only be its own."""
        return any(use.load in ("work", "pinned") and not use.shared for use in self.gpus.values())

    @property
    def cpu_is_busy(self) -> bool:
        """A rank that spins in a collective burns a core too, so only those on idle GPUs count."""
        idle = (use for use in self.gpus.values() if use.load == "idle")
        return any((r.cpu_cores or 0) >= _BUSY_CORES for use in idle for r in self.ranks_on(use))

    def note_history(self, time: float) -> None:
        known = [use for use in self.gpus.values() if use.load]
        utils = [use.util for use in known if use.util is not None]
        powers = [use.power_w for use in known if use.power_w is not None]
        self.history.note(
            time,
            step=self.training.step,
            loss=self.training.loss,
            util=sum(utils) / len(utils) if utils else None,
            power_w=sum(powers) / len(powers) if powers else None,
        )

    def ranks_on(self, use: GpuUse) -> list[Rank]:
        here = (rank for part in self.parts if part.node == use.node for rank in part.ranks)
        return [rank for rank in here if rank.pid in use.pids]
