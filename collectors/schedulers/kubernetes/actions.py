"""Every change that gpuward makes to a cluster. Each is safe to repeat."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from collectors.events import Record
from collectors.requests import RefusedError
from collectors.schedulers.kubernetes.api import Api, ApiError, Json
from collectors.schedulers.kubernetes.kinds import Kind
from collectors.schedulers.kubernetes.objects import DRAIN_REASON, Ref
from collectors.schedulers.kubernetes.workloads import Workload

_KUEUE_VERSIONS = ("v1beta2", "v1beta1")
_WORTH_A_RETRY = (HTTPStatus.UNAUTHORIZED, HTTPStatus.TOO_MANY_REQUESTS)


class Switch(Record):
    """All that is needed to stop a workload and to start it again, even once it has no pods."""

    ref: Ref
    replicas: int
    under_kueue: bool

    @classmethod
    def of(cls, workload: Workload) -> "Switch":
        """Raises `RefusedError` if gpuward cannot tell how to stop the workload."""
        ref, top = workload.ref, workload.top
        if ref.known_kind is None:
            raise RefusedError(
                f"gpuward cannot suspend a {ref.kind}, so its controller may start it again. "
                f"Stop it with `kubectl -n {ref.namespace} delete {ref.kind.lower()} {ref.name}`"
            )
        if top is None:
            raise RefusedError(
                f"gpuward cannot read its {ref.kind}. Have an admin run `gpuward doctor`"
            )
        return cls(ref=ref, replicas=top.replicas, under_kueue=top.under_kueue)

    @property
    def kind(self) -> Kind:
        assert self.ref.known_kind
        return self.ref.known_kind

    def command(self, *, stop: bool) -> str:
        """Return the command by which a person would do what `set` does."""
        ref, kind = self.ref, self.kind
        kubectl, target = f"kubectl -n {ref.namespace}", f"{kind.name.lower()} {ref.name}"
        if kind.stopping == "scale":
            return f"{kubectl} scale {target} --replicas={0 if stop else self.replicas or 1}"
        if kind.stopping == "abort":
            return f"vcctl job {'suspend' if stop else 'resume'} -n {ref.namespace} -N {ref.name}"
        if self.under_kueue:
            return f"{kubectl} kueue {'stop' if stop else 'resume'} workload WORKLOAD"
        flag = "true" if stop else "false"
        for key in reversed(("spec", *kind.field)):
            flag = f'{{"{key}":{flag}}}'
        return f"{kubectl} patch {target} --type=merge -p '{flag}'"

    async def set(self, api: Api, *, stop: bool) -> None:
        """Stop the workload so that its controller deletes its pods, or start it again."""
        ref, kind = self.ref, self.kind
        path = f"/apis/{ref.api_version}/namespaces/{ref.namespace}/{kind.plural}/{ref.name}"
        with _refusals():
            if kind.stopping == "scale":
                replicas = 0 if stop else self.replicas
                await _patch(api, f"{path}/scale", ref.uid, {"replicas": replicas})
            elif kind.stopping == "abort":
                await self._tell_volcano(api, "AbortJob" if stop else "ResumeJob")
            elif not (self.under_kueue and await self._tell_kueue(api, active=not stop)):
                spec: Any = stop
                for key in reversed(kind.field):
                    spec = {key: spec}
                await _patch(api, path, ref.uid, spec)

    async def _tell_volcano(self, api: Api, action: str) -> None:
        ref = self.ref
        target = {"apiVersion": ref.api_version, "kind": ref.kind, "name": ref.name, "uid": ref.uid}
        command = {
            "apiVersion": "bus.volcano.sh/v1alpha1",
            "kind": "Command",
            "metadata": {"name": f"{action.lower()}-{ref.uid}", "ownerReferences": [target]},
            "action": action,
            "target": target,
        }
        path = f"/apis/bus.volcano.sh/v1alpha1/namespaces/{ref.namespace}/commands"
        with _allowing(HTTPStatus.CONFLICT):  # Volcano has not taken the earlier one yet
            await api.send("POST", path, command)

    async def _tell_kueue(self, api: Api, *, active: bool) -> bool:
        """Switch the job's Workload, since Kueue undoes `suspend`. False if there is none."""
        selector = {"labelSelector": f"kueue.x-k8s.io/job-uid={self.ref.uid}"}
        for version in _KUEUE_VERSIONS:
            path = f"/apis/kueue.x-k8s.io/{version}/namespaces/{self.ref.namespace}/workloads"
            found: list[Json] = []
            with _allowing(HTTPStatus.NOT_FOUND):
                async for page in api.pages(path, selector):
                    found += (each["metadata"] for each in page["items"])
            for each in found:
                await _patch(api, f"{path}/{each['name']}", each["uid"], {"active": active})
            if found:
                return True
        return False


async def delete_pod(api: Api, pod: Ref) -> None:
    path = f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}"
    with _refusals(), _allowing(HTTPStatus.NOT_FOUND):
        await api.send("DELETE", path, {"preconditions": {"uid": pod.uid}})


async def cordon(api: Api, node: str, reason: str | None) -> None:
    """Cordon a node and record why or, if `reason` is None, uncordon it."""
    patch = {
        "metadata": {"annotations": {DRAIN_REASON: reason}},
        "spec": {"unschedulable": reason is not None},
    }
    with _refusals():
        await api.send("PATCH", f"/api/v1/nodes/{node}", patch)


async def _patch(api: Api, path: str, uid: str, spec: Json) -> None:
    # With the UID, the patch fails if another object has taken the name.
    await api.send("PATCH", path, {"metadata": {"uid": uid}, "spec": spec})


@contextmanager
def _allowing(code: int) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.code != code:
            raise


@contextmanager
def _refusals() -> Iterator[None]:
    """Turn an error that a retry would meet again into a `RefusedError`."""
    try:
        yield
    except ApiError as error:
        if error.code >= HTTPStatus.INTERNAL_SERVER_ERROR or error.code in _WORTH_A_RETRY:
            raise
        raise RefusedError(str(error)) from None
