"""What every rule is, and what it returns."""

from abc import abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

from bot.cards import Audience
from bot.state.cluster import Cluster
from bot.state.node import Node
from bot.state.run import Run
from collectors.settings import Section


class Verdict(Enum):
    BREACHED = auto()
    CLEAR = auto()
    UNKNOWN = auto()  # never fires an alert, and never resolves one


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    headline: str = ""  # if clear, how it ended
    evidence: tuple[str, ...] = ()
    held_s: float | None = None  # for how long it has been so, if the rule knows
    wait_s: float | None = None  # for how long it must be, if not the rule's usual wait
    final: bool = False  # if clear: announce it, and never judge this run by this rule again
    kind: str = ""  # if it changes, the old alert is over and a new one begins
    involves: tuple[Run, ...] = ()  # other runs whose owners should hear
    explains: tuple[Run, ...] = ()  # the runs on a node for which its alert inhibits others
    news: tuple[str, ...] = ()  # each is said once in the thread, if it appears after the alert


CLEAR = Finding(Verdict.CLEAR)
UNKNOWN = Finding(Verdict.UNKNOWN)


@dataclass(frozen=True)
class Moment:
    cluster: Cluster
    now: float
    firing: bool  # whether this rule's alert about this subject is


class Rule(Section):
    """A rule's fields are its settings, under `[rules.NAME]`."""

    enabled: bool = True

    # While one of these is open on the run, or explains it, this rule starts no alert.
    inhibited_by: ClassVar[tuple[str, ...]] = ()
    audience: ClassVar[Audience] = "channel"

    @property
    def wait_s(self) -> float:
        """For how long a breach must last before it fires."""
        return 0.0


class RunRule(Rule):
    # Whether its alert shows the run's step and unsaved work, and offers to cancel it.
    about_training: ClassVar[bool] = True
    # Whether it also judges a run once as it ends, and leaves its alert standing.
    judges_endings: ClassVar[bool] = False

    @abstractmethod
    def judge(self, run: Run, at: Moment) -> Finding: ...


class ShareRule(Rule):
    """About one user's share of one node."""

    @abstractmethod
    def judge(self, share: tuple[Node, str], at: Moment) -> Finding: ...


class NodeRule(Rule):
    audience: ClassVar[Audience] = "oncall"

    @abstractmethod
    def judge(self, node: Node, at: Moment) -> Finding: ...
