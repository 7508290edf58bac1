"""Gives an ended run the cause that Kubernetes reports, such as an eviction."""

from bot.state.jobs import JobInfo
from bot.state.run import Failure, Run
from collectors.common.units import MINUTE
from collectors.events import PodStop

WIND_UP_S = 5.0  # the kubelet usually reports a container's exit this soon
MAX_REPORT_WAIT_S = 20.0  # a busy kubelet takes longer, so an ending with no cause waits this long

_SLACK_S = 2.0  # Kubernetes gives whole seconds, by its own clocks
_SAME_INCIDENT_S = 5 * MINUTE
_OVERCOME_S = MINUTE
# One stop brings others with it, as when a Job fails and deletes its other pods. The cause is the
# first of these that is reported.
_CAUSES_FIRST = (
    "host_oom",
    "time_limit",
    "evicted",
    "preempted",
    "suspended",
    "start_error",
    "crash_loop",
    "exited",
    "deleted",
)
_CRASHES = ("crash_loop", "exited")


def is_in_workload(run: Run) -> bool:
    """Whether the run's job is a Kubernetes workload. No other scheduler's ids have a slash."""
    return "/" in (run.job or "")


def are_namesakes(run: Run, other: Run) -> bool:
    """Whether the runs are of two workloads with one name, as after a Job is deleted and remade."""
    # A workload's group is `KIND NAMESPACE/NAME UID`.
    own, its = ((each.group or "").split() for each in (run, other))
    return is_in_workload(run) and own[:2] == its[:2] and own != its


def cannot_get_going(job: JobInfo) -> bool:
    """Whether a workload that holds GPUs has a container that cannot start, or keeps crashing."""
    stops = job.workload.stops if job.workload else ()
    recent = (stop for stop in stops if stop.time >= (job.started or 0) - _SLACK_S)
    return any(stop.kind == "start_error" or "CrashLoopBackOff" in stop.text for stop in recent)


def note_queue(run: Run, job: JobInfo, queue_time: float) -> None:
    """Conclude an ended run whose workload goes on, once the kubelet has had time to report."""
    if job.workload and (run.before_gpus or queue_time >= (run.ended_at or 0) + WIND_UP_S):
        run.concluded = explain(run, job)


def explain(run: Run, job: JobInfo) -> bool:
    """Set an ended run's outcome and cause from its pods. Returns False if they show none."""
    if (stop := _cause(run, job)) is None:
        has_recovered = job.state == "finished" and {p.outcome for p in run.parts} > {"finished"}
        if has_recovered:  # the pods that failed were replaced
            run.outcome, run.exit_code, run.signal = "finished", 0, None
            run.last_error = run.stopped_by = None
        return has_recovered
    if stop.kind in ("preempted", "suspended", "deleted"):
        if run.outcome != "finished" or run.training.steps_left or stop.kind == "preempted":
            run.outcome, run.last_error = "cancelled", None
            run.stopped_by = "preempted" if stop.kind == "preempted" else "job_cancelled"
            run.quiet |= stop.kind == "suspended"  # it can be resumed, so it has not really ended
        return True
    kind, text, own = stop.kind, f"Kubernetes: {stop.text}.", run.error or stop.error
    if kind in _CRASHES and run.outcome == "cancelled":
        return False  # it exited with 143 or the like, because it was told to stop
    if kind in _CRASHES and own:  # the log knows more
        kind, text = own.kind, f"{own.text.rstrip('.')}. {text}"
    elif kind in _CRASHES:
        kind = "exit_status"
        text += " `kubectl logs` may show why."
    run.outcome, run.stopped_by = "failed", None
    run.last_error = Failure(kind, text, run.rhythm.watched_s, run.rhythm.advances)
    return True


def _cause(run: Run, job: JobInfo) -> PodStop | None:
    since = run.started - _SLACK_S if run.before_gpus else int(run.started)
    until = (run.ended_at or 0) + WIND_UP_S
    stops = [
        stop
        for stop in (job.workload.stops if job.workload else ())
        if stop.kind in _CAUSES_FIRST
        # A container that keeps crashing may have done so again since.
        and since <= stop.time <= (float("inf") if stop.kind == "crash_loop" else until)
        # A workload that has finished has overcome whatever stopped an earlier pod.
        and (job.state != "finished" or stop.kind == "evicted")
    ]
    latest = max((stop.time for stop in stops), default=0)
    first = latest - _SAME_INCIDENT_S
    if run.rhythm.has_progressed:  # it has overcome a stop after which it trained on for long
        trained_until = (run.ended_at or 0) - run.rhythm.silence_s
        first = max(first, min(latest, trained_until) - _OVERCOME_S)
    together = (stop for stop in stops if stop.time >= first)
    return min(together, key=lambda stop: _CAUSES_FIRST.index(stop.kind), default=None)
