"""The messages for a run that has ended, or has passed a rule for good."""

from collections.abc import Iterator

from bot.config import AlertSettings
from bot.rules.base import Finding
from bot.rules.failed import cause, headline
from bot.state.run import Run
from bot.text import phrases
from bot.text.cards import ENDINGS, Card, Notice, Tone
from bot.text.endings import broken_save, how_it_ended
from collectors.common.units import format_duration

_EXPLANATIONS = {
    "preempted": "Whether its job runs again depends on the scheduler's settings.",
    "signal": "It caught the signal, and stopped before its last step.",
}


def resolution_text(run: Run) -> str:
    """The text that resolves an alert which was still open when its run ended."""
    if run.outcome == "failed":
        return " ".join(["The run has failed.", *cause(run)])
    is_plain = run.ending == "cancelled" and run.stopped_by in ("gpuward", "job_cancelled")
    how = "was cancelled" if is_plain else how_it_ended(run)
    unexplained = ["gpuward could not see why."] if run.ending == "unknown" else []
    broken = () if run.stopped_by_gpuward else broken_save(run)
    return " ".join([f"The run {how}.", *unexplained, *broken])


def passed_notice(run: Run, rule: str, finding: Finding) -> Notice:
    """The notice for a `final` finding, such as a passed speed gate."""
    title = f"{phrases.whose(run)} has passed its {rule.replace('_', ' ')}"
    card = Card(title, "good", (finding.headline,), mention=(run.user,) if run.user else ())
    return Notice(f"{rule}-{run.id}-{run.started:.0f}", card, topic=rule, runs=(run.id,))


def lasted_long_enough(run: Run, settings: AlertSettings) -> bool:
    """Whether a run's ending is worth a message in the chat.

    Unless a site has set `endings_after` itself, so is that of any training whose end was seen.
    """
    if (run.ended_at or 0) - run.started >= settings.endings_after or run.restarts:
        return True
    was_seen = run.exit_code is not None or run.signal or run.requeued or run.stopped_by
    is_default = "endings_after" not in settings.model_fields_set
    return bool(is_default and was_seen and run.rhythm.started)


def ending_notice(run: Run) -> Iterator[Notice]:
    """A direct message that tells the owner how a run ended, if one is due.

    Call it only if no alert has told them. A run that gpuward cancelled gets the cancel's report.
    """
    unwatched = run.ignored or run.outsider or run.quiet
    if run.ended_at is None or unwatched or run.interactive or run.model_server:
        return
    did_something = run.rhythm.started or run.restarts or run.parts[0].before_gpus
    if run.stopped_by_gpuward or (run.ending == "unknown" and not did_something):
        return
    save, loss = run.training.last_save, run.training.loss
    facts = {
        "Step": phrases.step(run),
        "Loss": None if loss is None else f"{loss:.4g}",
        "Metrics": phrases.metrics(run),
        "Last checkpoint": save and phrases.checkpoint(save, run.ended_at),
    }
    known = tuple((name, value) for name, value in facts.items() if value)
    # Whoever pressed Ctrl-C knows already.
    mention = (run.user,) if run.user and run.stopped_by != "ctrl_c" else ()
    card = Card(*_wording(run, run.ended_at - run.started), facts=known, mention=mention)
    key = f"ended-{run.id}-{run.started:.0f}"
    yield Notice(key, card, "direct", to=run.user, topic=ENDINGS, runs=(run.id,))


def _wording(run: Run, took_s: float) -> tuple[str, Tone, tuple[str, ...]]:
    """Return the title, tone and lines of an ending's notice."""
    if run.outcome == "failed":
        return headline(run), "trouble", cause(run)
    where = f"on {phrases.hosts(run)}, after {format_duration(took_s)}"
    title = f"{phrases.whose(run)} {how_it_ended(run)} {where}"
    lines = (*_details(run), *broken_save(run))
    if run.ending == "unknown":
        title += ", and gpuward could not see why"
    return title, "good" if run.ending == "finished" and not lines else "info", lines


def _details(run: Run) -> Iterator[str]:
    """Yield what else the owner should know of an ending that is no failure."""
    stopped_short = run.training.steps_left
    if run.ending == "requeued":
        yield "Its job is back in the queue, and will start again from the top of its script."
    elif run.ending == "cancelled" and run.stopped_by in _EXPLANATIONS:
        yield _EXPLANATIONS[run.stopped_by]
    elif run.ending == "cancelled" and run.exit_code == 0 and run.stopped_by is None:
        yield "It saved and exited before its last step, as a trainer does on SIGTERM."
    elif run.exit_code == 0 and run.ending in ("finished", "unknown"):
        if stopped_short:
            yield "It has ended with exit status 0 before its last step."
        if run.error:
            yield f"Its log ends with an error: {run.error.text}"
    elif run.ending == "unknown":
        early = "It stopped before its last step. " if stopped_short else ""
        yield f"{early}Its exit status could not be read, and no log says how it ended."
