"""The wording of a restart's message at each stage. It says "resumed" only if that is verified."""

from bot.cancel import report as cancel_report
from bot.cancel.record import Cancel, Policy
from bot.cancel.report import CALL_OFF, STOP_NOW, Wording
from bot.cancel.restart.machine import describe_checkpoint, restart_of
from bot.cancel.restart.planning import LABELS
from bot.text import phrases
from bot.text.cards import Button, Card, Notice
from collectors.common.units import format_duration, plural


def notices(cancel: Cancel) -> list[Notice]:
    """The restart's message, plus a reply if the owner must look, since an edit notifies nobody."""
    restart = restart_of(cancel)
    if not restart.announced or (cancel.policy and not restart.warned and cancel.stage != "done"):
        return []
    key, card = f"cancel-{cancel.id}", report(cancel)
    if cancel.stage == "asking":
        name, text = f"asks-{cancel.times_asked}", "This needs your decision."
    elif cancel.stage != "done" and cancel.overdue:
        name, text = f"overdue-{cancel.stage}", "This restart is still waiting; see above for why."
    elif cancel.stage == "done" and (cancel.result in ("stopped", "survived") or restart.warned):
        name, text = "done", f"{card.title}."
    else:
        return [Notice(key, card)]
    is_news = cancel.result not in ("called_off", "dry_run") and restart.outcome != "stopped_again"
    reply = Card(text, card.tone, mention=(cancel.owner,) if cancel.owner and is_news else ())
    posts = [Notice(key, card), Notice(f"{key}-{name}", reply, thread=key)]
    if restart.outcome and restart.alert_thread:
        posts.append(Notice(f"{key}-alert", Card(text, card.tone), thread=restart.alert_thread))
    return posts


def report(cancel: Cancel) -> Card:
    """The restart's current state, with the buttons that still apply."""
    wording = _outcome(cancel) if cancel.stage == "done" else _progress(cancel)
    return cancel_report.message_card(cancel, wording, _buttons(cancel))


def _buttons(cancel: Cancel) -> tuple[Button, ...]:
    if not cancel.can_be_overruled:
        return ()
    call_off = Button("Call it off", CALL_OFF, cancel.id, "primary")
    if cancel.policy and cancel.policy.dry_run:
        return (call_off,)
    label = "Start it anyway" if cancel.stage == "freeing" else LABELS["now"]
    return call_off, Button(label, STOP_NOW, cancel.id, "danger")


def _progress(cancel: Cancel) -> Wording:
    restart, title = restart_of(cancel), f"Restarting {cancel.title}"
    match cancel.stage:
        case "warning" if cancel.policy:
            return _warning(cancel, cancel.policy)
        case "checking":
            return title, "info", ["Checking that it can be started again."]
        case "asking":
            state = "has saved, but still runs" if cancel.saved else "has not saved"
            lines = [f"It was sent SIGTERM, but {cancel.reason}. Nothing has been killed."]
            lines += cancel_report.checkpoint_lines(cancel)
            return f"{cancel.title} {state}. Restart it anyway?", "trouble", lines
        case "waiting" if not cancel.freezing:
            lines = [
                f"It may be overwriting {cancel.overwriting or 'its only checkpoint'} now, and "
                "will be stopped as soon as that write has ended.",
                f"“{LABELS['now']}” stops it at once, and may destroy that checkpoint.",
            ]
        case "signalling" | "saving" if cancel.saved is None:
            lines = ["Waiting for it to save a checkpoint."]
        case "freeing":
            lines = ["It is stopped, and will start once its GPUs are free."]
        case "starting" | "releasing":
            lines = ["It is stopped, and is being started."]
        case "verifying":
            lines = [f"{_started(cancel)} Waiting for its first steps.", *_details(cancel)]
        case _:
            lines = ["Stopping it."]
    if restart.obstacle and (cancel.overdue or cancel.stage in ("freeing", "verifying")):
        lines.insert(1, f"It is waiting because {restart.obstacle}.")
    return title, "trouble" if cancel.overdue else "info", lines


def _warning(cancel: Cancel, policy: Policy) -> Wording:
    restart = restart_of(cancel)
    will = "would be" if policy.dry_run else "will be"
    when = f"in {format_duration(policy.grace_s)}" if policy.grace_s else "now"
    title = f"{cancel.title} {will} restarted {when}"
    lines = [policy.reason, f"It will continue from {restart.checkpoint}."]
    if restart.ended_at is None:
        lines.append("If the alert resolves first, the run is left alone.")
    if restart.without_save > 1:
        lines.append(f"This is restart {restart.without_save} in a row with no new checkpoint.")
    return f"Dry run: {title}" if policy.dry_run else title, "trouble", lines


def _outcome(cancel: Cancel) -> Wording:
    why = [cancel.policy.reason] if cancel.policy else []
    untouched = "It was sent SIGTERM, and may yet stop." if cancel.signalled else ""
    untouched = untouched or "Nothing was stopped or started."
    match cancel.result:
        case "dry_run":
            return (
                f"Dry run: {cancel.title} would have been restarted now",
                "info",
                [*why, untouched],
            )
        case "called_off":
            because = f": {cancel.reason}" if cancel.reason else ""
            return f"The restart of {cancel.title} was called off{because}", "info", [untouched]
        case "refused":
            state = [f"Why: {_sentence(cancel.reason)}"]
            if not any(each.status for each in cancel.targets):
                state.append(untouched)
            return f"{cancel.title} was not restarted", "trouble", state
        case "survived":
            lines = [_sentence(cancel.reason), *_held_job(cancel)]
            return f"{cancel.title} may still be running, and was not restarted", "trouble", lines
    title, tone, lines = _after_stop(cancel)
    return title, tone, [*lines, *_details(cancel)]


def _after_stop(cancel: Cancel) -> Wording:
    restart, name = restart_of(cancel), cancel.title
    match restart.outcome:
        case "resumed" if restart.relaunch and restart.relaunch.has_ended:
            return f"{name} resumed, but has ended since", "trouble", [_started(cancel)]
        case "unclear" if restart.relaunch and restart.relaunch.has_ended:
            return f"{name} was started again, but has ended since", "trouble", [_started(cancel)]
        case "stopped_again":
            return f"{name} was started again, and then stopped", "info", [_started(cancel)]
        case "resumed":
            step = "" if restart.step is None else f", and is at step {restart.step}"
            return f"{name} has resumed{step}", "good", [_started(cancel), *_lost(cancel)]
        case "unclear":
            check = "Neither its log nor its saves prove that it did, so check that yourself."
            title = f"{name} is training again, but may not have loaded its checkpoint"
            return title, "trouble", [_started(cancel), check]
        case "from_start":
            seen = "" if restart.step is None else f" It was at step {restart.step}."
            fix = "Check that its script loads a checkpoint when it is given the resume options."
            title = f"{name} began from the start instead of resuming, so it is being stopped"
            if cancel.job is None:
                title = f"{name} began from the start instead of resuming, and has been stopped"
            return title, "trouble", [f"{_started(cancel)}{seen}", fix]
        case "exited":
            title = f"{name} was started again, but has ended already"
            return title, "trouble", [*filter(None, [cancel.reason]), _started(cancel)]
        case "unverified":
            title = f"{name} was started again, but has not been seen to train"
            return title, "trouble", [_sentence(cancel.reason), _started(cancel)]
    lines = [f"Why: {_sentence(cancel.reason)}", *_held_job(cancel)]
    if cancel.starter and cancel.starter.failure and restart.started_at and not restart.relaunch:
        title = f"{name} is stopped, and gpuward could not confirm that it has started again"
    else:
        title = f"{name} is stopped, and was not started again"
    if restart.checkpoint:
        lines.append(f"Its checkpoint: {cancel.saved.path if cancel.saved else restart.checkpoint}")
    return title, "trouble", lines


def _started(cancel: Cancel) -> str:
    """A sentence on what was started, and from which checkpoint."""
    restart = restart_of(cancel)
    if (relaunch := restart.relaunch) is None or cancel.starter is None:
        return ""
    source = describe_checkpoint(relaunch.checkpoint)
    if cancel.job:
        avoiding = f", avoiding {phrases.listed(restart.avoid)}," if restart.avoid else ""
        return f"Job {cancel.job.id} was requeued{avoiding} to continue from {source}."
    return f"It was started as {cancel.starter.node}:{relaunch.pid}, to continue from {source}."


def _lost(cancel: Cancel) -> list[str]:
    relaunch = restart_of(cancel).relaunch
    lines = []
    if cancel.signalled and cancel.saved is None:
        lines.append("It was asked to save first, but no new checkpoint could be verified.")
    saved_step = relaunch.checkpoint.step if relaunch and cancel.saved is None else None
    if saved_step is not None and (lost := (cancel.step or 0) - saved_step) > 0:
        lines.append(f"It repeats at least {plural(lost, 'step')}.")
    return lines


def _details(cancel: Cancel) -> list[str]:
    """Lines on the files that the restart has moved or made."""
    restart = restart_of(cancel)
    if (relaunch := restart.relaunch) is None:
        return restart.notes
    lines = [
        f"{path} was incomplete, and has been moved to {moved}."
        for path, moved in relaunch.put_aside.items()
    ]
    if relaunch.log:
        lines.append(f"Its output goes to {relaunch.log}.")
    if relaunch.spare_copy and restart.outcome not in (None, "resumed"):
        lines.append(f"Its checkpoint is also kept at {relaunch.spare_copy}.")
    return [*lines, *relaunch.notes, *restart.notes]


def _held_job(cancel: Cancel) -> list[str]:
    if cancel.job is None:
        return []
    return [f"If job {cancel.job.id} is still held in the queue, release it or cancel it."]


def _sentence(clause: str) -> str:
    return clause if clause.endswith(".") else f"{clause}."
