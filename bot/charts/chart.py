"""The data that a chart shows, as plain values that can be pickled."""

from collections.abc import Sequence
from dataclasses import dataclass

from bot.state.history import Span
from bot.state.run import Run
from bot.text import phrases
from bot.text.cards import shorten, strip_control_chars

_MAX_TEXT_CHARS = 120
_MAX_NAME_CHARS = 20  # of a run of a sweep, so that its variant fits too


@dataclass(frozen=True)
class GpuBar:
    """One of a run's GPUs, and its latest utilisation."""

    node: str
    index: int
    util: float | None
    is_suspect: bool


@dataclass(frozen=True)
class Suspect:
    """The rank or GPU that an alert says holds up the run."""

    name: str  # as in "rank 2 on gpu7 GPU 2"
    gpus: tuple[GpuBar, ...]  # all the run's GPUs; empty if it is unknown which is the suspect's


@dataclass(frozen=True)
class Chart:
    """A snapshot of one run's history, ready to be drawn. Times are Unix seconds."""

    name: str
    label: str  # what people type to name the run
    about: str  # the subtitle: the run's owner, its step, and its GPUs or hosts
    end: float  # when the run ended, or else when the snapshot was taken
    spans: tuple[Span, ...]
    usual_steps_per_s: float | None
    checkpoints: tuple[float, ...]  # when each complete checkpoint was saved
    alerts: tuple[tuple[float, str], ...]  # when each alert fired, and its rule's name
    suspect: Suspect | None = None


def chart_of(run: Run, now: float, alerts: Sequence[tuple[float, str]]) -> Chart:
    """Copy the run's history into a `Chart`, which later changes to the run do not affect."""
    step = phrases.step(run)
    if step and run.training.step is not None:
        step = f"step {step}"
    about = filter(None, (phrases.owner(run), step, phrases.place(run)))
    return Chart(
        name=_clean_text(phrases.short_name(run, _MAX_NAME_CHARS) if run.variant else run.name),
        label=_clean_text(run.label),
        about=_clean_text(" · ".join(about)),
        end=run.ended_at or now,
        spans=tuple(run.history.spans()),
        usual_steps_per_s=run.training.steps.usual,
        checkpoints=tuple(save.at for save in run.training.saves if save.complete),
        alerts=tuple(sorted(alerts)),
    )


def _clean_text(text: str) -> str:
    return shorten(strip_control_chars(text), _MAX_TEXT_CHARS)
