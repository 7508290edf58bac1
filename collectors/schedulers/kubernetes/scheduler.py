"""The `Scheduler` for Kubernetes. It answers from its watches, and calls the API only to act."""

import asyncio
import time

from collectors.config import CollectorSettings
from collectors.events import Job
from collectors.requests import EndJob, RefusedError, Requeue, RequeueJob
from collectors.schedulers.base import NO_SCHEDULER, Queue
from collectors.schedulers.kubernetes import actions
from collectors.schedulers.kubernetes.actions import Switch
from collectors.schedulers.kubernetes.api import Api
from collectors.schedulers.kubernetes.cluster import KEEP_ENDED_S, Cluster
from collectors.schedulers.kubernetes.containers import Container, PodFacts
from collectors.schedulers.kubernetes.kinds import POD
from collectors.schedulers.kubernetes.metadata import owner_of
from collectors.schedulers.kubernetes.objects import Node
from collectors.schedulers.kubernetes.pods import Pod
from collectors.schedulers.kubernetes.workloads import (
    Workload,
    as_job,
    group_pods,
    with_namesake,
    workload_of,
)

_CLOCK_SLACK_S = 2.0  # the API gives whole seconds, by its own clock
_UNDER_WAY = ("pending", "running")


class Kubernetes:
    """A collector's view of its cluster. Make it inside the event loop, and `aclose` it."""

    name = "kubernetes"

    def __init__(self, settings: CollectorSettings) -> None:
        self._settings, self._api = settings.kubernetes, Api()
        self.cluster = Cluster(self._api, settings)
        # When each workload's present attempt began. Its first pods may have been replaced since.
        self._started: dict[tuple[str, str], float] = {}
        self._over: set[tuple[str, str]] = set()

    async def aclose(self) -> None:
        await self.cluster.close()
        await self._api.aclose()

    def facts_of(self, container: Container) -> PodFacts | None:
        """Return what is known of a local container's pod, if anything. Any thread may call it."""
        pod = self.cluster.pods.items.get(container.pod_uid)
        if pod is None or not (mounts := pod.mounts.get(container.id) or pod.mounts.get("")):
            return None
        workload, own = workload_of(pod, self.cluster), pod.workload
        group = f"{own.kind} {own.id} {own.uid}".strip()
        return PodFacts(own.id, group, workload.owner(self._settings), workload.settings, mounts)

    async def queue(self, user: str | None = None) -> Queue:
        """Return the workloads that ask for GPUs. `user` is ignored, as it is a Unix account."""
        await self.cluster.current()
        pods, nodes = self.cluster.all_pods(), self.cluster.nodes
        return await asyncio.to_thread(self._queue_of, pods, nodes)

    def _queue_of(self, pods: list[Pod], nodes: list[Node]) -> Queue:
        since = time.time() - KEEP_ENDED_S
        recent = (p for p in pods if p.gpus != 0 and (p.is_live or (p.ended or p.created) > since))
        sharing = {node.name for node in nodes if node.shares_gpus}
        jobs: dict[str, Job] = {}
        started, over = {}, set()
        for workload in group_pods(recent, self.cluster):
            key = (workload.id, workload.ref.uid)
            is_over = workload.state not in _UNDER_WAY
            known = self._started.get(key) if is_over or key not in self._over else None
            starts = (pod.started for pod in (workload.pods if is_over else workload.live_pods))
            if start := known or min(filter(None, starts), default=None):
                started[key] = start
            if is_over:
                over.add(key)
            job, earlier = as_job(workload, self._settings, start, sharing), jobs.get(workload.id)
            jobs[workload.id] = with_namesake(job, earlier) if earlier else job
        self._started, self._over = started, over
        in_use = {node for job in jobs.values() if not job.is_over for node in job.gpus}
        return Queue(
            list(jobs.values()),
            # A node that is out of service is not expected to report, so it must be empty.
            {node.name: None if node.name in in_use else node.cordoned for node in nodes},
            closed_nodes={
                node.name: node.cordoned or "not ready"
                for node in nodes
                if node.cordoned or not node.is_ready
            },
        )

    async def job(self, job_id: str) -> Job | None:
        if (workload := await self._find(job_id)) is None:
            return None
        started = min(filter(None, (pod.started for pod in workload.pods)), default=None)
        return as_job(workload, self._settings, started, ())

    async def end(self, job_id: str, user: str, *, abruptly: bool = False) -> None:
        """Stop the workload. `abruptly` is ignored, since a pod always gets SIGTERM first."""
        if workload := await self._find(job_id):
            self._check_owner(workload, user)
            await self._stop(workload)

    async def end_workload(self, request: EndJob, now: float) -> tuple[bool, str | None]:
        """Stop a workload. Return whether all its pods are going, and a sentence for its owner.

        The pods need not be gone, because their containers are held until the bot hears this.
        """
        run_started = None if request.run_age_s is None else now - request.run_age_s
        workload = await self._find(request.job, run_started)
        if workload is None or workload.state not in _UNDER_WAY:
            return True, None
        self._check_owner(workload, request.user)
        if workload.created > now - request.asked_s_ago + _CLOCK_SLACK_S:
            raise RefusedError("it has been created anew since")
        is_stopping = workload.top is not None and workload.top.is_stopped
        if request.pending and workload.state != "pending" and not is_stopping:
            raise RefusedError("it has started since")
        note = await self._stop(workload)
        return all(pod.is_deleted for pod in workload.live_pods), note

    async def requeue(self, request: RequeueJob, now: float) -> Requeue:
        """Suspend a workload in `hold`, and resume it in `release` once its pods have gone."""
        workload = await self._find(request.job)
        if request.step == "check":
            return self._check_requeue(workload, request, now)
        switch = Switch.model_validate_json(request.attempt)
        live = workload.live_pods if workload and workload.ref == switch.ref else []
        if request.step == "hold":
            await switch.set(self._api, stop=True)
            return Requeue(done=all(pod.is_deleted for pod in live), attempt=request.attempt)
        if any(pod.is_deleted for pod in live):
            return Requeue(attempt=request.attempt)
        await switch.set(self._api, stop=False)
        return Requeue(done=True, attempt=request.attempt)

    async def drain(self, node: str, reason: str | None) -> str:
        if not self.cluster.is_whole:
            raise RefusedError(NO_SCHEDULER)  # the bot then asks the collector that has the right
        await actions.cordon(self._api, node, reason)
        if reason is None:
            return f"Kubernetes has uncordoned {node}."
        return f"Kubernetes has cordoned {node}: its pods go on, and no new ones start there."

    async def _find(self, job_id: str, run_started: float | None = None) -> Workload | None:
        """Return the workload with this id or alias, with all its pods, even those with no GPU.

        With `run_started`, one that has only taken the name of that run's workload is passed over.
        """
        if not self.cluster.is_whole:
            raise RefusedError("no collector that watches the whole cluster has reported yet")
        await self.cluster.current()
        namespace = job_id.partition("/")[0]

        def named() -> list[Workload]:
            pods = (pod for pod in self.cluster.all_pods() if pod.ref.namespace == namespace)
            return [
                each
                for each in group_pods(pods, self.cluster)
                if each.id == job_id or any(pod.workload.id == job_id for pod in each.pods)
            ]

        found = named()
        if unread := [each for each in found if each.top is None and each.pods[0].parent]:
            for each in unread:
                await self.cluster.watch_above(each.pods[0])
            found = named()
        if run_started is not None:
            found = [each for each in found if _could_have_run(each, run_started)] or found
        running = [each for each in found if any(not pod.is_deleted for pod in each.live_pods)]
        running = [each for each in running if any(p.gpus != 0 for p in each.pods)] or running
        if len(running) > 1:
            kinds = " and a ".join(each.ref.kind for each in running)
            raise RefusedError(f"a {kinds} both have that name. Stop the right one with kubectl")
        return next(iter(running or found[-1:]), None)

    def _check_owner(self, workload: Workload, user: str) -> None:
        # A workload that asks for no GPU is not in the queue, so the bot goes by its pods.
        owner, pods = workload.owner(self._settings), workload.pods
        of_pods = (owner_of(pod.ref.namespace, [pod.owners], self._settings) for pod in pods)
        if user != owner and not (all(pod.gpus == 0 for pod in pods) and user in of_pods):
            raise RefusedError(f"it belongs to {owner}")

    async def _stop(self, workload: Workload) -> str:
        """Stop the workload, and return a sentence on the state in which it is left."""
        what = f"{workload.ref.kind} {workload.id}"
        if workload.ref.known_kind is POD or workload.is_deleted:
            for pod in workload.live_pods:
                if not pod.is_deleted:
                    await actions.delete_pod(self._api, pod.ref)
            return f"{what} is deleted."
        switch = Switch.of(workload)
        await switch.set(self._api, stop=True)
        if switch.kind.stopping == "scale":
            return f"{what} is scaled to 0. To start it again, scale it up."
        return f"{what} is suspended. To start it again: `{switch.command(stop=False)}`"

    def _check_requeue(self, workload: Workload | None, request: RequeueJob, now: float) -> Requeue:
        if workload is None or workload.state not in _UNDER_WAY:
            raise RefusedError("its workload has ended or is suspended. Start it with kubectl")
        self._check_owner(workload, request.user)
        if workload.ref.known_kind is POD:
            raise RefusedError("it is a pod with no controller. Run it in a Job to restart it")
        starts = [pod.started for pod in workload.live_pods if pod.started and pod.gpus != 0]
        if min(starts, default=0) > now - request.run_age_s + _CLOCK_SLACK_S:
            raise RefusedError("Kubernetes has already started it again")
        switch = Switch.of(workload)
        if workload.top and workload.top.is_stopped:
            raise RefusedError("its workload is being stopped")
        return Requeue(
            done=True,
            attempt=switch.model_dump_json(),
            command=f"{switch.command(stop=True)}\n{switch.command(stop=False)}",
            notes=["Its pods are replaced, and their logs and emptyDir volumes go with them."],
        )


def _could_have_run(workload: Workload, started: float) -> bool:
    """Whether the workload existed, and had not ended, when a run began."""
    ends = (pod.ended or pod.created for pod in workload.pods)
    lasted = bool(workload.live_pods) or max(ends) >= started
    return lasted and workload.created <= started + _CLOCK_SLACK_S
