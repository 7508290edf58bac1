"""How a cancel reads. It never claims a save that was not verified."""

from bot.cancel.record import Cancel
from bot.cards import Button, Card, Notice, Tone
from collectors.requests import SavedCheckpoint
from collectors.units import plural

STOP_NOW = "stop_now"
CALL_OFF = "call_off"


def notices(cancel: Cancel) -> list[Notice]:
    """One message that is edited, and a reply when a person must look: edits notify nobody."""
    key, card = f"cancel-{cancel.id}", report(cancel)
    if cancel.stage == "asking":
        name = f"asks-{cancel.times_asked}"
    elif cancel.stage == "done" and cancel.signalled and card.tone == "trouble":
        name = "failed"
    else:
        return [Notice(key, card)]
    text = "This needs your decision." if cancel.stage == "asking" else "The save did not work."
    nudge = Card(text, "trouble", mention=_owner(cancel))
    return [Notice(key, card), Notice(f"{key}-{name}", nudge, thread=key)]


def report(cancel: Cancel) -> Card:
    title, tone, lines = _outcome(cancel) if cancel.stage == "done" else _progress(cancel)
    buttons: tuple[Button, ...] = ()
    if cancel.stage in ("asking", "waiting"):
        buttons = (
            Button("Call it off", CALL_OFF, cancel.id),
            Button("Cancel now", STOP_NOW, cancel.id, "danger"),
        )
    return Card(
        title,
        tone,
        tuple(lines),
        facts=(("Owner", cancel.owner or "unknown"), ("Asked by", cancel.by)),
        mention=() if cancel.by_owner else _owner(cancel),
        buttons=buttons,
    )


def _owner(cancel: Cancel) -> tuple[str, ...]:
    return (cancel.owner,) if cancel.owner else ()


def _progress(cancel: Cancel) -> tuple[str, Tone, list[str]]:
    if cancel.stage == "asking":
        lines = [
            f"It was sent SIGTERM and still runs, but {cancel.reason}. Nothing has been killed.",
            "It will still be stopped if the save completes.",
        ]
        return f"{cancel.title} has not saved. Cancel it anyway?", "trouble", lines + _kept(cancel)
    if cancel.mode == "now":
        return f"Stopping {cancel.title} without a save", "info", []
    if cancel.mode == "next_checkpoint":
        return f"Stopping {cancel.title} after its next checkpoint", "info", []
    waiting = "Waiting for it to exit." if cancel.saved else "Waiting for its checkpoint."
    return f"Asking {cancel.title} to save, then stop", "info", [waiting]


def _outcome(cancel: Cancel) -> tuple[str, Tone, list[str]]:
    signal = (
        "It was sent SIGTERM, and may yet stop." if cancel.signalled else "Nothing was signalled."
    )
    if cancel.result == "called_off":
        return f"The cancel of {cancel.title} was called off", "info", [signal]
    if cancel.result == "refused":
        return f"Could not cancel {cancel.title}: {cancel.reason}", "trouble", [signal]
    lines = _kept(cancel)
    if cancel.result == "survived":
        return f"{cancel.title} may still be running: {cancel.reason}", "trouble", lines
    lines.append(_freed(cancel))
    if cancel.saved:
        return f"Saved and cancelled {cancel.title}", "good", lines
    if cancel.mode == "now":
        return f"Cancelled {cancel.title} without a save", "info", lines
    return f"{cancel.title} has stopped, but no new checkpoint could be verified", "trouble", lines


def _kept(cancel: Cancel) -> list[str]:
    """What is on disk, and what to do with it."""
    kept = cancel.saved or cancel.last_good
    if kept is None:
        lines = ["No complete checkpoint was found."]
    else:
        label = "Checkpoint" if cancel.saved else "Last good checkpoint"
        lines = [f"{label}: {kept.path}{_steps(cancel, kept)}"]
        if cancel.stage == "done" and kept.resume:
            lines.append(f"To resume: {kept.resume}")
    return lines + [
        f"{path} is incomplete. Move it away before resuming, or the trainer may load it and crash."
        for path in cancel.unfinished
    ]


def _steps(cancel: Cancel, kept: SavedCheckpoint) -> str:
    if kept.step is None:
        return ""
    if cancel.step is None:
        return f" (step {kept.step})"
    return f" (step {kept.step}; {plural(max(0, cancel.step - kept.step), 'step')} lost)"


def _freed(cancel: Cancel) -> str:
    held = {status.gpus_held for status in cancel.statuses}
    if True in held:
        return "Its processes are gone, but the driver still lists them. Try: fuser -v /dev/nvidia*"
    return "Its processes are gone" + ("." if None in held else " and its GPU memory is free.")
