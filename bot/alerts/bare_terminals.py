"""Tells each owner, once, that gpuward cannot read a run that prints only to a plain terminal."""

from collections.abc import Iterator

from bot.alerts.board import Board
from bot.state.run import Run
from bot.text import phrases
from bot.text.cards import Card, Notice

_MIN_AGE_S = 30.0  # a shorter run is a quick trial, which its owner is watching
_MAX_REMEMBERED = 10_000
_LINES = (
    "It prints only to a terminal, so its steps, loss and error messages cannot be seen. Its GPUs"
    " and checkpoints are still watched, and you will hear when it ends.",
    "To have them read, start your runs in tmux or screen, or add `2>&1 | tee train.log` to the"
    " command.",
    "You get this message only once.",
)


def bare_terminal_notice(run: Run, board: Board, now: float) -> Iterator[Board | Notice]:
    """Yield the notice for the run's owner, if it is due, and the board that records it."""
    if not run.bare_terminal or run.user is None or now - run.started < _MIN_AGE_S:
        return
    if run.ignored or run.outsider or run.quiet or run.interactive or run.model_server:
        return
    if run.user in board.told_of_terminal:
        return
    board.told_of_terminal[:] = [*board.told_of_terminal, run.user][-_MAX_REMEMBERED:]
    yield board
    title = f"gpuward cannot read the output of {phrases.whose(run)} on {phrases.hosts(run)}"
    yield Notice(f"bare-terminal-{run.user}", Card(title, lines=_LINES), "direct", to=run.user)
