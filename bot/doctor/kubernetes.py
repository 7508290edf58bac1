"""Checks that Kubernetes answers, and that gpuward has the rights that it needs there."""

from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing

from bot.doctor.result import Result, counted, listed, note, ok, problem
from collectors.config import CollectorSettings
from collectors.schedulers.base import SchedulerError
from collectors.schedulers.kubernetes.api import Api, ApiError
from collectors.schedulers.kubernetes.kinds import KINDS, POD
from collectors.schedulers.kubernetes.metadata import NO_OWNER
from collectors.schedulers.kubernetes.scheduler import Kubernetes

_Right = tuple[str, str, str]  # a verb, an API group and a resource

_READ = ("list", "watch")
_GRANT = "Grant that in a ClusterRole; docs/kubernetes.md has the rules."
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


async def check_kubernetes(settings: CollectorSettings) -> AsyncIterator[Result]:
    """Check the rights of the bot or, if `bot_url` is set, those of a node's collector."""
    is_bot = not settings.bot_url
    polls = bool(settings.poll_scheduler) or (is_bot and settings.poll_scheduler is None)
    if is_bot and not (settings.enabled and polls):
        text = "Nothing here watches the cluster, so no workload can be suspended or drained."
        yield note("scheduler", text, "Leave collector.enabled and collector.poll_scheduler unset.")
        return
    try:
        async with aclosing(Api()) as api:
            resources = ("pods", "nodes") if polls else ("pods",)
            needed = [(verb, "", resource) for resource in resources for verb in _READ]
            if missing := await _missing(api, needed):
                yield problem("scheduler", f"Kubernetes does not let gpuward {missing}.", _GRANT)
                return
            if not polls:
                yield await _check_own_node(api, settings.node)
                return
            for result in [*await _check_queue(settings), *await _check_rights(api, settings)]:
                yield result
    except SchedulerError as error:
        fix = "Check that `kubectl get pods -A` works here, with the same credentials."
        yield problem("scheduler", f"{str(error).rstrip('.')}.", fix)


async def _check_own_node(api: Api, node: str) -> Result:
    count = 0
    async for page in api.pages("/api/v1/pods", {"fieldSelector": f"spec.nodeName={node}"}):
        count += len(page["items"] or ())
    if count:
        return ok("scheduler", f"Kubernetes answers, with {counted(count, 'pod')} on {node}.")
    fix = "Check that collector.node is the name that `kubectl get nodes` shows."
    return note("scheduler", f"Kubernetes answers, but has no pod on {node}.", fix)


async def _check_queue(settings: CollectorSettings) -> list[Result]:
    async with aclosing(Kubernetes(settings.model_copy(update={"poll_scheduler": True}))) as client:
        queue = await client.queue()
    live = [job for job in queue.jobs if not job.is_over]
    size = f"{counted(len(queue.nodes), 'node')} and {counted(len(live), 'workload')} on GPUs"
    results = [ok("scheduler", f"Kubernetes answers, with {size}.")]
    if unowned := [job.id for job in live if job.user == NO_OWNER]:
        text = f"No owner is named for {listed(unowned)}, so only admins can act there."
        fix = "Set a label of collector.kubernetes.owner_keys, or fill in its namespace_owners."
        results.append(note("scheduler", text, fix))
    return results


async def _check_rights(api: Api, settings: CollectorSettings) -> list[Result]:
    """Check the rights over those kinds of workload that the cluster has."""
    groups = {kind.group for kind in KINDS.values() if kind is not POD} | {"kueue.x-k8s.io"}
    present = {group for group in groups if await _has_group(api, group)}
    kinds = [kind for kind in KINDS.values() if kind.group in present]
    reads = [(verb, kind.group, kind.plural) for kind in kinds for verb in _READ]
    reads += [(verb, "", "events") for verb in _READ]
    writes = [("patch", "", "nodes"), POD.right, *(kind.right for kind in kinds)]
    if "kueue.x-k8s.io" in present:
        writes += [(verb, "kueue.x-k8s.io", "workloads") for verb in ("list", "patch")]
    results = []
    if missing := await _missing(api, reads):
        text = f"gpuward may not {missing}, so it can miss owners and the causes of endings."
        results.append(note("scheduler", text, _GRANT))
    if settings.allow_cancel and (missing := await _missing(api, writes)):
        text = f"gpuward may not {missing}, so some cancels, restarts or drains would fail."
        results.append(problem("scheduler", text, _GRANT))
    return results or [ok("scheduler", "gpuward has every right that it needs in Kubernetes.")]


async def _has_group(api: Api, group: str) -> bool:
    try:
        await api.send("GET", f"/apis/{group}")
    except ApiError:
        return False
    return True


async def _missing(api: Api, rights: Iterable[_Right]) -> str:
    """Return the rights that gpuward lacks, as in "list pods, patch jobs.batch"."""
    missing = []
    for verb, group, path in rights:
        resource, _, subresource = path.partition("/")
        wanted = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
        review = await api.send("POST", _REVIEWS, {"spec": {"resourceAttributes": wanted}})
        if not review["status"]["allowed"]:
            missing.append(f"{verb} {path}.{group}".rstrip("."))
    return ", ".join(missing)
