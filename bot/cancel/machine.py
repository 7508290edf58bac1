"""The transitions between a cancel's stages. These functions only change the `Cancel` record.

Each stage sends the same request to every node, and moves on when all have answered. Requests are
idempotent, so after a restart the machine simply sends them again.
"""

import uuid
from collections.abc import Callable

from bot.cancel.record import Cancel, Dispatch, JobEnding, Result, Stage, Target
from bot.text import phrases
from collectors.common.units import plural
from collectors.requests import Answer, End, EndJob, KillGuard, Prepare, Request, Signal, Verify

REQUEST_LIFE_S = 10.0  # a request that is unanswered for this long expires, and is sent again
_POLL_S = 0.5
_SLOW_POLL_S = 2.0
_ANSWER_TIMEOUT_S = 25.0  # for every node to answer one stage's request
_EXIT_TIMEOUT_S = 60.0  # for killed processes, or a cancelled job, to be gone
_LAUNCHER_EXIT_S = 5.0  # for a launcher to exit by itself after its ranks
_SIGNAL_DELAY_S = 0.25  # lets several nodes send SIGTERM at the same moment
# An ordinary save may land just before the one that SIGTERM causes. A third save shows that the
# run has ignored the signal and is still training.
_MAX_SAVES = 3
# In these stages the ranks may exit, so the job's script is paused to keep it from continuing.
_RANKS_MAY_EXIT = ("signalling", "saving", "asking", "killing")

# A wait for the next checkpoint is reported after the run's usual interval, with this margin.
_OVERDUE_FACTOR, _OVERDUE_MARGIN_S = 1.2, 5.0
# If that interval is unknown, it is also reported once this many new files have failed to count.
_MAX_DOUBTS = 3
_OVERWRITE_WAIT_S = 30.0  # "Cancel now" waits this long for a write in place before it asks
_MAX_NODES_NAMED = 4

OthersDirs = Callable[[Target], list[str]]


def start(cancel: Cancel, now: float) -> None:
    """Enter the first stage."""
    cancel.asked_at = now
    if cancel.targets:
        enter(cancel, "preparing", now + _ANSWER_TIMEOUT_S)
    else:
        enter(cancel, "ending_job", now + _EXIT_TIMEOUT_S)


def due_requests(cancel: Cancel, now: float, others_dirs: OthersDirs) -> list[Dispatch]:
    """The requests to send now. Each is recorded in its target as awaited."""
    due = [target for target in cancel.asked if not target.answered and now >= target.ask_at]
    return [Dispatch(target.node, _ask(cancel, target, now, others_dirs)) for target in due]


def resume_script_requests(cancel: Cancel, left: Stage, now: float) -> list[Dispatch]:
    """Requests that resume whatever a finished cancel has paused: the job's script, or the run.

    `left` is the stage that it finished from. Their answers are not awaited.
    """
    is_frozen = cancel.freezing and cancel.result != "stopped"
    paused = cancel.targets if is_frozen or (cancel.job and left in _RANKS_MAY_EXIT) else []
    return [Dispatch(each.node, _ask(cancel, each, now, lambda _: [])) for each in paused]


def _ask(cancel: Cancel, target: Target, now: float, others_dirs: OthersDirs) -> Request:
    target.request, target.ask_at = uuid.uuid4().hex, now + REQUEST_LIFE_S
    head = {"id": target.request, "run": target.part, "expires": target.ask_at}
    if cancel.job and cancel.stage == "ending_job":
        job = {"job": cancel.job.id, "user": cancel.owner, "asked_s_ago": now - cancel.asked_at}
        how = {"pending": cancel.job.pending, "abruptly": cancel.job.abruptly}
        age = {"run_age_s": cancel.job.run_started and now - cancel.job.run_started}
        return EndJob.model_validate(head | job | how | age)
    pause = cancel.job is not None and cancel.stage in _RANKS_MAY_EXIT
    head |= {"cancel": cancel.id, "pause_script": pause, "others_dirs": others_dirs(target)}
    head |= {"takes_along": cancel.takes_along}
    match cancel.stage:
        case "preparing":
            facts = {"for_sigterm": cancel.mode == "save", "has_saved": cancel.has_saved}
            return Prepare.model_validate(head | facts)
        case "signalling":
            delay_s = _SIGNAL_DELAY_S if len(cancel.targets) > 1 else 0
            return Signal.model_validate(head | {"delay_s": delay_s})
        case "killing" | "ending":
            return End.model_validate(head | {"only_if": _kill_guard(cancel, target)})
        case "waiting" if cancel.freezing:
            return Verify.model_validate(head | {"freeze_if": _kill_guard(cancel, target)})
    return Verify.model_validate(head)


def _kill_guard(cancel: Cancel, target: Target) -> KillGuard | None:
    """What must still hold on the target's node at the moment that the run is killed."""
    if cancel.mode == "next_checkpoint" and target.status:
        return KillGuard(written=target.status.written)
    return None if cancel.forced or cancel.writer == "nobody" else KillGuard()


def note_answer(cancel: Cancel, answer: Answer, now: float, save_timeout_s: float) -> None:
    """Record one node's answer, and move on if it completes the round."""
    target = next((each for each in cancel.asked if each.request == answer.id), None)
    if target is None:
        return
    if is_routine(cancel, answer):
        record_answer(target, answer, now)
        if not answer.failure and all(each.answered for each in cancel.targets):
            _end_round(cancel, now, save_timeout_s)
        return
    target.request, target.failure = None, None
    if cancel.job and cancel.stage == "ending_job":
        _review_job(cancel, cancel.job, answer, now)
    elif answer.refusal:
        where = f"{target.node}: " if len(cancel.targets) > _MAX_NODES_NAMED else ""
        finish(cancel, "refused", where + answer.refusal)
    else:
        record_answer(target, answer, now)
        _wait(cancel, now, save_timeout_s)


def is_routine(cancel: Cancel, answer: Answer) -> bool:
    """Whether the answer changes only its own target, unless it is the last of its round."""
    is_held_back = answer.status is not None and answer.status.held_back
    is_about_job = cancel.job is not None and cancel.stage == "ending_job"
    return bool(answer.failure) or not (answer.refusal or is_held_back or is_about_job)


def record_answer(target: Target, answer: Answer, now: float) -> None:
    """Record an answer in its target. After a failure, the target is asked again."""
    target.request, target.failure = None, answer.failure
    if answer.failure:
        target.ask_at = now + _SLOW_POLL_S
    else:
        target.answered, target.status = True, answer.status or target.status


def check_deadline(cancel: Cancel, now: float, save_timeout_s: float) -> None:
    """Act on a deadline that has passed without an answer. Answers check the other deadlines."""
    if cancel.stage == "waiting" and not cancel.overdue and not cancel.freezing:
        cancel.overdue = _is_overdue(cancel, now)
    if cancel.deadline is None or now < cancel.deadline:
        return
    silent = _silent_nodes(cancel)
    unanswered = now >= cancel.deadline + _ANSWER_TIMEOUT_S
    if cancel.stage == "preparing":
        finish(cancel, "refused", f"not every node confirmed ({silent})")
    elif cancel.stage == "signalling":
        enter(cancel, "saving", now + save_timeout_s)
    elif cancel.stage == "waiting":  # a node has not frozen its processes, so the others continue
        _wait(cancel, now, save_timeout_s)
    elif cancel.stage == "saving" and unanswered:
        _ask_person(cancel, f"its save cannot be checked ({silent})")
    elif cancel.stage == "killing":
        enter(cancel, "ending_job", now + _EXIT_TIMEOUT_S)  # the scheduler may reach that node
    elif cancel.job and cancel.stage == "ending_job":
        _leave_job(cancel, cancel.job, cancel.job.target.failure or "it is still running", now)
    elif cancel.stage == "ending" and unanswered:
        finish(cancel, "survived", f"its end could not be confirmed ({silent})")


def _silent_nodes(cancel: Cancel) -> str:
    """Name the first nodes that have not answered, each with its reason, and count the rest."""
    waiting = [each for each in cancel.asked if not each.answered]
    named = [f"{each.node}: {each.failure or 'no answer'}" for each in waiting[:_MAX_NODES_NAMED]]
    if more := len(waiting) - len(named):
        named.append(f"and {plural(more, 'more node')}")
    return "; ".join(named)


def resume(cancel: Cancel, now: float) -> None:
    """Continue after a restart: repeat the lost requests, and give the nodes time to answer."""
    if cancel.stage not in ("preparing", "warning") and cancel.deadline is not None:
        cancel.deadline = max(cancel.deadline, now + _ANSWER_TIMEOUT_S)
    poll_again(cancel, 0)


def stop_now(cancel: Cancel, now: float) -> None:
    """Stop the run without waiting any longer for a save."""
    # A person who saw that the run is overwriting its checkpoint has now insisted.
    cancel.forced = cancel.stage == "waiting" and cancel.mode != "next_checkpoint"
    if not (cancel.saved and cancel.signalled):
        cancel.mode = "now"
    cancel.overdue_at, cancel.overdue, cancel.freezing = None, False, False
    if cancel.stage == "warning":
        start(cancel, now)
    else:
        _stop(cancel, now)


def finish(cancel: Cancel, result: Result, reason: str = "") -> None:
    cancel.result, cancel.reason = result, reason
    enter(cancel, "done", None)


def _end_round(cancel: Cancel, now: float, save_timeout_s: float) -> None:
    """Choose the next stage, now that every node has answered."""
    match cancel.stage:
        case "preparing" if cancel.mode == "save":
            cancel.signalled = True
            enter(cancel, "signalling", now + _ANSWER_TIMEOUT_S)
        case "preparing" if cancel.mode == "next_checkpoint":
            _wait(cancel, now, save_timeout_s)
        case "preparing":
            _stop(cancel, now)
        case "signalling":
            enter(cancel, "saving", now + save_timeout_s)
        case "killing":
            enter(cancel, "ending_job", now + _EXIT_TIMEOUT_S)
        case "ending":
            _review_end(cancel, now)
        case "waiting":
            _review_wait(cancel, now)
        case _:
            _review_save(cancel, now, save_timeout_s)


def _wait(cancel: Cancel, now: float, save_timeout_s: float) -> None:
    """Begin to wait, or return to waiting because a node has held a kill back."""
    if cancel.mode != "next_checkpoint":
        usual_s = _OVERWRITE_WAIT_S
    elif cancel.save_gap_s:
        usual_s = _OVERDUE_FACTOR * cancel.save_gap_s + _OVERDUE_MARGIN_S
    else:
        usual_s = save_timeout_s
    cancel.overdue_at = cancel.overdue_at or now + usual_s
    cancel.freezing = False
    enter(cancel, "waiting", None)


def _is_overdue(cancel: Cancel, now: float) -> bool:
    if cancel.mode == "next_checkpoint" and not cancel.save_gap_s:
        doubts = cancel.doubts
        if len(doubts) >= _MAX_DOUBTS or any(doubt.lasting for doubt in doubts):
            return True
    return cancel.overdue_at is not None and now >= cancel.overdue_at


def _review_wait(cancel: Cancel, now: float) -> None:
    grew = _note_growth(cancel)
    _note_saved(cancel)
    local = [each.status for each in cancel.targets if each.has_processes and each.status]
    if cancel.freezing or _may_stop(cancel, grew=grew):
        _stop(cancel, now)
    elif local and not any(status.processes_alive for status in local):
        finish(cancel, "called_off", "it ended by itself first")
    else:
        # The time between two saves may be short, and the run must be caught within it.
        is_close = any(status.settling and not status.growing for status in cancel.statuses)
        poll_again(cancel, now + (_POLL_S / 2 if is_close else _POLL_S))


def _may_stop(cancel: Cancel, *, grew: bool) -> bool:
    """Whether what the cancel is waiting for has happened."""
    if cancel.mode != "next_checkpoint":
        return cancel.overwriting is None
    if cancel.saved is None or any(status.growing for status in cancel.statuses):
        return False
    # A newer save that is about to count is worth a moment, unless there always is one. An older
    # collector does not check that the run has moved on, so one poll must pass with no change.
    is_at_rest = not grew and not any(status.settling for status in cancel.statuses)
    return is_at_rest or cancel.saves_seen >= _MAX_SAVES


def _review_save(cancel: Cancel, now: float, save_timeout_s: float) -> None:
    grew = _note_growth(cancel)
    _note_saved(cancel)
    _note_writer(cancel, grew=grew)
    if cancel.writer == "nobody":
        # The ranks have exited. Their launcher gets a moment to exit by itself.
        until = min(cancel.deadline or now, now + _LAUNCHER_EXIT_S)
        if now < until and any(status.processes_alive for status in cancel.statuses):
            enter(cancel, "saving", until, ask_at=now + _POLL_S)
        else:
            _stop(cancel, now)
    elif cancel.saves_seen >= _MAX_SAVES and cancel.stage == "saving":
        _ask_person(cancel, "it keeps on training")
    elif grew and cancel.saves_seen < _MAX_SAVES:
        enter(cancel, "saving", now + save_timeout_s, ask_at=now + _POLL_S)
    elif cancel.deadline is not None and now >= cancel.deadline:
        _ask_person(cancel, "nothing more has been written")
    else:
        poll_again(cancel, now + (_POLL_S if cancel.stage == "saving" else _SLOW_POLL_S))


def _stop(cancel: Cancel, now: float) -> None:
    """Kill the run. On several nodes, none may begin a save while another is killed."""
    is_guarded = cancel.overwrites and not cancel.forced and cancel.writer != "nobody"
    must_freeze = len(cancel.targets) > 1 and (cancel.mode == "next_checkpoint" or is_guarded)
    if must_freeze and not cancel.freezing:
        cancel.freezing = True
        enter(cancel, "waiting", now + _ANSWER_TIMEOUT_S)
    elif cancel.job:
        enter(cancel, "killing", now + _ANSWER_TIMEOUT_S)
    else:
        enter(cancel, "ending", now + _EXIT_TIMEOUT_S)


def _review_job(cancel: Cancel, job: JobEnding, answer: Answer, now: float) -> None:
    """Poll until the scheduler shows the job as over. scancel can succeed without ending it."""
    job.over, job.note = bool(answer.job_over), answer.note or job.note
    if job.over or answer.refusal:
        _leave_job(cancel, job, answer.refusal, now)
    else:
        poll_again(cancel, now + _SLOW_POLL_S / 2)


def _leave_job(cancel: Cancel, job: JobEnding, problem: str | None, now: float) -> None:
    job.problem = problem
    if problem and not any(each.has_processes for each in cancel.targets):
        finish(cancel, "refused", problem)
    elif cancel.targets:
        enter(cancel, "ending", now + _EXIT_TIMEOUT_S)
    else:
        finish(cancel, "stopped")


def _review_end(cancel: Cancel, now: float) -> None:
    _note_saved(cancel)
    alive = sum(status.processes_alive for status in cancel.statuses)
    if not alive and not cancel.gone:
        # Only the node's next GPU sample can show that the memory was released.
        cancel.gone, cancel.deadline = True, now + 2 * cancel.sample_s + 1
    overdue = cancel.deadline is not None and now >= cancel.deadline
    settling = not overdue and not cancel.saved and any(each.settling for each in cancel.statuses)
    held = any(status.gpus_held for status in cancel.statuses)
    if alive and overdue:
        reason = f"{alive} of its processes outlived SIGKILL, stuck in the kernel"
        if len(cancel.targets) > 1:
            stuck = (t.node for t in cancel.targets if t.status and t.status.processes_alive)
            reason += f", on {phrases.listed(dict.fromkeys(stuck))}"
        finish(cancel, "survived", reason)
    elif alive or settling or (held and not overdue):
        poll_again(cancel, now + _POLL_S)
    else:
        finish(cancel, "stopped")


def _note_growth(cancel: Cancel) -> bool:
    """Record the checkpoints' fingerprint, and return whether it has changed."""
    before, cancel.written = cancel.written, "".join(each.written for each in cancel.statuses)
    return cancel.written != before


def _note_writer(cancel: Cancel, *, grew: bool) -> None:
    """Record who may still be writing. The ranks' parent or child may save after they exit."""
    statuses = cancel.statuses
    may_write = any(x.processes_alive for x in statuses) and any(x.growing for x in statuses)
    if any(status.ranks_alive for status in statuses):
        cancel.writer = "ranks"
    elif may_write and (cancel.writer == "helper" or (grew and cancel.writer == "nobody")):
        cancel.writer = "helper"
    else:
        cancel.writer = "nobody"


def _note_saved(cancel: Cancel) -> None:
    """Record the new checkpoint. It counts only if no node finds it incomplete or vetoes it."""
    vetoed = {doubt.path for status in cancel.statuses for doubt in status.doubts if doubt.vetoes}
    found = [each.saved for each in cancel.statuses if each.saved]
    rejected = vetoed.union(cancel.unfinished)
    whole = [each for each in found if each.path not in rejected]
    before, cancel.saved = cancel.saved, max(whole, key=lambda each: each.step or 0, default=None)
    if cancel.saved is not None and cancel.saved != before:
        cancel.saves_seen += 1


def _ask_person(cancel: Cancel, reason: str) -> None:
    cancel.reason, cancel.times_asked = reason, cancel.times_asked + 1
    enter(cancel, "asking", None)


def enter(cancel: Cancel, stage: Stage, deadline: float | None, *, ask_at: float = 0.0) -> None:
    """Begin a stage, whose first requests are due at `ask_at`."""
    cancel.stage, cancel.deadline = stage, deadline
    poll_again(cancel, ask_at)


def poll_again(cancel: Cancel, at: float) -> None:
    """Begin a new round of the current stage's requests."""
    for target in cancel.asked:
        target.request, target.answered, target.ask_at = None, False, at
