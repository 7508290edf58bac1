"""Ties this node's runs to their Kubernetes pods."""

from dataclasses import replace

from collectors.runs.local import LocalRun
from collectors.schedulers.kubernetes.containers import Container, container_of
from collectors.schedulers.kubernetes.metadata import NO_OWNER
from collectors.schedulers.poller import JobPoller

_POD_WAIT_S = 30.0  # for the watch to show the pod of a new process
# A container can be restarted between two samples. Its new process is reported only this long after
# the old one's end, or else the bot would join the two, and never report the crash.
_SUCCESSOR_WAIT_S = 3.0


class PodRuns:
    """Gives each run in a pod its workload's name, owner and settings."""

    def __init__(self, jobs: JobPoller) -> None:
        self._jobs = jobs
        self._containers: dict[str, Container | None] = {}  # by run id
        self._shown: dict[str, LocalRun] = {}
        self._ended_at: dict[str | None, float] = {}  # by group

    def place(self, runs: dict[str, LocalRun], now: float) -> tuple[dict[str, LocalRun], set[str]]:
        """Return the runs with their pods' facts, and the ids of those not to be reported yet."""
        known = self._containers
        self._containers = {
            key: known[key] if key in known else container_of(run.root) for key, run in runs.items()
        }
        placed = {key: self._in_pod(run) for key, run in runs.items()}
        ended = {run.group: now for key, run in self._shown.items() if key not in runs and run.pod}
        self._ended_at = {
            group: at
            for group, at in (self._ended_at | ended).items()
            if now - at < _SUCCESSOR_WAIT_S
        }
        new = (run for key, run in placed.items() if key not in self._shown)
        withheld = {run.id for run in new if self._must_wait(run, now)}
        self._shown = {key: run for key, run in placed.items() if key not in withheld}
        return placed, withheld

    def _in_pod(self, run: LocalRun) -> LocalRun:
        if (container := self._containers[run.id]) is None:
            return run
        if run.container is None:
            # The account that a container runs as says nothing about whose it is.
            run = replace(run, container=container, user=NO_OWNER)
        kubernetes, before = self._jobs.kubernetes, self._shown.get(run.id)
        # A process can outlive its pod's object, as after `kubectl delete --force`.
        facts = (kubernetes and kubernetes.facts_of(container)) or (before and before.pod)
        return run.in_pod(facts) if facts and facts != run.pod else run

    def _must_wait(self, run: LocalRun, now: float) -> bool:
        if run.pod:
            return run.group is not None and run.group in self._ended_at
        if run.container is None:
            return False
        pods = self._jobs.kubernetes.cluster.pods if self._jobs.kubernetes else None
        is_current = pods is not None and pods.has_listed and not pods.error
        return not is_current or now - run.started < _POD_WAIT_S
