"""What is kept of a workload's own object and of a node. Whole objects would fill the memory."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from collectors.config import KubernetesSettings
from collectors.events import JobState
from collectors.host.masking import mask
from collectors.schedulers.kubernetes.api import Json
from collectors.schedulers.kubernetes.kinds import KINDS, Kind
from collectors.schedulers.kubernetes.metadata import owners_named, settings_in

DRAIN_REASON = "gpuward/drain-reason"  # an annotation of a node

_MAX_ID_CHARACTERS = 256
_MAX_TEXT_CHARACTERS = 300
_FINISHED = ("Complete", "Completed", "Succeeded", "SUCCEEDED")
_FAILED = ("Failed", "FailureTarget", "FAILED", "Terminated")


class Ref(NamedTuple):
    """Identifies one object."""

    api_version: str
    kind: str
    namespace: str
    name: str
    uid: str

    @property
    def known_kind(self) -> Kind | None:
        return KINDS.get((self.api_version.rpartition("/")[0], self.kind))

    @property
    def id(self) -> str:
        """The id of its job, `namespace/name`."""
        return f"{self.namespace}/{self.name}"[:_MAX_ID_CHARACTERS]


@dataclass(frozen=True, slots=True)
class Controller:
    """An object that owns pods, directly or not, such as a Job."""

    uid: str
    parent: Ref | None
    owners: dict[str, str]  # by the key that names each
    settings: dict[str, str]
    created: float
    under_kueue: bool
    is_stopped: bool  # it is suspended, aborted, scaled to 0 or being deleted
    replicas: int
    final_state: JobState | None
    message: str  # the reason for `final_state`
    ends_by: float | None  # when its `activeDeadlineSeconds` run out


@dataclass(frozen=True, slots=True)
class Node:
    """A node of the cluster."""

    name: str
    cordoned: str | None  # why, if it is
    is_ready: bool
    shares_gpus: bool  # its device plugin hands out each GPU several times


def dig(raw: object, *keys: str) -> Any:
    """Return the value at a path of keys, or None if there is none."""
    for key in keys:
        raw = raw.get(key) if isinstance(raw, dict) else None
    return raw


def seconds(timestamp: str | None) -> float | None:
    """Convert a time of the API to Unix seconds. An unset one may be written as the year 1970."""
    return max(0, datetime.fromisoformat(timestamp).timestamp()) or None if timestamp else None


def true_conditions(raw: Json) -> dict[str, Json]:
    """Return the object's conditions that hold, by type."""
    conditions = dig(raw, "status", "conditions") or ()
    return {each.get("type"): each for each in conditions if each.get("status") == "True"}


def reason_in(status: Json) -> str:
    """Return the reason and the message of a status or a condition, on one short line."""
    text = ": ".join(filter(None, (status.get("reason"), status.get("message"))))
    return mask(" ".join(text.split()))[:_MAX_TEXT_CHARACTERS].rstrip(".")


def parent_of(metadata: Json) -> Ref | None:
    """Return the object's controller, unless that is a CronJob, or the node of a static pod."""
    for each in metadata.get("ownerReferences") or ():
        if each.get("controller") and each["kind"] not in ("CronJob", "Node"):
            namespace = metadata["namespace"]
            return Ref(each["apiVersion"], each["kind"], namespace, each["name"], each["uid"])
    return None


def parse_controller(kind: Kind, settings: KubernetesSettings, raw: Json) -> Controller:
    metadata = raw["metadata"]
    annotations, labels = metadata.get("annotations") or {}, metadata.get("labels") or {}
    # Volcano and Ray give their state in a field, and the others in conditions.
    phase = dig(raw, "status", "state", "phase") or dig(raw, "status", "jobStatus")
    states: dict[str, Json] = {phase: {}} | true_conditions(raw)
    failure = next((states[name] for name in _FAILED if name in states), None)
    final_state: JobState | None = None
    if failure is not None:
        final_state = "time_limit" if failure.get("reason") == "DeadlineExceeded" else "failed"
    elif not states.keys().isdisjoint(_FINISHED):
        final_state = "finished"
    replicas = dig(raw, "spec", "replicas") if kind.stopping == "scale" else None
    is_stopped = replicas == 0 or phase in ("Aborting", "Aborted") or dig(raw, "spec", *kind.field)
    started = seconds(dig(raw, "status", "startTime"))
    limit_s = dig(raw, "spec", *kind.field[:-1], "activeDeadlineSeconds")
    return Controller(
        uid=metadata["uid"],
        parent=parent_of(metadata),
        owners=owners_named(annotations, labels, settings.owner_keys),
        settings=settings_in(annotations),
        created=seconds(metadata.get("creationTimestamp")) or 0,
        under_kueue="kueue.x-k8s.io/queue-name" in labels,
        is_stopped=bool(is_stopped or metadata.get("deletionTimestamp")),
        replicas=replicas or 0,
        final_state=final_state,
        message=reason_in(failure or {}),
        ends_by=started + limit_s if started and limit_s else None,
    )


def parse_node(raw: Json) -> Node:
    metadata = raw["metadata"]
    reason = dig(metadata, "annotations", DRAIN_REASON)
    cordoned = f"cordoned: {reason[:_MAX_TEXT_CHARACTERS]}" if reason else "cordoned"
    return Node(
        name=metadata["name"],
        cordoned=cordoned if dig(raw, "spec", "unschedulable") else None,
        is_ready="Ready" in true_conditions(raw),
        shares_gpus=(dig(metadata, "labels", "nvidia.com/gpu.replicas") or "1") not in ("0", "1"),
    )
