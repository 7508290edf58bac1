"""Finds the mutes that cover an alert, without trying each one for each alert of a storm."""

from bot.alerts.alert import Alert
from bot.alerts.board import Board, Mute


class MuteIndex:
    """The board's mutes by their targets. It follows changes to the board."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._indexed: list[Mute] = []
        self._by_target: dict[str, list[Mute]] = {}

    def is_muted(self, alert: Alert, now: float) -> bool:
        if self._indexed != self._board.mutes:
            self._indexed, self._by_target = list(self._board.mutes), {}
            for mute in self._indexed:
                self._by_target.setdefault(mute.target, []).append(mute)
        if not self._indexed:
            return False
        targets = (alert.rule, alert.identity, alert.subject.run or "", *alert.subject.nodes)
        mutes = (mute for target in targets for mute in self._by_target.get(target, ()))
        return any(mute.until > now and mute.covers(alert) for mute in mutes)
