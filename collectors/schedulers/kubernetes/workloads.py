"""Groups pods into workloads, and describes each workload as a job."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from collectors.config import KubernetesSettings
from collectors.events import Job, JobState, PodStop, WorkloadInfo
from collectors.schedulers.kubernetes.cluster import Cluster
from collectors.schedulers.kubernetes.metadata import owner_of
from collectors.schedulers.kubernetes.objects import Controller, Ref
from collectors.schedulers.kubernetes.pods import Pod

# The settings that the bot applies. A node's collector cannot read them from a workload.
_BOTS_SETTINGS = (
    "STALL_AFTER",
    "KEEP_UNDER",
    "CANCEL_OVER",
    "AUTO_CANCEL",
    "AUTO_RESTART",
    "QUIET",
)
_FAR_FUTURE = 1e10  # a deadline can be any number of seconds, but an event's time cannot


@dataclass
class Workload:
    """The topmost controller of some pods, or else a pod or a Kueue group of pods."""

    ref: Ref
    id: str
    chain: list[Controller]  # those known above its first pod, even if deleted, topmost first
    top: Controller | None  # None for pods alone, and if it is deleted or cannot be read
    is_deleted: bool
    pods: list[Pod] = field(default_factory=list)

    @property
    def live_pods(self) -> list[Pod]:
        return [pod for pod in self.pods if pod.is_live]

    @property
    def created(self) -> float:
        return self.top.created if self.top else min(pod.created for pod in self.pods)

    @property
    def settings(self) -> dict[str, str]:
        """Its GPUWARD_ settings. A controller's outrank its pods', which cannot be changed."""
        below_first = [self.pods[0].settings, *(each.settings for each in reversed(self.chain))]
        return {name: value for each in below_first for name, value in each.items()}

    def owner(self, settings: KubernetesSettings) -> str:
        named = [*(each.owners for each in self.chain), self.pods[0].owners]
        return owner_of(self.ref.namespace, named, settings)

    @property
    def state(self) -> JobState:
        """It is running for as long as a pod holds its GPUs, even one that is being stopped."""
        if live := self.live_pods:
            return "running" if any(pod.node for pod in live) else "pending"
        if self.top and self.top.final_state:
            return self.top.final_state
        if self.top:
            return "cancelled" if self.top.is_stopped else "pending"  # it will make another pod
        last = max(self.pods, key=lambda pod: pod.ended or 0)
        if any(stop.kind in ("deleted", "preempted") for stop in last.stops):
            return "cancelled"
        return "finished" if last.phase == "Succeeded" else "failed"

    @property
    def stops(self) -> list[PodStop]:
        """The latest stop of each kind. A deleted pod's is given the workload's own reason."""
        every = (self._explained(stop) for pod in self.pods for stop in pod.stops)
        by_time = sorted(filter(None, every), key=lambda stop: stop.time)
        return list({stop.kind: stop for stop in by_time}.values())

    def _explained(self, stop: PodStop) -> PodStop | None:
        top = self.top
        if stop.kind != "deleted" or top is None:
            return stop
        if top.final_state == "time_limit":
            text = f"{self.ref.kind} {self.id}: {top.message}"
            return PodStop(kind="time_limit", time=stop.time, text=text)
        if top.final_state:
            return None  # its controller is only tidying up
        if top.is_stopped and not top.under_kueue:
            return PodStop(kind="suspended", time=stop.time, text=stop.text)
        return stop


def workload_of(pod: Pod, cluster: Cluster) -> Workload:
    """Return the pod's workload, with that pod alone in it."""
    above = list(cluster.above(pod))
    ref, top = above[-1] if above else (pod.workload, None)
    # While the nearest controller cannot be read, the pod's labels say more than its reference.
    job_id = ref.id if top or len(above) > 1 else pod.workload.id
    chain = [*(each for _, each in above if each), *cluster.deleted_from(ref)][::-1]
    is_deleted = bool(above) and top is None and cluster.is_watched(ref)
    return Workload(ref, job_id, chain, top, is_deleted, [pod])


def group_pods(pods: Iterable[Pod], cluster: Cluster) -> list[Workload]:
    """Return the pods' workloads. Of several with one name, a live one or the newest is last."""
    by_top: dict[tuple[str, str], Workload] = {}
    by_parent: dict[Ref, Workload] = {}
    for pod in sorted(pods, key=lambda each: each.is_deleted):
        if workload := by_parent.get(pod.parent or pod.workload):
            workload.pods.append(pod)
            continue
        new = workload_of(pod, cluster)
        workload = by_top.setdefault((new.id, new.ref.uid), new)
        if workload is not new:
            workload.pods.append(pod)
        by_parent[pod.parent or pod.workload] = workload
    return sorted(by_top.values(), key=lambda each: (bool(each.live_pods), each.created))


def as_job(
    workload: Workload,
    settings: KubernetesSettings,
    started: float | None,
    sharing: Collection[str],
) -> Job:
    """Describe a workload. `sharing` holds the nodes that hand out each GPU several times."""
    placed = [pod for pod in workload.live_pods if pod.node]
    counts: Counter[str] = Counter()
    for pod in placed:
        counts[pod.node or ""] += pod.gpus or 0
    gpus: dict[str, int | None] = {**counts}
    gpus |= {pod.node or "": None for pod in placed if pod.gpus is None}
    state, kind = workload.state, workload.ref.known_kind
    if state not in ("running", "pending"):
        gpus = {pod.node: None for pod in workload.pods if pod.node}
    limits = [pod.started + pod.deadline_s for pod in placed if pod.started and pod.deadline_s]
    if workload.top and workload.top.ends_by:
        limits.append(workload.top.ends_by)
    chosen = workload.settings
    return Job(
        id=workload.id,
        aliases=sorted({pod.workload.id for pod in workload.pods} - {workload.id}),
        user=workload.owner(settings),
        state=state,
        started=started,
        ends_by=min((at for at in limits if at < _FAR_FUTURE), default=None),
        gpus=gpus,
        shares_gpus=any(pod.shares_gpus or (pod.gpus and pod.node in sharing) for pod in placed),
        had_gpus=not placed and any(pod.gpus and pod.node for pod in workload.pods),
        workload=WorkloadInfo(
            kind=workload.ref.kind,
            stopping=kind.stopping if kind else None,
            settings={name: chosen[name] for name in _BOTS_SETTINGS if name in chosen},
            stops=workload.stops,
        ),
    )


def with_namesake(job: Job, earlier: Job) -> Job:
    """Add to a job what remains of a deleted workload of the same name, which is not listed.

    That one's pods may still hold GPUs, and its run must still learn that it was deleted.
    """
    assert job.workload and earlier.workload
    stops = job.workload.stops
    if not any(stop.kind == "deleted" for stop in stops):
        stops = [*(stop for stop in earlier.workload.stops if stop.kind == "deleted"), *stops]
    gpus = dict(job.gpus)
    if job.state == earlier.state == "running" and job.user == earlier.user:
        for node, count in earlier.gpus.items():
            own = gpus.get(node, 0)
            gpus[node] = None if own is None or count is None else own + count
    workload = job.workload.model_copy(update={"stops": stops})
    return job.model_copy(update={"gpus": gpus, "workload": workload})
