"""Runs that train several times over: once for each fold, stage, seed or trial."""

import re
from dataclasses import dataclass

_ROUND = re.compile(
    r"(?<![\w/.-])(?:k-?)?(fold|split|stage|phase|trial|round|cycle|run|seed|repeat|task|experiment)"
    r"[ #:=\[]{0,3}(\d{1,6}+)(?: ?(?:/|of|out of) ?(\d{1,6}+))?(?!\w|\.\d)"
)
_IN_ORDER = ("fold", "stage", "phase")  # the number of a run or a seed may be only its name
# The line tells of a round that is over, or of one that trains nothing.
_NO_START = re.compile(
    r"\b(?:finish|done|complete|ended|result|best|sav|export|eval|test|valid|infer|predict)"
)
_RESULT = re.compile(r"(?:loss|acc|score|auc|f1|error|mse|mae|value)\w{0,20}\W{1,3}\d|^\W*\d+\.\d")


@dataclass(frozen=True)
class _Round:
    first: int
    highest: int
    total: int | None

    @property
    def has_sequel(self) -> bool:
        # A job that is given fold 2 of 5 alone has none.
        counting = self.highest > self.first
        return counting and self.highest + (self.first == 0) < (self.total or 0)


class Rounds:
    """Attributes are replaced and never changed in place, so a shallow copy is independent."""

    def __init__(self) -> None:
        self._known: dict[str, _Round] = {}
        self._announced = False

    @property
    def more_to_come(self) -> bool:
        return self._announced or any(each.has_sequel for each in self._known.values())

    def settle(self) -> None:
        """The round that was announced has taken a step, or has been declared over."""
        self._announced = False

    def take(self, line: str, *, trained: bool) -> None:
        """`trained`: the log has shown progress before this line."""
        lower = line[:300].lower()
        for match in _ROUND.finditer(lower):
            name, number, total = match[1], int(match[2]), int(match[3] or 0) or None
            old = self._known.get(name)
            if old and number <= old.highest:
                continue  # as when results are listed at the end
            self._known = self._known | {name: _Round(old.first if old else number, number, total)}
            later = old is not None or (number > 1 and (total is not None or name in _IN_ORDER))
            starts = not (_NO_START.search(lower) or _RESULT.search(lower[match.end() :]))
            self._announced |= trained and later and starts
