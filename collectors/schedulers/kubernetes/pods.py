"""What is kept of a pod: its workload, its GPUs, its volumes and why it has stopped."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from collectors.config import KubernetesSettings
from collectors.events import PodStop
from collectors.schedulers.kubernetes.api import Json
from collectors.schedulers.kubernetes.metadata import owners_named, settings_in
from collectors.schedulers.kubernetes.objects import (
    Ref,
    dig,
    parent_of,
    reason_in,
    seconds,
    true_conditions,
)

# Where each of a container's volumes is mounted and, if it is deleted with the pod, what it is.
Mounts = tuple[tuple[str, str | None], ...]

_VANISHING_VOLUMES = {"emptyDir": "an emptyDir volume", "ephemeral": "an ephemeral volume"}
_CANNOT_START = (
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
)
_LOOP_RESTARTS = 2


@dataclass(frozen=True, slots=True)
class Pod:
    """One pod."""

    ref: Ref
    parent: Ref | None
    # Its workload, as far as the pod alone shows that. The UID is empty if it does not show it.
    workload: Ref
    node: str | None
    phase: str
    gpus: int | None  # None if it claims devices through DRA, which may be GPUs
    shares_gpus: bool
    owners: dict[str, str]  # by the key that names each
    settings: dict[str, str]
    created: float
    started: float | None
    ended: float | None
    deadline_s: float | None
    is_deleted: bool  # its deletion has begun
    stops: tuple[PodStop, ...]
    mounts: dict[str, Mounts]  # by container id, and by "" if it has only one container

    @property
    def is_live(self) -> bool:
        return self.phase not in ("Succeeded", "Failed")


def parse_pod(settings: KubernetesSettings, local_node: str, raw: Json) -> Pod:
    """Parse a pod. Its volumes are kept only if it is on `local_node`."""
    metadata, spec, status = raw["metadata"], raw["spec"], raw.get("status") or {}
    annotations, labels = metadata.get("annotations") or {}, metadata.get("labels") or {}
    ref = Ref("v1", "Pod", metadata["namespace"], metadata["name"], metadata["uid"])
    parent, created = parent_of(metadata), seconds(metadata.get("creationTimestamp")) or 0
    statuses = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    ends = (seconds(dig(each, "state", "terminated", "finishedAt")) for each in statuses)
    ended = max(filter(None, ends), default=None)
    scheduled = dig(true_conditions(raw), "PodScheduled", "lastTransitionTime")
    started = seconds(scheduled or status.get("startTime")) or created
    grants = [_gpus_of(each, settings.gpu_resources) for each in spec["containers"]]
    at_first = [_gpus_of(each, settings.gpu_resources) for each in spec.get("initContainers", ())]
    gpus = max([sum(sum(each.values()) for each in grants), *(sum(x.values()) for x in at_first)])
    return Pod(
        ref=ref,
        parent=parent,
        workload=_workload_of(ref, parent, labels),
        node=spec.get("nodeName"),
        phase=status.get("phase", "Pending"),
        gpus=None if not gpus and spec.get("resourceClaims") else gpus,
        shares_gpus=any(name.endswith(".shared") for each in grants for name in each),
        owners=owners_named(annotations, labels, settings.owner_keys),
        settings=settings_in(annotations),
        created=created,
        started=started if spec.get("nodeName") else None,
        ended=ended,
        deadline_s=spec.get("activeDeadlineSeconds"),
        is_deleted="deletionTimestamp" in metadata,
        stops=tuple(_stops(raw, statuses, started, ended)),
        mounts=_mounts(spec, statuses) if spec.get("nodeName") == local_node else {},
    )


def _workload_of(pod: Ref, parent: Ref | None, labels: dict[str, str]) -> Ref:
    if parent is None:
        group = labels.get("kueue.x-k8s.io/pod-group-name")
        return pod._replace(name=group, uid="") if group else pod
    if parent.kind == "Job" and (name := labels.get("jobset.sigs.k8s.io/jobset-name")):
        return parent._replace(kind="JobSet", name=name, uid="")
    if parent.kind == "ReplicaSet" and (template := labels.get("pod-template-hash")):
        name = parent.name.removesuffix(f"-{template}")
        return parent._replace(kind="Deployment", name=name, uid="")
    return parent


def _gpus_of(container: Json, patterns: Sequence[str]) -> dict[str, int]:
    """Return the container's GPUs by resource. The API allows only whole numbers of them."""
    limits = dig(container, "resources", "limits") or {}
    return {
        name: int(count)
        for name, count in limits.items()
        if count.isdecimal() and any(fnmatchcase(name, pattern) for pattern in patterns)
    }


def _mounts(spec: Json, statuses: list[Json]) -> dict[str, Mounts]:
    vanishing = {
        volume["name"]: what
        for volume in spec.get("volumes", ())
        for key, what in _VANISHING_VOLUMES.items()
        if key in volume
    }
    by_name = {
        container["name"]: (
            ("/", "its container's own file system"),
            *(
                (m["mountPath"], vanishing.get(m["name"]))
                for m in container.get("volumeMounts", ())
            ),
        )
        for container in (*spec.get("initContainers", ()), *spec["containers"])
    }
    if len(by_name) == 1:
        return {"": by_name.popitem()[1]}
    started = (each for each in statuses if each.get("containerID") and each["name"] in by_name)
    return {each["containerID"].rpartition("/")[2]: by_name[each["name"]] for each in started}


def _stops(
    raw: Json, statuses: list[Json], started: float, ended: float | None
) -> Iterator[PodStop]:
    """Yield every reason that the pod shows for a stop of its containers."""
    metadata, status, name = raw["metadata"], raw.get("status") or {}, raw["metadata"]["name"]
    deleted = seconds(metadata.get("deletionTimestamp"))
    # That timestamp is the end of the grace period, and the deletion began at its start.
    deleted = deleted and deleted - (metadata.get("deletionGracePeriodSeconds") or 0)
    if status.get("reason") in ("Evicted", "DeadlineExceeded"):
        kind = "evicted" if status["reason"] == "Evicted" else "time_limit"
        text = f"pod {name}: {reason_in(status)}"
        yield PodStop(kind=kind, time=ended or deleted or started, text=text)
    elif disruption := true_conditions(raw).get("DisruptionTarget"):
        is_preempted = "preempt" in reason_in(disruption).lower()
        yield PodStop(
            kind="preempted" if is_preempted else "evicted",
            time=seconds(disruption.get("lastTransitionTime")) or started,
            text=f"pod {name}: {reason_in(disruption)}",
        )
    elif deleted:
        yield PodStop(kind="deleted", time=deleted, text=f"pod {name} was deleted")
    elif status.get("phase") == "Failed" and status.get("reason"):  # the kubelet has rejected it
        yield PodStop(kind="start_error", time=started, text=f"pod {name}: {reason_in(status)}")
    for container in statuses if not deleted else ():
        if stop := _container_stop(name, container, started):
            yield stop


def _container_stop(pod: str, status: Json, started: float) -> PodStop | None:
    what, waiting = f"container {status['name']} of pod {pod}", dig(status, "state", "waiting")
    if waiting and waiting.get("reason") in _CANNOT_START:
        return PodStop(kind="start_error", time=started, text=f"{what}: {reason_in(waiting)}")
    last = dig(status, "state", "terminated") or dig(status, "lastState", "terminated")
    if not last or not (code := last.get("exitCode")):
        return None
    # The message is left out unless the runtime wrote it, because it can be the end of the log.
    reason = last.get("reason")
    kind, text = "exited", f"{what} exited with status {code}"
    if reason == "OOMKilled":
        kind, text = "host_oom", f"{what} was OOMKilled"
    elif reason == "StartError":
        kind, text = "start_error", f"{what}: {reason_in(last)}"
    # The kubelet can show a container as terminated for most of its back-off.
    keeps_ending = status.get("restartCount", 0) >= _LOOP_RESTARTS and "running" not in status.get(
        "state", ()
    )
    if keeps_ending or dig(waiting, "reason") == "CrashLoopBackOff":
        kind = "crash_loop" if kind == "exited" else kind
        text += ", and is in a crash loop (CrashLoopBackOff)"
    container = last.get("containerID", "").rpartition("/")[2] if kind != "start_error" else None
    time = seconds(last.get("finishedAt")) or started
    return PodStop(kind=kind, time=time, text=text, container=container or None)
