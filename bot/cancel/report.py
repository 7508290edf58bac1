"""The wording of a cancel's message at each stage. It never claims a save that was not verified."""

from bot.cancel.planning import LABELS
from bot.cancel.record import Cancel, Policy
from bot.clock import time_of_day
from bot.text import phrases
from bot.text.cards import Button, Card, Notice, Tone
from collectors.common.units import format_duration, plural
from collectors.requests import SavedCheckpoint

STOP_NOW = "stop_now"
CALL_OFF = "call_off"
OVERWRITE_WARNING = (
    "It overwrites its only checkpoint, which a kill during a save would destroy. "
    f"“{LABELS['now']}” first waits for any save that is under way."
)

_MAX_DOUBTS_SHOWN = 3
_MAX_PATHS_SHOWN = 5

Wording = tuple[str, Tone, list[str]]  # a card's title, tone and lines


def notices(cancel: Cancel) -> list[Notice]:
    """The cancel's message, plus a reply if the owner must look, since an edit notifies nobody."""
    key, card = f"cancel-{cancel.id}", report(cancel)
    by_another = cancel.overruled_by not in (None, cancel.owner) or cancel.policy
    if cancel.stage == "asking":
        name, text = f"asks-{cancel.times_asked}", "This needs your decision."
    elif cancel.stage == "waiting" and cancel.overdue:
        name, text = f"overdue-{cancel.mode}", "This cancel is still waiting; see above for why."
    elif cancel.stage == "done" and card.tone == "trouble" and cancel.result != "refused":
        name, text = "done", "That did not go as asked; see above."
    elif cancel.result == "stopped" and by_another:
        name, text = "done", f"It has been stopped by {cancel.overruled_by or cancel.by}."
    else:
        return [Notice(key, card)]
    nudge = Card(text, card.tone, mention=_owner(cancel))
    return [Notice(key, card), Notice(f"{key}-{name}", nudge, thread=key)]


def report(cancel: Cancel) -> Card:
    """The cancel's current state, with the buttons that still apply."""
    wording = _outcome(cancel) if cancel.stage == "done" else _progress(cancel)
    buttons: tuple[Button, ...] = ()
    if cancel.can_be_overruled:
        spare = "Keep it running" if cancel.stage == "warning" else "Call it off"
        buttons = (Button(spare, CALL_OFF, cancel.id, "primary"),)
        if cancel.overdue and cancel.mode == "next_checkpoint" and cancel.can_save and cancel.run:
            buttons += (Button(LABELS["save"], "save", cancel.run),)
        if not (cancel.policy and cancel.policy.dry_run):
            buttons += (Button(LABELS["now"], STOP_NOW, cancel.id, "danger"),)
    return message_card(cancel, wording, buttons)


def message_card(cancel: Cancel, wording: Wording, buttons: tuple[Button, ...]) -> Card:
    """The card of a cancel or a restart, which adds whose run it is and who asked."""
    title, tone, lines = wording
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
        lines += [*checkpoint_lines(cancel), *_overwrite_warning(cancel)]
        return f"{cancel.title} {state}. Cancel it anyway?", "trouble", lines
    if cancel.stage == "waiting" and cancel.mode != "next_checkpoint" and not cancel.freezing:
        lines = [
            f"It may be overwriting {cancel.overwriting or 'its only checkpoint'} now. It will be "
            "stopped as soon as that write has ended.",
            f"“{LABELS['now']}” stops it at once, and may destroy that checkpoint.",
        ]
        return f"Waiting to stop {cancel.title}", "trouble" if cancel.overdue else "info", lines
    if cancel.mode == "now":
        return f"Stopping {cancel.title} without a save", "info", []
    if cancel.mode == "next_checkpoint" and cancel.overdue:
        return f"Still waiting for a checkpoint of {cancel.title}", "trouble", _overdue(cancel)
    if cancel.mode == "next_checkpoint":
        due = cancel.next_save_at
        when = f"That is expected at about {time_of_day(due)}." if due else "When is not known yet."
        return (
            f"Stopping {cancel.title} after its next checkpoint",
            "info",
            [when, *_overwrite_warning(cancel)],
        )
    waiting = "Waiting for it to exit." if cancel.saved else "Waiting for its checkpoint."
    return f"Asking {cancel.title} to save, then stop", "info", [waiting]


def _overdue(cancel: Cancel) -> list[str]:
    """Why a wait for the next checkpoint has not ended, and what else the owner can do."""
    lines = []
    if cancel.save_gap_s:
        lines.append(f"It usually saves every {format_duration(cancel.save_gap_s)}.")
    if cancel.saved:
        lines.append(
            f"It has saved {cancel.saved.path}, but its next save has each time begun before it "
            "could be stopped. A kill would leave that save incomplete."
        )
    silent = [f"{each.node}: {each.failure}." for each in cancel.targets if each.failure]
    lines += silent[:_MAX_DOUBTS_SHOWN] or _doubts(cancel)
    if (more := len(silent) - _MAX_DOUBTS_SHOWN) > 0:
        lines.append(f"Requests fail on {plural(more, 'more node')} too.")
    if not silent and not cancel.doubts and not cancel.saved:
        lines.append(
            "Nothing that looks like a checkpoint has appeared. If it saves outside its working "
            "folder, start it with GPUWARD_OUTPUT_DIR set."
        )
    lines.append("Nothing has been stopped. It keeps waiting unless you choose another way.")
    return lines + _overwrite_warning(cancel)


def _doubts(cancel: Cancel) -> list[str]:
    doubts = cancel.doubts[-_MAX_DOUBTS_SHOWN:]
    return [f"{doubt.path} appeared, but does not count: {doubt.reason}." for doubt in doubts]


def _overwrite_warning(cancel: Cancel) -> list[str]:
    return [OVERWRITE_WARNING] if cancel.overwrites else []


def _warning(cancel: Cancel, policy: Policy) -> Wording:
    will = "would be" if policy.dry_run else "will be"
    when = f"in {format_duration(policy.grace_s)}" if policy.grace_s else "now"
    title = f"{cancel.title} {will} cancelled {when}"
    lines = [
        policy.reason,
        f"Method: {LABELS[cancel.mode]}. If the alert resolves first, the run is not cancelled.",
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
    lines = [*why, *(checkpoint_lines(cancel) if cancel.targets else []), *_job(cancel)]
    if cancel.result == "survived":
        return f"{cancel.title} may still be running: {cancel.reason}", "trouble", lines
    lines += [*_freed(cancel), *_script(cancel)]
    tone: Tone = "trouble" if not cancel.succeeded else "good" if cancel.saved else "info"
    if cancel.saved:
        return f"Saved and cancelled {cancel.title}", tone, lines
    if cancel.mode == "now":
        unsaved = " without a save" if cancel.run else ""
        return f"Cancelled {cancel.title}{unsaved}", tone, lines
    return f"{cancel.title} has stopped, but no new checkpoint could be verified", tone, lines


def checkpoint_lines(cancel: Cancel) -> list[str]:
    """Lines on which checkpoint is on disk, how to resume from it, and which are incomplete."""
    kept = cancel.saved or cancel.last_good
    if kept is None:
        lost = ""
        if cancel.step and cancel.stage == "done":
            lost = f"; at least {plural(cancel.step, 'step')} lost"
        lines = [f"No complete checkpoint was found{lost}."]
        if any(status.folder_in_doubt for status in cancel.statuses):
            lines.append("It may have one that gpuward could not tell to be its own.")
    else:
        label = "Checkpoint" if cancel.saved else "Last good checkpoint"
        lines = [f"{label}: {kept.path}{_steps(cancel, kept)}"]
        if cancel.stage == "done":
            lines.append(f"To resume: {kept.resume or 'have its script load that checkpoint.'}")
    if not cancel.saved:
        lines += _doubts(cancel)
    unfinished = cancel.unfinished
    lines += [
        f"{path} is incomplete. Move it away before resuming, or the trainer may load it and crash."
        for path in unfinished[:_MAX_PATHS_SHOWN]
    ]
    if (more := len(unfinished) - _MAX_PATHS_SHOWN) > 0:
        lines.append(f"The same goes for {plural(more, 'more checkpoint')}.")
    return lines


def _steps(cancel: Cancel, kept: SavedCheckpoint) -> str:
    if kept.step is None:
        return ""
    if cancel.step is None or cancel.stage != "done":
        return f" (step {kept.step})"
    lost = cancel.step - kept.step
    if cancel.saved and cancel.writer == "nobody":  # it saved and exited, so its log is complete
        return f" (step {kept.step}; {plural(max(0, lost), 'step')} lost)"
    # A log may be buffered, or may report only some steps, so it gives only a lower bound.
    if lost > 0:
        return f" (step {kept.step}; at least {plural(lost, 'step')} lost)"
    return f" (step {kept.step}; its log shows no later step, but may be behind)"


def _job(cancel: Cancel) -> list[str]:
    if cancel.job is None:
        return []
    if cancel.job.over:
        return [cancel.job.note or f"Job {cancel.job.id} has left the queue."]
    return [f"Job {cancel.job.id} was not ended: {cancel.job.problem}. It may still hold its GPUs."]


def _script(cancel: Cancel) -> list[str]:
    scripts = [
        f"{t.node}:{t.status.script_pid}"
        for t in cancel.targets
        if t.status and t.status.script_pid
    ]
    if cancel.job or not scripts:
        return []
    named = phrases.listed(scripts)
    return [f"The script that started it ({named}) carries on, and may start it again."]


def _freed(cancel: Cancel) -> list[str]:
    held = {each.status.gpus_held for each in cancel.targets if each.has_processes and each.status}
    if True in held:
        nodes = dict.fromkeys(t.node for t in cancel.targets if t.status and t.status.gpus_held)
        where = f" on {phrases.listed(nodes)}" if len(cancel.targets) > 1 else ""
        advice = "Try: fuser -v /dev/nvidia*"
        return [f"Its processes are gone, but the driver still lists them{where}. {advice}"]
    if not held:
        return []
    if None in held:
        return ["Its processes are gone."]
    return ["Its processes are gone and its GPU memory is free."]
