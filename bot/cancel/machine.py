"""The stages of a cancel. These functions change the record, and do nothing else.

Each stage asks every node the same thing, and moves on when all have answered. Requests can be
repeated safely, so after a restart the machine simply asks again.
"""

import uuid

from bot.cancel.record import Cancel, Dispatch, Result, Stage, Target
from bot.config import CancelSettings
from collectors.requests import Answer, End, Prepare, Request, Signal, Verify

REQUEST_LIFE_S = 10.0
_POLL_S = 0.5
_SLOW_POLL_S = 2.0
_ANSWER_S = 25.0
_DYING_S = 60.0
_LAUNCHER_EXIT_S = 5.0


def start(cancel: Cancel, now: float) -> None:
    _enter(cancel, "preparing", now + _ANSWER_S)


def due_requests(cancel: Cancel, now: float) -> list[Dispatch]:
    due = [
        t for t in cancel.targets if not t.answered and now >= t.ask_at and cancel.stage != "done"
    ]
    return [Dispatch(target.node, _ask(cancel, target, now)) for target in due]


def _ask(cancel: Cancel, target: Target, now: float) -> Request:
    key = target.request = uuid.uuid4().hex
    expires = target.ask_at = now + REQUEST_LIFE_S
    if cancel.stage == "preparing":
        saving = cancel.mode == "save"
        return Prepare(
            id=key, run=target.part, cancel=cancel.id, expires=expires, for_sigterm=saving
        )
    kind = Signal if cancel.stage == "signalling" else End if cancel.stage == "ending" else Verify
    return kind(id=key, run=target.part, cancel=cancel.id, expires=expires)


def note_answer(cancel: Cancel, answer: Answer, now: float, settings: CancelSettings) -> None:
    target = next((each for each in cancel.targets if each.request == answer.id), None)
    if target is None:
        return
    target.request, target.failure = None, answer.failure
    if answer.refusal:
        _finish(cancel, "refused", answer.refusal)
    elif answer.failure:
        target.ask_at = now + _SLOW_POLL_S
    else:
        target.answered, target.status = True, answer.status or target.status
        if all(each.answered for each in cancel.targets):
            _end_round(cancel, now, settings)


def check_deadline(cancel: Cancel, now: float, settings: CancelSettings) -> None:
    """Deadlines that pass because a node does not answer. The others are checked on answers."""
    if cancel.deadline is None or now < cancel.deadline:
        return
    silent = "; ".join(
        f"{each.node}: {each.failure or 'no answer'}"
        for each in cancel.targets
        if not each.answered
    )
    unanswered = now >= cancel.deadline + _ANSWER_S
    if cancel.stage == "preparing":
        _finish(cancel, "refused", f"not every node confirmed ({silent})")
    elif cancel.stage == "signalling":
        _enter(cancel, "saving", now + settings.save_timeout)
    elif cancel.stage == "saving" and unanswered:
        _ask_person(cancel, f"its save cannot be checked ({silent})")
    elif cancel.stage == "ending" and unanswered:
        _finish(cancel, "survived", f"its end could not be confirmed ({silent})")


def stop_now(cancel: Cancel, now: float) -> bool:
    """Give up on a save. A click cannot cut short one that is still being written."""
    if cancel.stage not in ("asking", "waiting"):
        return False
    cancel.mode = "now"
    _enter(cancel, "ending", now + _DYING_S)
    return True


def call_off(cancel: Cancel) -> bool:
    if cancel.stage not in ("asking", "waiting"):
        return False
    _finish(cancel, "called_off")
    return True


def _end_round(cancel: Cancel, now: float, settings: CancelSettings) -> None:
    match cancel.stage:
        case "preparing" if cancel.mode == "save":
            cancel.signalled = True
            _enter(cancel, "signalling", now + _ANSWER_S)
        case "preparing" if cancel.mode == "next_checkpoint":
            _enter(cancel, "waiting", None)
        case "preparing":
            _enter(cancel, "ending", now + _DYING_S)
        case "signalling":
            _enter(cancel, "saving", now + settings.save_timeout)
        case "ending":
            _review_end(cancel, now)
        case _:
            _review_save(cancel, now, settings)


def _review_save(cancel: Cancel, now: float, settings: CancelSettings) -> None:
    written = "".join(status.written for status in cancel.statuses)
    grew, cancel.written = written != cancel.written, written
    newly_saved = cancel.saved is None
    newly_saved &= _note_saved(cancel)
    ranks_gone = not any(status.ranks_alive for status in cancel.statuses)
    if not any(status.processes_alive for status in cancel.statuses):
        _enter(cancel, "ending", now + _DYING_S)
    elif cancel.stage == "waiting":
        if cancel.saved or ranks_gone:
            _enter(cancel, "ending", now + _DYING_S)
        else:
            _poll_again(cancel, now + _SLOW_POLL_S)
    elif ranks_gone:
        # Its launcher is given a moment to leave by itself.
        _hold(cancel, now, min(cancel.deadline or now, now + _LAUNCHER_EXIT_S))
    elif cancel.saved and not cancel.unfinished:
        # The rest of its script may still be exporting the model.
        latest = now + settings.exit_grace
        _hold(cancel, now, latest if newly_saved else min(cancel.deadline or latest, latest))
    elif grew:
        _enter(cancel, "saving", now + settings.save_timeout, ask_at=now + _POLL_S)
    elif cancel.deadline is not None and now >= cancel.deadline:
        _ask_person(cancel, "nothing more has been written")
    else:
        _poll_again(cancel, now + (_POLL_S if cancel.stage == "saving" else _SLOW_POLL_S))


def _hold(cancel: Cancel, now: float, until: float) -> None:
    if now >= until:
        _enter(cancel, "ending", now + _DYING_S)
    else:
        _enter(cancel, "saving", until, ask_at=now + _POLL_S)


def _review_end(cancel: Cancel, now: float) -> None:
    _note_saved(cancel)
    alive = sum(status.processes_alive for status in cancel.statuses)
    if not alive and not cancel.gone:
        # The GPUs are seen to be free only at the next sample.
        cancel.gone, cancel.deadline = True, now + 2 * cancel.sample_s + 1
    if any(status.settling for status in cancel.statuses) and not cancel.saved and not alive:
        _poll_again(cancel, now + _POLL_S)
        return
    overdue = cancel.deadline is not None and now >= cancel.deadline
    if not alive and (overdue or not any(status.gpus_held for status in cancel.statuses)):
        _finish(cancel, "stopped")
    elif overdue:
        _finish(
            cancel, "survived", f"{alive} of its processes outlived SIGKILL, stuck in the kernel"
        )
    else:
        _poll_again(cancel, now + _POLL_S)


def _note_saved(cancel: Cancel) -> bool:
    """A save counts only if no node finds it incomplete."""
    found = [each.saved for each in cancel.statuses if each.saved]
    whole = [each for each in found if each.path not in cancel.unfinished]
    cancel.saved = max(whole, key=lambda each: each.step or 0, default=None)
    return cancel.saved is not None


def _ask_person(cancel: Cancel, reason: str) -> None:
    cancel.reason, cancel.times_asked = reason, cancel.times_asked + 1
    _enter(cancel, "asking", None)


def _finish(cancel: Cancel, result: Result, reason: str = "") -> None:
    cancel.result, cancel.reason = result, reason
    _enter(cancel, "done", None)


def _enter(cancel: Cancel, stage: Stage, deadline: float | None, *, ask_at: float = 0.0) -> None:
    cancel.stage, cancel.deadline = stage, deadline
    _poll_again(cancel, ask_at)


def _poll_again(cancel: Cancel, at: float) -> None:
    for target in cancel.targets:
        target.request, target.answered, target.ask_at = None, False, at
