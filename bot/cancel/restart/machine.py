"""The stages that a restart adds to a cancel. Like a cancel's, they only change the record.

    checking ▸ (warning ▸ checking) ▸ the cancel's stages ▸ freeing ▸ starting ▸ verifying

A job is held in the queue where a cancel would end it. It skips "freeing", which is its scheduler's
work, and is let go in "releasing", once "starting" has put any broken checkpoint aside.
"""

import uuid
from typing import Literal

from bot.cancel import machine
from bot.cancel.machine import REQUEST_LIFE_S, OthersDirs, enter, poll_again
from bot.cancel.record import RESTART_STAGES, Cancel, Dispatch, Stage, Target
from bot.cancel.restart import planning
from bot.cancel.restart.record import Outcome, Restart
from bot.state.cluster import Cluster
from bot.state.pod_endings import is_in_workload
from bot.state.run import Run
from collectors.common.units import DAY, HOUR, MINUTE
from collectors.requests import (
    Answer,
    CheckResume,
    PlanRestart,
    Relaunch,
    Request,
    RequeueJob,
    SavedCheckpoint,
    StartAgain,
)

NO_CHECKPOINT = "it has no complete checkpoint to resume from"

_POLL_S = 0.5
_SLOW_POLL_S = 2.0
_CHECK_TIMEOUT_S = MINUTE
# For each stage that follows the kill: when the owner is told that it is slow, and when it ends.
_PATIENCE_S: dict[Stage, tuple[float, float]] = {
    "ending_job": (2 * MINUTE, HOUR),
    "freeing": (30.0, HOUR),
    "starting": (30.0, HOUR),
    "releasing": (30.0, HOUR),
    "verifying": (5 * MINUTE, DAY),
}
_JOB_STEPS: dict[Stage, Literal["check", "hold", "release"]] = {
    "checking": "check",
    "ending_job": "hold",
    "releasing": "release",
}
# After the requeued job has ended, the collector gets this long to give a verdict.
_LAST_VERDICT_S = 5.0


def start(cancel: Cancel, now: float) -> None:
    """Enter the first stage, in which the collector and the scheduler may refuse."""
    enter(cancel, "checking", now + _CHECK_TIMEOUT_S)


def due_requests(cancel: Cancel, now: float, others_dirs: OthersDirs) -> list[Dispatch]:
    """The requests to send now. Each is recorded in its target as awaited."""
    if not _is_own_stage(cancel):
        return machine.due_requests(cancel, now, others_dirs)
    due = [target for target in cancel.asked if not target.answered and now >= target.ask_at]
    return [Dispatch(target.node, _ask(cancel, target, now)) for target in due]


def note_answer(cancel: Cancel, answer: Answer, now: float, save_timeout_s: float) -> None:
    """Record one collector's answer, and move on if it completes the stage."""
    if not _is_own_stage(cancel):
        machine.note_answer(cancel, answer, now, save_timeout_s)
        return
    restart = restart_of(cancel)
    target = next(each for each in cancel.asked if each.request == answer.id)
    target.request, target.failure, target.ask_at = None, answer.failure, now + _SLOW_POLL_S
    restart.obstacle = answer.failure and f"{target.node} has not answered ({answer.failure})"
    if answer.requeue and cancel.stage != "checking":  # a check's notes are for the offer
        restart.notes = list(dict.fromkeys([*restart.notes, *answer.requeue.notes]))
    if answer.failure:
        return
    if cancel.stage == "ending_job":
        over = {"job_over": bool(answer.requeue and answer.requeue.done)}
        target.request = answer.id
        machine.note_answer(cancel, answer.model_copy(update=over), now, save_timeout_s)
    elif answer.refusal:
        _give_up(cancel, answer.refusal)
    elif cancel.stage == "checking":
        _review_check(cancel, target, answer, now)
    elif cancel.stage == "releasing" and answer.requeue and answer.requeue.done:
        restart.logs = answer.requeue.logs
        _enter(cancel, "verifying", now)
    elif answer.relaunch:
        _review_relaunch(cancel, answer.relaunch, now)


def check_deadline(cancel: Cancel, now: float, save_timeout_s: float) -> None:
    """Tell the owner of a stage that is slow, and end one that has taken too long."""
    if not _is_own_stage(cancel):
        machine.check_deadline(cancel, now, save_timeout_s)
        return
    if cancel.overdue_at is not None and now >= cancel.overdue_at:
        cancel.overdue = True
    if cancel.deadline is not None and now >= cancel.deadline:
        _give_up(cancel, restart_of(cancel).obstacle or "it took too long")


def advance(cancel: Cancel, left: Stage, cluster: Cluster, now: float) -> None:
    """Follow every move, which began in the stage `left`, with those that need no answer."""
    restart = restart_of(cancel)
    # Killing the ranks first could end the job's script, and with it the chance of a requeue. Only
    # a collector can check that no checkpoint is being overwritten at that moment, however.
    skips_kill = left == "preparing" and cancel.stage == "killing" and restart.scheduler_kills
    if (skips_kill and not cancel.overwrites) or (
        cancel.stage == "ending_job" and left != "ending_job"
    ):
        _enter(cancel, "ending_job", now)
    elif left == "ending_job" and cancel.stage != left:
        cancel.overdue_at, cancel.overdue = None, False
    if cancel.result == "stopped" and not restart.stopped:
        _note_stopped(cancel, now)
    if cancel.stage == "freeing" and cancel.starter:
        node = cluster.nodes.get(cancel.starter.node)
        restart.obstacle = planning.gpu_obstacle(restart, node, cluster, now) if node else None
        if restart.obstacle is None:
            start_again(cancel, now)
    elif cancel.stage == "verifying":
        _review_successor(cancel, cluster, now)


def start_again(cancel: Cancel, now: float) -> None:
    """Start the stopped run, without waiting any longer for its GPUs."""
    restart_of(cancel).started_at = now
    _enter(cancel, "starting", now)


def finish(cancel: Cancel, outcome: Outcome, reason: str = "") -> None:
    """End a restart whose old run has stopped."""
    restart_of(cancel).outcome = outcome
    machine.finish(cancel, "stopped", reason)


def restart_of(cancel: Cancel) -> Restart:
    """The restart's own part of its record."""
    assert cancel.restart is not None
    return cancel.restart


def _is_own_stage(cancel: Cancel) -> bool:
    return cancel.stage in RESTART_STAGES or cancel.stage == "ending_job"


def _ask(cancel: Cancel, target: Target, now: float) -> Request:
    restart = restart_of(cancel)
    target.request, target.ask_at = uuid.uuid4().hex, now + REQUEST_LIFE_S
    head = {"id": target.request, "run": target.part, "expires": target.ask_at}
    if cancel.job and target is cancel.job.target:
        job = {"job": cancel.job.id, "user": cancel.owner, "run_age_s": now - restart.run_started}
        how = {"step": _JOB_STEPS[cancel.stage], "attempt": restart.attempt, "avoid": restart.avoid}
        return RequeueJob.model_validate(head | job | how)
    if cancel.stage == "checking":
        return PlanRestart.model_validate(head)
    if cancel.stage == "starting":
        saved = cancel.saved.path if cancel.saved else None
        return StartAgain.model_validate(head | {"cancel": cancel.id, "checkpoint": saved})
    seen = {"logs": restart.logs, "resumed": restart.outcome == "resumed"}
    return CheckResume.model_validate(head | {"cancel": cancel.id} | seen)


def closing_requests(cancel: Cancel, now: float) -> list[Dispatch]:
    """Tell the collector of a resume that only the bot has seen. The answer is not awaited."""
    restart, target = restart_of(cancel), cancel.starter
    verdict = restart.relaunch.verdict if restart.relaunch else None
    if target and restart.outcome == "resumed" and verdict != "resumed":
        return [Dispatch(target.node, _ask(cancel, target, now))]
    return []


def _review_check(cancel: Cancel, target: Target, answer: Answer, now: float) -> None:
    restart = restart_of(cancel)
    if answer.plan:
        saved = answer.plan.checkpoint
        if saved is None and cancel.mode != "save":
            _give_up(cancel, NO_CHECKPOINT)
            return
        restart.checkpoint = describe_checkpoint(saved) if saved else None
        restart.checkpoint_step = saved.step if saved else None
    if answer.requeue:
        restart.attempt = answer.requeue.attempt
        restart.scheduler_kills = answer.requeue.kills_outright
        restart.avoid = [node for node in restart.avoid if node in answer.requeue.avoidable]
    target.answered = True
    if not all(each.answered for each in cancel.asked):
        return
    if cancel.policy and not restart.warned:
        restart.warned = restart.announced = True
        enter(cancel, "warning", now + cancel.policy.grace_s)
    elif cancel.targets or cancel.job:
        machine.start(cancel, now)
    else:
        machine.finish(cancel, "stopped")


def describe_checkpoint(saved: SavedCheckpoint) -> str:
    """The checkpoint with its step, as in "out/checkpoint-40 (step 40)"."""
    return saved.path if saved.step is None else f"{saved.path} (step {saved.step})"


def _note_stopped(cancel: Cancel, now: float) -> None:
    """Take over at the point where a cancel would be done."""
    restart = restart_of(cancel)
    restart.stopped, cancel.result = True, None
    restart.ended_at = restart.ended_at or cancel.asked_at
    if cancel.job is None:
        _enter(cancel, "freeing", now)
    elif cancel.job.over:
        start_again(cancel, now)
    else:
        finish(cancel, "not_started", f"its job could not be requeued ({cancel.job.problem})")


def _review_relaunch(cancel: Cancel, relaunch: Relaunch, now: float) -> None:
    restart = restart_of(cancel)
    restart.relaunch = relaunch
    if cancel.stage == "starting":
        _enter(cancel, "releasing" if cancel.job else "verifying", now)
    elif relaunch.verdict:
        restart.step = relaunch.step
        finish(cancel, relaunch.verdict, relaunch.error or "")
    else:
        poll_again(cancel, now + (_SLOW_POLL_S if cancel.overdue else _POLL_S))


def _review_successor(cancel: Cancel, cluster: Cluster, now: float) -> None:
    """Judge by the new run's events what the old run's collector cannot see."""
    restart = restart_of(cancel)
    run = cluster.runs.get(restart.successor or "")
    if run and run.ended_at is None:
        restart.logs = list(dict.fromkeys([*restart.logs, *run.parts[0].logs]))
    if run and run.stopped_by_gpuward and cancel.job:
        # The job may run yet again, and that attempt is not this restart's to judge.
        finish(cancel, "stopped_again")
    elif run and cancel.starter and (cancel.starter.node not in run.nodes or is_in_workload(run)):
        _judge_steps(cancel, run)
    if cancel.stage != "verifying" or cancel.job is None:
        return
    queue, job = cluster.queues.find(cancel.job.id, cancel.job.target.node)
    if queue is None or queue.time < (restart.started_at or now) + _LAST_VERDICT_S:
        return
    if job and job.state == "pending":  # a busy cluster may keep it waiting for days
        restart.obstacle = f"job {job.id} is waiting in the queue"
        cancel.deadline = now + DAY
    elif job is None or job.is_over:
        if cancel.deadline is None or cancel.deadline > now + _LAST_VERDICT_S:
            cancel.deadline = now + _LAST_VERDICT_S
        restart.obstacle = f"job {cancel.job.id} has ended"


def _judge_steps(cancel: Cancel, run: Run) -> None:
    """Compare the steps of a job that has started on another node or pod with its checkpoint's."""
    restart = restart_of(cancel)
    saved_step = restart.relaunch.checkpoint.step if restart.relaunch else None
    step = run.training.steps_since(None)
    # If the old log never reached the checkpoint's step, the two count different things.
    if not (saved_step and step and run.rhythm.advances > 1 and (cancel.step or 0) >= saved_step):
        return
    new_saves = [save for save in run.training.saves if save.at > run.started and save.step]
    if 2 * step < saved_step or any((save.step or 0) < saved_step for save in new_saves):
        restart.step = step
        finish(cancel, "from_start")
    elif step > saved_step:
        restart.step = step
        finish(cancel, "resumed")


def _give_up(cancel: Cancel, reason: str) -> None:
    if cancel.stage == "checking":
        machine.finish(cancel, "refused", reason)
    elif cancel.stage == "verifying":
        finish(cancel, "unverified", reason)
    else:
        restart_of(cancel).stopped = True
        finish(cancel, "not_started", reason)


def _enter(cancel: Cancel, stage: Stage, now: float) -> None:
    overdue_s, timeout_s = _PATIENCE_S[stage]
    if stage == "verifying":
        overdue_s += 2 * restart_of(cancel).start_up_s
    cancel.overdue_at, cancel.overdue, restart_of(cancel).obstacle = now + overdue_s, False, None
    enter(cancel, stage, now + timeout_s)
