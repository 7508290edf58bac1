"""Decides how an ended run has ended, from its parts' reports and its scheduler's answer."""

from bot.state import pod_endings
from bot.state.jobs import JobInfo
from bot.state.run import Failure, Part, Run
from collectors.common.units import MINUTE
from collectors.events import Outcome, RunEndedEvent
from collectors.host.exit_status import CRASH_SIGNALS, STOP_SIGNALS
from collectors.logs.stops import is_side_effect

# A job outlives its trainer by a moment, so a queue read sooner than this is inconclusive.
_WIND_UP_S = 1.0
# Slurm shows a job that it is stopping as still active for up to `KillWait`, by default 30 s.
_STOPPING_S = 35.0
_BRIEF_S = MINUTE
_OWN_FAILURE = 3  # the least `_blame` of a part that nothing else has brought down
_WORST_FIRST: tuple[Outcome, ...] = ("cancelled", "failed", "finished", "unknown")
_STOP_CAUSES = ("ctrl_c", "job_cancelled", "preempted", "signal")
_JOB_FAILURES = {
    "failed": ("job_failed", "The scheduler reports that the job failed."),
    "time_limit": ("time_limit", "The scheduler stopped the job at its time limit."),
    "host_oom": ("host_oom", "The scheduler reports that the job ran out of memory."),
}


def note_part_ended(run: Run, part: Part, event: RunEndedEvent) -> None:
    """Record what a part's last event says of its end."""
    part.exit_code, part.signal = event.exit_code, event.signal
    run.requeued |= event.requeued
    if event.stopped_by in _STOP_CAUSES:
        run.stopped_by = run.stopped_by or event.stopped_by
    if event.error:
        part.error = _failure(run, event.error.kind, event.error.text)
        # An earlier error stands, because later ones follow from it. These two kinds do not.
        if run.error is None or event.error.kind in ("time_limit", "host_oom"):
            run.last_error = part.error


def combine_parts(run: Run) -> None:
    """Set the outcome, status and cause of a run whose parts have all ended."""
    outcomes = {part.outcome for part in run.parts}
    run.outcome = next(outcome for outcome in _WORST_FIRST if outcome in outcomes)
    first = max(run.parts, key=_blame)
    if _blame(first) >= _OWN_FAILURE:
        # The other parts were stopped because of this one, so they were not cancelled.
        run.outcome, run.stopped_by = "failed", None
    elif first.outcome != run.outcome:
        first = next(part for part in run.parts if part.outcome == run.outcome)
    run.exit_code, run.signal = first.exit_code, first.signal
    if run.outcome == "failed" and first.error and _blame(first):
        run.last_error = _failure(run, first.error.kind, first.error.text)
    if run.outcome == "failed" and _was_only_signalled(run) and _is_routinely_stopped(run):
        run.outcome = "cancelled"


def _blame(part: Part) -> int:
    """Rank a part as the cause of its run's end. It is 0 unless it failed with a known status."""
    if part.outcome != "failed" or (part.exit_code is None and part.signal is None):
        return 0
    error = part.error
    if part.signal in CRASH_SIGNALS or (error and error.kind == "host_oom"):
        return _OWN_FAILURE + 1
    if part.signal in STOP_SIGNALS:
        return 2 if part.signal == "SIGKILL" else 1
    return 1 if error and is_side_effect(error.kind, error.text) else _OWN_FAILURE


def _was_only_signalled(run: Run) -> bool:
    """Whether the run died of a signal that people and schedulers send, with no error before."""
    return run.signal in STOP_SIGNALS and (run.error is None or run.error.kind == "signal")


def _is_routinely_stopped(run: Run) -> bool:
    """Whether a signal is the usual end of such a run: a notebook, a server or a false start."""
    is_brief = (run.ended_at or 0) - run.started < _BRIEF_S
    did_nothing = not (run.rhythm.started or run.rhythm.worked_s or run.job)
    return run.interactive or run.model_server or (is_brief and did_nothing)


def scheduler_may_know_more(run: Run) -> bool:
    """Whether the state of the run's job could change its outcome."""
    if pod_endings.is_in_workload(run):
        return True  # even a pod that exits with status 0 may have been evicted
    error = run.error
    match run.outcome:
        case "failed" if error is None or error.kind in ("signal", "exit_status", "job_failed"):
            known = run.exit_code is not None or error is not None
            return run.signal in STOP_SIGNALS or (run.signal is None and known)
        case "failed" if error:
            return run.exit_code is not None and is_side_effect(error.kind, error.text)
        case "finished":
            # A run also exits with 0 after it has saved on its scheduler's signal.
            return run.parts[0].from_afar or bool(run.exit_code == 0 and run.training.steps_left)
        case "cancelled":
            return run.stopped_by != "ctrl_c"
    return True


def wind_up_s(run: Run, job: JobInfo | None) -> float:
    """Return how long after the run's end its job must still be active, to have outlived it."""
    if pod_endings.is_in_workload(run):
        return pod_endings.MAX_REPORT_WAIT_S
    gave_up = run.outcome == "unknown" and run.exit_code == 0
    was_stopped = run.signal in STOP_SIGNALS or run.outcome == "cancelled" or gave_up
    return _STOPPING_S if job and was_stopped and not run.requeued else _WIND_UP_S


def note_attempt(run: Run, job: JobInfo) -> None:
    """Remember which attempt of its job a live run belongs to."""
    if job.state == "running" and run.job_started is None:
        run.job_started, run.job_restarts = job.started, job.restarts


def is_requeued(run: Run, job: JobInfo, queue_time: float) -> bool:
    """Whether the job has gone back to the queue since this run began in it."""
    if job.workload:
        return False  # Kubernetes replaces a pod that has stopped, and that stop is the news
    if job.state == "pending":
        return queue_time > run.started
    if run.job_restarts is not None and (job.restarts or 0) > run.job_restarts:
        return True
    started = run.started if run.parts[0].from_afar else run.job_started
    return bool(started and job.started and job.started > started + 1)


def take_requeue(run: Run) -> None:
    """Record that the run's job was requeued. A run that had finished stays finished."""
    if run.outcome != "finished" or run.training.steps_left:
        run.outcome, run.requeued = "cancelled", True


def take_job_outcome(run: Run, job: JobInfo) -> None:
    """Set the run's outcome from the final state of its job."""
    run.requeued = False
    if job.workload and pod_endings.explain(run, job):
        return
    knows_nothing = run.outcome in ("unknown", "finished") and run.exit_code is None
    if job.state in _JOB_FAILURES and (job.state != "failed" or knows_nothing):
        error = run.error
        if error is None or error.kind in ("signal", "exit_status"):
            error = _failure(run, *_JOB_FAILURES[job.state])
        run.outcome, run.last_error, run.stopped_by = "failed", error, None
    elif job.state == "cancelled":
        run.outcome = "cancelled"
        if run.stopped_by != "preempted":
            run.stopped_by = "job_cancelled"
    elif job.state == "finished" and run.outcome == "unknown" and not run.training.steps_left:
        # Steps left are checked because a script also exits 0 after saving on a signal.
        run.outcome = "finished"


def _failure(run: Run, kind: str, text: str) -> Failure:
    return Failure(kind, text, run.rhythm.watched_s, run.rhythm.advances)
