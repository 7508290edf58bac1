"""The kinds of workload that gpuward knows, and how each is stopped so that it stays stopped."""

from dataclasses import dataclass
from typing import Literal

Stopping = Literal["suspend", "scale", "abort", "delete"]


@dataclass(frozen=True)
class Kind:
    """One kind of workload."""

    group: str
    name: str
    plural: str
    stopping: Stopping
    field: tuple[str, ...] = ("suspend",)  # for "suspend": where the flag is in `spec`

    @property
    def right(self) -> tuple[str, str, str]:
        """The verb, API group and resource that stopping it needs."""
        if self.stopping == "abort":
            return "create", "bus.volcano.sh", "commands"
        if self.stopping == "scale":
            return "patch", self.group, f"{self.plural}/scale"
        return "delete" if self.stopping == "delete" else "patch", self.group, self.plural


POD = Kind("", "Pod", "pods", "delete")
# By API group and name. A CronJob is left out, because each of its Jobs is a run of its own.
KINDS = {
    (kind.group, kind.name): kind
    for kind in (
        POD,
        Kind("batch", "Job", "jobs", "suspend"),
        Kind("apps", "Deployment", "deployments", "scale"),
        Kind("apps", "ReplicaSet", "replicasets", "scale"),
        Kind("apps", "StatefulSet", "statefulsets", "scale"),
        Kind("jobset.x-k8s.io", "JobSet", "jobsets", "suspend"),
        Kind("kubeflow.org", "PyTorchJob", "pytorchjobs", "suspend", ("runPolicy", "suspend")),
        Kind("trainer.kubeflow.org", "TrainJob", "trainjobs", "suspend"),
        Kind("batch.volcano.sh", "Job", "jobs", "abort"),
        Kind("ray.io", "RayJob", "rayjobs", "suspend"),
        Kind("ray.io", "RayCluster", "rayclusters", "suspend"),
    )
}
