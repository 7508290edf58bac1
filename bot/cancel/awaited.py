"""Finds the cancel and the target that an answer is for, without a search."""

from bot.cancel.record import Cancel, Target


class AwaitedAnswers:
    """The requests that cancels have sent, and that have not been answered."""

    def __init__(self) -> None:
        self._cancels: dict[str, Cancel] = {}  # by the id of a request
        self._targets: dict[str, dict[str, Target]] = {}  # by the id of a cancel, then of a request

    def note(self, cancel: Cancel) -> None:
        """Record which requests the cancel awaits now, in place of those that it awaited before."""
        for request in self._targets.pop(cancel.id, ()):
            del self._cancels[request]
        if targets := {each.request: each for each in cancel.asked if each.request}:
            self._targets[cancel.id] = targets
            self._cancels |= dict.fromkeys(targets, cancel)

    def take(self, request: str) -> tuple[Cancel, Target] | None:
        """Stop awaiting a request, and return whose it was. None if it was not awaited."""
        if (cancel := self._cancels.pop(request, None)) is None:
            return None
        return cancel, self._targets[cancel.id].pop(request)

    def count(self, cancel: Cancel) -> int:
        return len(self._targets.get(cancel.id, ()))
