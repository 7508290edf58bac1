"""What is said when a run ends. Only evidence makes it "finished" or "failed"."""

from collections.abc import Iterator
from dataclasses import replace

from bot.cards import Card, Notice
from bot.rules.base import Finding
from bot.rules.failed import cause
from bot.state import phrases
from bot.state.run import Run
from collectors.units import format_duration

_ENDINGS = {
    "finished": "The run has finished.",
    "cancelled": "The run was cancelled.",
    "unknown": "The run has ended.",
}


def ending(run: Run) -> str:
    """How an alert that was open on the run closes."""
    if run.outcome == "failed":
        return " ".join(["The run has failed.", *cause(run)])
    return _ENDINGS[run.outcome or "unknown"]


def last_word(run: Run, rule: str, finding: Finding) -> Notice:
    title = f"{phrases.whose(run)} has passed its {rule.replace('_', ' ')}"
    card = Card(title, "good", (finding.headline,), mention=(run.user,) if run.user else ())
    return Notice(f"{rule}-{run.id}-{run.started:.0f}", card)


def ending_notice(run: Run) -> Iterator[Notice]:
    unwatched = run.ignored or run.outsider or run.quiet
    if run.ended_at is None or unwatched or run.interactive or run.model_server:
        return
    took, nodes = format_duration(run.ended_at - run.started), phrases.hosts(run)
    save, loss = run.training.last_save, run.training.loss
    facts = {
        "Step": phrases.step(run),
        "Loss": None if loss is None else f"{loss:.4g}",
        "Metrics": phrases.metrics(run),
        "Last checkpoint": save and phrases.checkpoint(save, run.ended_at),
    }
    known = tuple((name, value) for name, value in facts.items() if value)
    mention = (run.user,) if run.user else ()
    if run.outcome == "finished":
        title = f"{phrases.whose(run)} has finished on {nodes}, after {took}"
        card = Card(title, "good", facts=known, mention=mention)
    elif run.outcome == "unknown" and run.training.steps_left and run.rhythm.advances:
        # Short of a known total, it may simply have been done.
        title = f"{phrases.whose(run)} has ended on {nodes}, after {took}"
        why = "It stopped before its last step, and its log does not say why."
        card = Card(title, lines=(why,), facts=known, mention=mention)
    else:
        return
    key = f"ended-{run.id}-{run.started:.0f}"
    if run.array:
        key = f"ended-{run.user}-array-{run.array}-{run.outcome}"
        card = replace(
            card, lines=(*card.lines, "This message shows the latest task of its array.")
        )
    yield Notice(key, card, "direct", to=run.user)
