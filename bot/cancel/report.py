"""How a cancel reads. It never claims a save that was not verified."""

from bot.cancel.record import Cancel, Policy
from bot.cancel.ways import LABELS
from bot.cards import Button, Card, Notice, Tone
from bot.clock import time_of_day
from collectors.requests import SavedCheckpoint
from collectors.units import format_duration, plural

STOP_NOW = "stop_now"
CALL_OFF = "call_off"

Wording = tuple[str, Tone, list[str]]


def notices(cancel: Cancel) -> list[Notice]:
    """One message that is edited, and a reply when the owner must look: edits notify nobody."""
    key, card = f"cancel-{cancel.id}", report(cancel)
    by_another = cancel.overruled_by not in (None, cancel.owner) or cancel.policy
    if cancel.stage == "asking":
        name, text = f"asks-{cancel.times_asked}", "This needs your decision."
    elif cancel.stage == "done" and card.tone == "trouble" and cancel.result != "refused":
        name, text = "done", "That did not go as asked; see above."
    elif cancel.result == "stopped" and by_another:
        name, text = "done", f"It has been stopped by {cancel.overruled_by or cancel.by}."
    else:
        return [Notice(key, card)]
    nudge = Card(text, card.tone, mention=_owner(cancel))
    return [Notice(key, card), Notice(f"{key}-{name}", nudge, thread=key)]


def report(cancel: Cancel) -> Card:
    title, tone, lines = _outcome(cancel) if cancel.stage == "done" else _progress(cancel)
    buttons: tuple[Button, ...] = ()
    if cancel.can_be_overruled:
        spare = "Keep it running" if cancel.stage == "warning" else "Call it off"
        buttons = (Button(spare, CALL_OFF, cancel.id, "primary"),)
        if not (cancel.policy and cancel.policy.dry_run):
            buttons += (Button(LABELS["now"], STOP_NOW, cancel.id, "danger"),)
    facts = {"Owner": cancel.owner, "Asked by": cancel.by, "Overruled by": cancel.overruled_by}
    return Card(
        title,
        tone,
        tuple(lines),
        facts=tuple((name, value) for name, value in facts.items() if value),
        mention=() if cancel.by_owner else _owner(cancel),
        buttons=buttons,
    )


def _owner(cancel: Cancel) -> tuple[str, ...]:
    return (cancel.owner,) if cancel.owner else ()


def _progress(cancel: Cancel) -> Wording:
    if cancel.policy and cancel.stage == "warning":
        return _warning(cancel, cancel.policy)
    if cancel.stage == "asking":
        state = "has saved, but still runs" if cancel.saved else "has not saved"
        lines = [
            f"It was sent SIGTERM, but {cancel.reason}. Nothing has been killed.",
            "The cancel still completes if it exits by itself.",
        ]
        return f"{cancel.title} {state}. Cancel it anyway?", "trouble", lines + _kept(cancel)
    if cancel.mode == "now":
        return f"Stopping {cancel.title} without a save", "info", []
    if cancel.mode == "next_checkpoint":
        due = cancel.next_save_at
        when = f"That is expected at about {time_of_day(due)}." if due else "When is not known yet."
        return f"Stopping {cancel.title} after its next checkpoint", "info", [when]
    waiting = "Waiting for it to exit." if cancel.saved else "Waiting for its checkpoint."
    return f"Asking {cancel.title} to save, then stop", "info", [waiting]


def _warning(cancel: Cancel, policy: Policy) -> Wording:
    will = "would be" if policy.dry_run else "will be"
    when = f"in {format_duration(policy.grace_s)}" if policy.grace_s else "now"
    title = f"{cancel.title} {will} cancelled {when}"
    lines = [
        policy.reason,
        f"The way: {LABELS[cancel.mode]}. If the alert ends first, it is spared.",
    ]
    return f"Dry run: {title}" if policy.dry_run else title, "trouble", lines


def _outcome(cancel: Cancel) -> Wording:
    signal = (
        "It was sent SIGTERM, and may yet stop." if cancel.signalled else "Nothing was signalled."
    )
    why = [cancel.policy.reason] if cancel.policy else []
    if cancel.result == "dry_run":
        return f"Dry run: {cancel.title} would have been cancelled now", "info", [*why, signal]
    if cancel.result == "called_off":
        because = f": {cancel.reason}" if cancel.reason else ""
        return f"The cancel of {cancel.title} was called off{because}", "info", [signal]
    if cancel.result == "refused":
        return f"Could not cancel {cancel.title}: {cancel.reason}", "trouble", [signal]
    lines = [*why, *(_kept(cancel) if cancel.targets else []), *_job(cancel)]
    if cancel.result == "survived":
        return f"{cancel.title} may still be running: {cancel.reason}", "trouble", lines
    lines += [*_freed(cancel), *_script(cancel)]
    tone: Tone = "trouble" if not cancel.succeeded else "good" if cancel.saved else "info"
    if cancel.saved:
        return f"Saved and cancelled {cancel.title}", tone, lines
    if cancel.mode == "now":
        return f"Cancelled {cancel.title}{' without a save' * bool(cancel.run)}", tone, lines
    return f"{cancel.title} has stopped, but no new checkpoint could be verified", tone, lines


def _kept(cancel: Cancel) -> list[str]:
    """What is on disk, and what to do with it."""
    kept = cancel.saved or cancel.last_good
    if kept is None:
        lost = f"; {plural(cancel.step, 'step')} lost" if cancel.step else ""
        lines = [f"No complete checkpoint was found{lost * (cancel.stage == 'done')}."]
        if any(status.folder_in_doubt for status in cancel.statuses):
            lines.append("It may have one that gpuward could not tell to be its own.")
    else:
        label = "Checkpoint" if cancel.saved else "Last good checkpoint"
        lines = [f"{label}: {kept.path}{_steps(cancel, kept)}"]
        if cancel.stage == "done":
            lines.append(f"To resume: {kept.resume or 'have its script load that checkpoint.'}")
    return lines + [
        f"{path} is incomplete. Move it away before resuming, or the trainer may load it and crash."
        for path in cancel.unfinished
    ]


def _steps(cancel: Cancel, kept: SavedCheckpoint) -> str:
    if kept.step is None:
        return ""
    if cancel.step is None or cancel.stage != "done":
        return f" (step {kept.step})"
    return f" (step {kept.step}; {plural(max(0, cancel.step - kept.step), 'step')} lost)"


def _job(cancel: Cancel) -> list[str]:
    if cancel.job is None:
        return []
    if cancel.job.over:
        return [f"Job {cancel.job.id} has left the queue."]
    return [f"Job {cancel.job.id} was not ended: {cancel.job.problem}. It may still hold its GPUs."]


def _script(cancel: Cancel) -> list[str]:
    scripts = [
        f"{t.node}:{t.status.script_pid}"
        for t in cancel.targets
        if t.status and t.status.script_pid
    ]
    if cancel.job or not scripts:
        return []
    return [
        f"The script that started it ({', '.join(scripts)}) carries on, and may start it again."
    ]


def _freed(cancel: Cancel) -> list[str]:
    held = {each.status.gpus_held for each in cancel.targets if each.has_processes and each.status}
    if True in held:
        return [
            "Its processes are gone, but the driver still lists them. Try: fuser -v /dev/nvidia*"
        ]
    free = "." if None in held else " and its GPU memory is free."
    return [f"Its processes are gone{free}"] * bool(held)
