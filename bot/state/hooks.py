"""The moments at which the state tells the accountant that something is about to change."""

from collections.abc import Callable
from dataclasses import dataclass

from bot.state.node import Node
from bot.state.run import Part, Run


def _nothing(*_: object) -> None:
    pass


@dataclass
class Hooks:
    """Callbacks, which do nothing until they are set. A float is the event's time."""

    before_sample: Callable[[Node, float], None] = _nothing
    before_part_ends: Callable[[Run, Part, float], None] = _nothing
    # An ended run is forgotten before its outcome is final, because another has taken its id.
    ending_skipped: Callable[[Run], None] = _nothing
