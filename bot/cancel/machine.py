"""The stages of a cancel. These functions change the record, and do nothing else.

Each stage asks every node the same thing, and moves on when all have answered. Requests can be
repeated safely, so after a restart the machine simply asks again.
"""

import uuid
from collections.abc import Callable

from bot.cancel.record import Cancel, Dispatch, JobEnding, Result, Stage, Target
from collectors.requests import Answer, End, EndJob, Prepare, Request, Signal, Verify

REQUEST_LIFE_S = 10.0
_POLL_S = 0.5
_SLOW_POLL_S = 2.0
_ANSWER_S = 25.0
_DYING_S = 60.0
_LAUNCHER_EXIT_S = 5.0
_TOGETHER_S = 0.25
# An ordinary save may land just before the one that the signal brings. A third means it trains on.
_SAVES_OF_A_DEAF_RUN = 3
_RANKS_MAY_EXIT = ("signalling", "saving", "asking", "killing")

OthersDirs = Callable[[Target], list[str]]


def start(cancel: Cancel, now: float) -> None:
    cancel.asked_at = now
    if cancel.targets:
        _enter(cancel, "preparing", now + _ANSWER_S)
    else:
        _enter(cancel, "ending_job", now + _DYING_S)


def due_requests(cancel: Cancel, now: float, others_dirs: OthersDirs) -> list[Dispatch]:
    due = [target for target in cancel.asked if not target.answered and now >= target.ask_at]
    return [Dispatch(target.node, _ask(cancel, target, now, others_dirs)) for target in due]


def parting_requests(cancel: Cancel, left: Stage, now: float) -> list[Dispatch]:
    """They free the job's script from a cancel that has just finished. None is awaited."""
    paused = cancel.targets if cancel.job and left in _RANKS_MAY_EXIT else []
    return [Dispatch(each.node, _ask(cancel, each, now, lambda _: [])) for each in paused]


def _ask(cancel: Cancel, target: Target, now: float, others_dirs: OthersDirs) -> Request:
    target.request, target.ask_at = uuid.uuid4().hex, now + REQUEST_LIFE_S
    head = {"id": target.request, "run": target.part, "expires": target.ask_at}
    if cancel.job and cancel.stage == "ending_job":
        job = {"job": cancel.job.id, "user": cancel.owner, "asked_s_ago": now - cancel.asked_at}
        how = {"pending": cancel.job.pending, "abruptly": cancel.job.abruptly}
        return EndJob.model_validate(head | job | how)
    pause = cancel.job is not None and cancel.stage in _RANKS_MAY_EXIT
    head |= {"cancel": cancel.id, "pause_script": pause, "others_dirs": others_dirs(target)}
    match cancel.stage:
        case "preparing":
            return Prepare.model_validate(head | {"for_sigterm": cancel.mode == "save"})
        case "signalling":
            return Signal.model_validate(
                head | {"delay_s": _TOGETHER_S * (len(cancel.targets) > 1)}
            )
        case "killing" | "ending":
            return End.model_validate(head)
    return Verify.model_validate(head)


def note_answer(cancel: Cancel, answer: Answer, now: float, save_timeout_s: float) -> None:
    target = next((each for each in cancel.asked if each.request == answer.id), None)
    if target is None:
        return
    target.request, target.failure = None, answer.failure
    if answer.failure:
        target.ask_at = now + _SLOW_POLL_S
    elif cancel.job and cancel.stage == "ending_job":
        _review_job(cancel, cancel.job, answer, now)
    elif answer.refusal:
        finish(cancel, "refused", answer.refusal)
    else:
        target.answered, target.status = True, answer.status or target.status
        if all(each.answered for each in cancel.targets):
            _end_round(cancel, now, save_timeout_s)


def check_deadline(cancel: Cancel, now: float, save_timeout_s: float) -> None:
    """Deadlines that pass because a node does not answer. The others are checked on answers."""
    if cancel.deadline is None or now < cancel.deadline:
        return
    waiting = (each for each in cancel.asked if not each.answered)
    silent = "; ".join(f"{each.node}: {each.failure or 'no answer'}" for each in waiting)
    unanswered = now >= cancel.deadline + _ANSWER_S
    if cancel.stage == "preparing":
        finish(cancel, "refused", f"not every node confirmed ({silent})")
    elif cancel.stage == "signalling":
        _enter(cancel, "saving", now + save_timeout_s)
    elif cancel.stage == "saving" and unanswered:
        _ask_person(cancel, f"its save cannot be checked ({silent})")
    elif cancel.stage == "killing":
        _enter(cancel, "ending_job", now + _DYING_S)  # the scheduler may reach what we cannot
    elif cancel.job and cancel.stage == "ending_job":
        _leave_job(cancel, cancel.job, cancel.job.target.failure or "it is still running", now)
    elif cancel.stage == "ending" and unanswered:
        finish(cancel, "survived", f"its end could not be confirmed ({silent})")


def resume(cancel: Cancel, now: float) -> None:
    """After a restart, whatever was in flight is lost, and no node was late for that."""
    if cancel.stage not in ("preparing", "warning") and cancel.deadline is not None:
        cancel.deadline = max(cancel.deadline, now + _ANSWER_S)
    _poll_again(cancel, 0)


def stop_now(cancel: Cancel, now: float) -> None:
    cancel.mode = cancel.mode if cancel.saved else "now"
    if cancel.stage == "warning":
        start(cancel, now)
    else:
        _stop(cancel, now)


def finish(cancel: Cancel, result: Result, reason: str = "") -> None:
    cancel.result, cancel.reason = result, reason
    _enter(cancel, "done", None)


def _end_round(cancel: Cancel, now: float, save_timeout_s: float) -> None:
    match cancel.stage:
        case "preparing" if cancel.mode == "save":
            cancel.signalled = True
            _enter(cancel, "signalling", now + _ANSWER_S)
        case "preparing" if cancel.mode == "next_checkpoint":
            _enter(cancel, "waiting", None)
        case "preparing":
            _stop(cancel, now)
        case "signalling":
            _enter(cancel, "saving", now + save_timeout_s)
        case "killing":
            _enter(cancel, "ending_job", now + _DYING_S)
        case "ending":
            _review_end(cancel, now)
        case "waiting":
            _review_wait(cancel, now)
        case _:
            _review_save(cancel, now, save_timeout_s)


def _review_wait(cancel: Cancel, now: float) -> None:
    grew = _note_growth(cancel)
    _note_saved(cancel)
    near = [each.status for each in cancel.targets if each.has_processes and each.status]
    # One save may be several files, such as best.pt and then last.pt, so it must be seen to rest.
    resting = not grew or cancel.saves_seen >= _SAVES_OF_A_DEAF_RUN
    if cancel.saved and resting and not any(status.growing for status in cancel.statuses):
        _stop(cancel, now)
    elif near and not any(status.processes_alive for status in near):
        finish(cancel, "called_off", "it ended by itself first")
    else:
        _poll_again(cancel, now + _SLOW_POLL_S / 2)


def _review_save(cancel: Cancel, now: float, save_timeout_s: float) -> None:
    grew = _note_growth(cancel)
    _note_saved(cancel)
    _note_writer(cancel, grew=grew)
    if cancel.writer == "nobody":
        # Its launcher is given a moment to leave by itself.
        until = min(cancel.deadline or now, now + _LAUNCHER_EXIT_S)
        if now < until and any(status.processes_alive for status in cancel.statuses):
            _enter(cancel, "saving", until, ask_at=now + _POLL_S)
        else:
            _stop(cancel, now)
    elif cancel.saves_seen >= _SAVES_OF_A_DEAF_RUN and cancel.stage == "saving":
        _ask_person(cancel, "it keeps on training")
    elif grew and cancel.saves_seen < _SAVES_OF_A_DEAF_RUN:
        _enter(cancel, "saving", now + save_timeout_s, ask_at=now + _POLL_S)
    elif cancel.deadline is not None and now >= cancel.deadline:
        _ask_person(cancel, "nothing more has been written")
    else:
        _poll_again(cancel, now + (_POLL_S if cancel.stage == "saving" else _SLOW_POLL_S))


def _stop(cancel: Cancel, now: float) -> None:
    if cancel.job:
        _enter(cancel, "killing", now + _ANSWER_S)
    else:
        _enter(cancel, "ending", now + _DYING_S)


def _review_job(cancel: Cancel, job: JobEnding, answer: Answer, now: float) -> None:
    """An exit status of 0 does not prove a cancel, so the job's state is read back."""
    job.over = bool(answer.job_over)
    if job.over or answer.refusal:
        _leave_job(cancel, job, answer.refusal, now)
    else:
        _poll_again(cancel, now + _SLOW_POLL_S / 2)


def _leave_job(cancel: Cancel, job: JobEnding, problem: str | None, now: float) -> None:
    job.problem = problem
    if problem and not any(each.has_processes for each in cancel.targets):
        finish(cancel, "refused", problem)
    elif cancel.targets:
        _enter(cancel, "ending", now + _DYING_S)
    else:
        finish(cancel, "stopped")


def _review_end(cancel: Cancel, now: float) -> None:
    _note_saved(cancel)
    alive = sum(status.processes_alive for status in cancel.statuses)
    if not alive and not cancel.gone:
        # The GPUs are seen to be free only at the next sample.
        cancel.gone, cancel.deadline = True, now + 2 * cancel.sample_s + 1
    overdue = cancel.deadline is not None and now >= cancel.deadline
    settling = not cancel.saved and any(status.settling for status in cancel.statuses)
    held = any(status.gpus_held for status in cancel.statuses)
    if alive and overdue:
        finish(
            cancel, "survived", f"{alive} of its processes outlived SIGKILL, stuck in the kernel"
        )
    elif alive or settling or (held and not overdue):
        _poll_again(cancel, now + _POLL_S)
    else:
        finish(cancel, "stopped")


def _note_growth(cancel: Cancel) -> bool:
    before, cancel.written = cancel.written, "".join(each.written for each in cancel.statuses)
    return cancel.written != before


def _note_writer(cancel: Cancel, *, grew: bool) -> None:
    """The parent of its ranks, or their child, may write the save after they have gone."""
    statuses = cancel.statuses
    may_write = any(x.processes_alive for x in statuses) and any(x.growing for x in statuses)
    if any(status.ranks_alive for status in statuses):
        cancel.writer = "ranks"
    elif may_write and (cancel.writer == "helper" or (grew and cancel.writer == "nobody")):
        cancel.writer = "helper"
    else:
        cancel.writer = "nobody"


def _note_saved(cancel: Cancel) -> None:
    """A save counts only if no node finds it incomplete."""
    found = [each.saved for each in cancel.statuses if each.saved]
    whole = [each for each in found if each.path not in cancel.unfinished]
    before, cancel.saved = cancel.saved, max(whole, key=lambda each: each.step or 0, default=None)
    cancel.saves_seen += cancel.saved is not None and cancel.saved != before


def _ask_person(cancel: Cancel, reason: str) -> None:
    cancel.reason, cancel.times_asked = reason, cancel.times_asked + 1
    _enter(cancel, "asking", None)


def _enter(cancel: Cancel, stage: Stage, deadline: float | None, *, ask_at: float = 0.0) -> None:
    cancel.stage, cancel.deadline = stage, deadline
    _poll_again(cancel, ask_at)


def _poll_again(cancel: Cancel, at: float) -> None:
    for target in cancel.asked:
        target.request, target.answered, target.ask_at = None, False, at
