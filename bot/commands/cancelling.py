"""`/cancel`: who may, and what is offered."""

from collections.abc import Iterator

from bot.alerts.alert import run_key
from bot.cancel.record import Mode
from bot.cards import Button, Card
from bot.commands.base import Caller, CommandError
from bot.engine import Engine
from bot.state import phrases
from bot.state.run import Run
from collectors.units import plural

LABELS: dict[Mode, str] = {
    "save": "Save and cancel",
    "next_checkpoint": "Cancel after next checkpoint",
    "now": "Cancel now",
}
_ON_SIGTERM = {
    "saves": "it saves a checkpoint",
    "saves_nothing": "it saves nothing",
    "dies": "it dies without saving",
    "unknown": "it catches the signal; whether it saves is unknown",
}


def may_control(caller: Caller, owner: str | None) -> bool:
    """A shared account has an owner only if the configuration maps it to someone."""
    return caller.admin or owner in caller.accounts


def authorise(caller: Caller, owner: str | None, title: str) -> None:
    if may_control(caller, owner):
        return
    unmapped = " Your Slack account is not mapped to a Unix account: ask an admin to add it under"
    raise CommandError(
        f"You are not allowed to do that: only the owner of {title}, {owner or 'who is unknown'}, "
        "or an admin can. Nothing was changed."
        + (f"{unmapped} `slack.users`." if not caller.accounts else "")
    )


def check_cancellable(engine: Engine, run: Run, caller: Caller) -> None:
    authorise(caller, run.user, run.title)
    if run.ended_at is not None:
        raise CommandError(f"{run.title} has already ended, so nothing was signalled.")
    for part in run.live_parts:
        if engine.cluster.nodes[part.node].source != "collector":
            raise CommandError(
                f"{part.node} has no gpuward collector, so {run.title} cannot be stopped from here."
            )


def modes(engine: Engine, run: Run) -> list[Mode]:
    """The ways of stopping that apply, the recommended one first."""
    sees_saves = any(part.output_dirs for part in run.live_parts)
    offered: list[Mode] = []
    if run.on_sigterm in ("saves", "unknown") and not run.interactive and not run.suspended:
        offered.append("save")
    if sees_saves and not run.interactive:
        # Better than a signal that may do nothing, if it is known to save now and then.
        is_safer = run.on_sigterm != "saves" and run.training.last_save is not None
        offered.insert(0 if is_safer else len(offered), "next_checkpoint")
    return ["now", *offered] if _is_stuck(engine, run) else [*offered, "now"]


def offer(engine: Engine, run: Run) -> Card:
    offered = modes(engine, run)
    ranks = sum(len(part.ranks) for part in run.live_parts)
    facts = (
        *phrases.summary(run, engine.now),
        ("Would stop", f"{plural(ranks or 1, 'rank')} and what they started, and any launcher"),
        ("On SIGTERM", _ON_SIGTERM[run.on_sigterm]),
    )
    buttons = tuple(
        Button(
            LABELS[mode],
            mode,
            run.id,
            "danger" if mode == "now" else "primary" if mode == offered[0] else None,
        )
        for mode in offered
    )
    advice = tuple(_advice(engine, run, offered))
    return Card(f"Cancel {run.title}?", lines=advice, facts=facts, buttons=buttons)


def _advice(engine: Engine, run: Run, offered: list[Mode]) -> Iterator[str]:
    if _is_stuck(engine, run):
        yield "It is not running, so it probably cannot save."
    if "save" in offered and not any(part.output_dirs for part in run.live_parts):
        yield "Its output folder is unknown, so a save could not be verified."
    if len(offered) > 1:
        yield f"Recommended: {LABELS[offered[0]]}."
    yield "Nothing stops until you choose."


def _is_stuck(engine: Engine, run: Run) -> bool:
    return run.suspended or bool(
        {"stall", "failed"} & set(engine.alerts.firing_on(run_key(run.id)))
    )


def cancellable(engine: Engine, caller: Caller) -> Card:
    """Bare `/cancel`."""
    live = (run for run in engine.cluster.runs.values() if run.ended_at is None)
    rows = [
        (run.label, run.name, phrases.owner(run), phrases.place(run), phrases.step(run) or "-")
        for run in live
        if may_control(caller, run.user)
    ]
    if not rows:
        return Card("There is no run that you may cancel", lines=("Usage: `/cancel RUN`",))
    return Card(
        "Which run? Type `/cancel RUN`", table=(("RUN", "NAME", "USER", "WHERE", "STEP"), *rows)
    )
