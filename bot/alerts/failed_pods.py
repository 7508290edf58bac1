"""Tells of a pod that has failed while the other pods of its run go on."""

from collections.abc import Iterator

from bot.alerts.alert import Alert, Subject
from bot.alerts.board import Board
from bot.rules.registry import FAILED
from bot.state.jobs import Queues
from bot.state.run import Run
from bot.text import phrases
from bot.text.cards import Card, Notice

# One pod's failure often ends the run, and is then reported as the run's. The other pods need
# their grace period for that, which is 30 s by default.
_WAIT_S = 45.0
# By kind of stop. If several come together, the first of these is the cause.
_TITLES = {
    "host_oom": "has run out of memory",
    "evicted": "was evicted",
    "preempted": "was preempted",
    "crash_loop": "is in a crash loop",
    "exited": "has failed",
}
_LINES = (
    "The run has not ended. Check that it has lost no work.",
    "You will not hear of this kind of failure again while the run lasts.",
)


def failed_pod_notice(run: Run, queues: Queues, board: Board, now: float) -> Iterator[Run | Notice]:
    """Yield the notice for a live run, if one is due, and the run that records it."""
    _, job = queues.find(run.job, run.parts[0].node)
    if not (job and job.workload and job.workload.stops) or run.before_gpus:
        return
    if run.ignored or run.outsider or run.quiet:
        return
    told = run.told_of_pods
    new = {
        stop.kind: stop
        for stop in job.workload.stops
        if stop.kind in _TITLES and stop.kind not in told and stop.time > run.started
    }
    if not new:
        return
    # Only the latest stop of each kind is known, and in a loop that one is always recent.
    run.pod_failed_at = run.pod_failed_at or now
    if now - run.pod_failed_at < _WAIT_S:
        return
    stop = next(new[kind] for kind in _TITLES if kind in new)
    key = f"pod-{run.id}-{run.started:.0f}"
    # Between two back-offs, a crash loop looks like one crash.
    run.told_of_pods, run.pod_failed_at = sorted({*told, *new, "exited"}), None
    yield run
    logged = [stop.error.text] if stop.error else []
    card = Card(
        f"A pod of {phrases.whose(run)} {_TITLES[stop.kind]}",
        "trouble",
        (*logged, f"Kubernetes: {stop.text}.", *_LINES),
        mention=(run.user,) if run.user else (),
    )
    subject = Subject(run.id, tuple(run.hosts))
    if not board.is_muted(Alert(key, FAILED, subject, "firing", "channel", 0, card=card), now):
        yield Notice(f"{key}-{stop.kind}", card, topic=FAILED, runs=(run.id,))
