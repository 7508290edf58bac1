"""The report of a period's GPU time, as plain values."""

from dataclasses import dataclass, field

from bot.accounting.ended_run import EndedRun
from bot.state.gpu_time import Mix, add_to
from bot.store.archive.alerts import FeedbackTally, NodeTrouble, Waits


@dataclass
class Amount:
    """GPU-seconds by use, and what they cost. A model without a price adds no cost."""

    gpu_s: Mix = field(default_factory=dict)
    cost: Mix = field(default_factory=dict)

    @property
    def whole_s(self) -> float:
        return sum(self.gpu_s.values())

    @property
    def whole_cost(self) -> float:
        return sum(self.cost.values())

    def add(self, mix: Mix, factor: float, price_per_s: float | None) -> None:
        add_to(self.gpu_s, mix, factor)
        if price_per_s is not None:
            add_to(self.cost, mix, factor * price_per_s)


@dataclass
class Incident:
    """The time that one run has spent hung, and the work that it has lost, within the period."""

    run: str
    run_started: float
    title: str
    user: str | None
    last_at: float = 0.0
    amount: Amount = field(default_factory=Amount)
    ending: EndedRun | None = None  # None while the run goes on


@dataclass(frozen=True)
class Report:
    """What every GPU did in a period. `users` and `nodes` each add up to `total`."""

    seconds: float  # the period that was asked for
    since: float  # where it starts: at a whole hour, or for a long period a whole day
    until: float
    total: Amount
    users: dict[str, Amount]  # the key "" holds the time that was nobody's
    nodes: dict[str, Amount]
    hours: dict[float, Mix]  # GPU-seconds, by the start of each hour that has any
    incidents: list[Incident]  # the costliest first
    failing_nodes: list[NodeTrouble]  # the worst first
    waits: Waits
    currency: str | None  # None if no GPU in the period has a price
    unpriced: list[str]  # the models that costs leave out
    problem: str | None = None  # why the latest time may be missing
    feedback: list[FeedbackTally] = field(default_factory=list)  # for each rule that has asked
