"""What a chart shows, as plain values."""

from collections.abc import Sequence
from dataclasses import dataclass

from bot.cards import harmless, shorten
from bot.state import phrases
from bot.state.history import Span
from bot.state.run import Run

_LONGEST_TEXT = 120


@dataclass(frozen=True)
class Chart:
    name: str
    label: str
    about: str
    end: float
    spans: tuple[Span, ...]
    usual_steps_per_s: float | None
    checkpoints: tuple[float, ...]
    alerts: tuple[tuple[float, str], ...]  # when each fired, and its rule


def chart_of(run: Run, now: float, alerts: Sequence[tuple[float, str]]) -> Chart:
    """A copy, which the run's later life does not change."""
    step = phrases.step(run)
    if step and run.training.step is not None:
        step = f"step {step}"
    about = filter(None, (phrases.owner(run), step, phrases.place(run)))
    return Chart(
        name=_tidy(run.name),
        label=_tidy(run.label),
        about=_tidy(" · ".join(about)),
        end=run.ended_at or now,
        spans=tuple(run.history.spans()),
        usual_steps_per_s=run.training.steps.usual,
        checkpoints=tuple(save.at for save in run.training.saves if save.complete),
        alerts=tuple(sorted(alerts)),
    )


def _tidy(text: str) -> str:
    return shorten(harmless(text), _LONGEST_TEXT)
