"""The base classes of rules, the traits that a rule can declare, and the finding it returns."""

from abc import abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

from bot.state.cluster import Cluster
from bot.state.node import Node
from bot.state.run import Run
from bot.text.cards import Audience, Button
from collectors.common.settings import Section


class Verdict(Enum):
    """Whether a rule's condition holds for a subject."""

    BREACHED = auto()
    CLEAR = auto()
    UNKNOWN = auto()  # data is missing: this neither fires an alert nor resolves one


@dataclass(frozen=True)
class Finding:
    """The result of evaluating one rule for one subject."""

    verdict: Verdict
    # If breached, the alert's title. If clear, the text with which an open alert is resolved.
    headline: str = ""
    evidence: tuple[str, ...] = ()
    # How long the breach has lasted. If None, the lifecycle counts from the first breach it saw.
    held_s: float | None = None
    # How long the breach must last before the alert fires. If None, the rule's `wait_s` applies.
    wait_s: float | None = None
    # With a clear verdict: announce that the run has passed, and stop evaluating the rule for it.
    final: bool = False
    # Tells apart breaches of one rule. A new kind resolves the open alert and starts another.
    kind: str = ""
    # Other runs whose owners are mentioned in the alert.
    involves: tuple[Run, ...] = ()
    # For a node's alert: the runs that it affects. It inhibits their own alerts.
    explains: tuple[Run, ...] = ()
    # Facts that may appear after the alert has fired. Each new one is posted once in its thread.
    news: tuple[str, ...] = ()
    # Buttons for the alert's message, after those that every alert has.
    buttons: tuple[Button, ...] = ()
    # Replaces the rule's `audience`. A breach with another audience must be of another `kind`.
    audience: Audience | None = None
    # The items of `news` that call whoever is on call again, if they come well after the alert.
    urgent_news: tuple[str, ...] = ()


CLEAR = Finding(Verdict.CLEAR)
UNKNOWN = Finding(Verdict.UNKNOWN)


@dataclass(frozen=True)
class EvalContext:
    """What a rule may read besides its subject."""

    cluster: Cluster
    now: float
    firing: bool  # whether this rule is already firing for this subject


class Rule(Section):
    """The base of all rules. Subclass `RunRule`, `NodeRule` or `ShareRule`.

    A rule's fields are its settings, under `[rules.NAME]`. Its class attributes are its traits.
    They tell the rest of the bot how to treat its alerts, so no other module needs its name.
    """

    enabled: bool = True

    # Rules that take precedence. This rule starts no alert while one of them has an alert open on
    # the same subject, or on a node whose alert `explains` the run.
    inhibited_by: ClassVar[tuple[str, ...]] = ()
    audience: ClassVar[Audience] = "channel"
    # The title of a storm of its alerts, with `{}` for their number. Default: "N NAME alerts".
    storm_title: ClassVar[str | None] = None
    can_snooze: ClassVar[bool] = True

    # These traits apply to a `RunRule`:
    # A chart of the run is posted in the alert's thread.
    has_chart: ClassVar[bool] = False
    # When the alert fires, the stacks of the run's ranks are compared to find a stuck one.
    compares_ranks: ClassVar[bool] = False
    # While the alert fires the run is not training, so it has no ETA and probably cannot save.
    means_halted: ClassVar[bool] = False
    # A cancel by policy saves the run first. Leave it false if the run cannot save after a breach,
    # or has nothing worth saving.
    save_before_cancel: ClassVar[bool] = False
    # Its alert has a Restart button, and a policy may name the rule to have the run restarted.
    offers_restart: ClassVar[bool] = False
    # The rule is also evaluated once when the run ends, and the end does not resolve its alert.
    judges_endings: ClassVar[bool] = False
    # Its alerts ask "Was this right?", and their events are kept. See `RunRule.shows_signs`.
    asks_feedback: ClassVar[bool] = False
    # Even for a healthy run, `judge` looks at each of its nodes. A wide run is therefore evaluated
    # a few times a poll, and not after every node's events.
    reads_every_node: ClassVar[bool] = False

    # This trait applies to a `NodeRule`: the line that `/gpus` shows while the alert fires, with
    # `{}` for the node's name.
    overview_note: ClassVar[str | None] = None

    @property
    def wait_s(self) -> float:
        """How long a breach must last before the alert fires."""
        return 0.0

    @classmethod
    def owner_wants_cancel(cls, run: Run) -> bool:
        """Whether the owner's settings imply a cancel on a breach, without naming this rule."""
        return False


class RunRule(Rule):
    """A rule that is evaluated for each run."""

    # The alert concerns the training itself. It shows the run's step and unsaved work, offers to
    # cancel the run, can be named in a cancel policy, and is silenced by GPUWARD_QUIET.
    about_training: ClassVar[bool] = True

    @abstractmethod
    def judge(self, run: Run, at: EvalContext) -> Finding:
        """Evaluate the rule. It must not change the run or the cluster."""

    def accept_as_normal(self, run: Run) -> str:
        """Adjust the run so that the current breach stops, and return a sentence that says how.

        A rule that overrides this gets a "This is normal" button. The engine calls it on a click.
        """
        raise NotImplementedError

    def shows_signs(self, run: Run) -> bool:
        """Whether the run shows the first signs of a breach, however far it is from the limit.

        With `asks_feedback`, events are kept from then on, and otherwise only from the alert on.
        It is called for every run at every poll, so it must be quick for a healthy one.
        """
        return False


class ShareRule(Rule):
    """A rule that is evaluated for each user on each node that a scheduler manages."""

    @abstractmethod
    def judge(self, share: tuple[Node, str], at: EvalContext) -> Finding:
        """Evaluate the rule for a node and a user's name. It must not change the cluster."""


class NodeRule(Rule):
    """A rule that is evaluated for each node. Its alerts go to whoever is on call."""

    audience: ClassVar[Audience] = "oncall"

    @abstractmethod
    def judge(self, node: Node, at: EvalContext) -> Finding:
        """Evaluate the rule. It must not change the node or the cluster."""
