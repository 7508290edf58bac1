"""Detects runs that train several times: once for each fold, stage, seed or trial.

Each such training is called a round. The last step of one round is not the end of the run.
"""

import re
from dataclasses import dataclass

# `fold 2/5`, `stage #2` or `trial 3 of 20`, but not the path `out/fold2/model.pt`.
_KINDS = re.compile("fold|split|stage|phase|trial|round|cycle|run|seed|repeat|task|experiment")
_ROUND = re.compile(
    rf"(?<![\w/.-])(?:k-?)?({_KINDS.pattern})"
    r"[ #:=\[]{0,3}(\d{1,6}+)(?: ?(?:/|of|out of) ?(\d{1,6}+))?(?!\w|\.\d)"
)
# `stage 2` implies an earlier stage, but the number in `run 7` or `seed 42` may be only a name.
_NUMBERED_IN_ORDER = ("fold", "stage", "phase")
# The round is over or trains nothing: `fold 2 finished`, `stage 2/2: evaluation`.
_NOT_A_START = re.compile(
    r"\b(?:finish|done|complete|ended|result|best|sav|export|eval|test|valid|infer|predict)"
)
# A result after the round's number, which shows that it is over: `fold 2/5: accuracy 0.91`.
_RESULT = re.compile(r"(?:loss|acc|score|auc|f1|error|mse|mae|value)\w{0,20}\W{1,3}\d|^\W*\d+\.\d")


@dataclass(frozen=True)
class _Round:
    """The numbers seen so far for one kind of round, such as folds."""

    first: int
    highest: int
    total: int | None

    @property
    def has_next(self) -> bool:
        """Whether the log is counting through the rounds and has not reached the last."""
        # A job that was given only fold 2 of 5 does not count upwards, and has no next fold.
        counting = self.highest > self.first
        begun = self.highest + 1 if self.first == 0 else self.highest
        return counting and begun < (self.total or 0)


def names_a_round(line: str) -> bool:
    """Return whether `Rounds.take` has anything to read in the line."""
    return bool(_ROUND.search(line[:300].lower()))


class Rounds:
    """The rounds that one log has mentioned.

    Attributes are replaced and never changed in place, so a shallow copy is independent.
    """

    def __init__(self) -> None:
        self._known: dict[str, _Round] = {}  # by kind: `fold`, `stage` and so on
        self._announced = False

    @property
    def more_to_come(self) -> bool:
        """Whether a further round was announced, or is implied by a total as in `Fold 2/5`."""
        return self._announced or any(each.has_next for each in self._known.values())

    def clear_announcement(self) -> None:
        """Clear the announcement, because the round has taken a step or was declared over."""
        self._announced = False

    def take(self, line: str, *, trained: bool) -> None:
        """Read one line. `trained` means that the log showed progress before this line."""
        lower = line[:300].lower()
        if not _KINDS.search(lower):  # much faster to search for
            return
        for match in _ROUND.finditer(lower):
            name, number, total = match[1], int(match[2]), int(match[3] or 0) or None
            old = self._known.get(name)
            if old and number <= old.highest:
                continue  # an earlier round is mentioned again, as in a final list of results
            self._known = self._known | {name: _Round(old.first if old else number, number, total)}
            later = old is not None or (
                number > 1 and (total is not None or name in _NUMBERED_IN_ORDER)
            )
            starts = not (_NOT_A_START.search(lower) or _RESULT.search(lower[match.end() :]))
            self._announced |= trained and later and starts
