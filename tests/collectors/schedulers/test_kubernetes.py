"""The queue that Kubernetes gives, from objects that were recorded on a real cluster."""

import time
from datetime import UTC, datetime

import pytest

from collectors.config import CollectorSettings
from collectors.requests import DrainNode, EndJob
from collectors.schedulers.base import NO_SCHEDULER
from collectors.schedulers.commands import local_command
from collectors.schedulers.kubernetes.containers import Container, container_in_cgroup
from collectors.schedulers.kubernetes.metadata import NO_OWNER, settings_in
from collectors.schedulers.kubernetes.objects import Ref
from collectors.schedulers.poller import JobPoller
from tests.support.kubernetes_api import ApiStandIn, changed, recorded
from tests.support.processes import needs_module, until

pytestmark = needs_module("lightkube")

RUNNING = recorded("Pod", "running")


@pytest.fixture
async def api(tmp_path, monkeypatch):
    api = ApiStandIn()
    await api.start(tmp_path / "kubeconfig")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    api.objects |= {"nodes": recorded("Node"), "events": recorded("Event"), "pods": [RUNNING]}
    yield api
    await api.stop()


@pytest.fixture
async def connect(api):
    pollers = []

    def connect(poll_scheduler=True, **kubernetes):
        settings = CollectorSettings(
            scheduler="kubernetes",
            node="gpu1",
            poll_scheduler=poll_scheduler,
            kubernetes=kubernetes,
        )
        pollers.append(JobPoller(settings, local_command, time.time))
        return pollers[-1]

    yield connect
    for poller in pollers:
        await poller.close()


async def jobs_of(poller):
    """By name. None if the poll failed."""
    for event in await poller.poll():
        return {job.id.removeprefix("vision/"): job for job in event.jobs}
    return None


def owned_by(kind, api_version, name):
    reference = {"kind": kind, "apiVersion": api_version, "name": name, "uid": f"uid-{name}"}
    return {"ownerReferences": [reference | {"controller": True}]}


def controller(name, **metadata):
    common = {"namespace": "vision", "resourceVersion": "1"}
    return changed({"metadata": common, "spec": {}}, name, **metadata)


async def test_each_recorded_pod_has_its_state_and_its_cause(api, connect):
    api.objects["pods"] = recorded("Pod")
    jobs = await jobs_of(connect())
    assert {
        name: (job.state, *(s.kind for s in job.workload.stops)) for name, job in jobs.items()
    } == {
        "running": ("running",),
        "no-room": ("pending",),
        "finished": ("finished",),
        "oom": ("failed", "host_oom"),
        "evicted": ("failed", "evicted", "exited"),
        "evicted-exit-0": ("finished", "evicted"),
        "deadline": ("failed", "time_limit", "exited"),
        "bad-command": ("failed", "start_error"),
        "no-image": ("running", "start_error"),
        "crash-loop": ("running", "crash_loop"),
    }
    assert (jobs["running"].gpus, jobs["no-room"].gpus) == ({"gpu1": 2}, {})
    assert "EmptyDir" in jobs["evicted-exit-0"].workload.stops[0].text


@pytest.mark.parametrize(
    ("on_job", "on_pod", "namespaces", "owner"),
    [
        ({}, {}, {}, NO_OWNER),
        ({}, {}, {"vision": "cy"}, "cy"),
        ({}, {"labels": {"owner": "bo"}}, {"vision": "cy"}, "bo"),
        ({"labels": {"owner": "ana"}}, {"labels": {"owner": "bo"}}, {}, "ana"),
        (
            {"labels": {"owner": "ana"}},
            {"annotations": {"gpuward/owner": "b@x.org"}},
            {},
            "b@x.org",
        ),
        ({"annotations": {"owner": "<!channel> the vision team"}}, {}, {}, NO_OWNER),
    ],
)
async def test_whose_it_is(api, connect, on_job, on_pod, namespaces, owner):
    api.objects["jobs"] = [controller("llama", **on_job)]
    api.objects["pods"] = [changed(RUNNING, "a", **on_pod | owned_by("Job", "batch/v1", "llama"))]
    assert (await jobs_of(connect(namespace_owners=namespaces)))["llama"].user == owner


async def test_pods_belong_to_their_topmost_controller_but_not_to_a_cron_job(api, connect):
    api.objects["rayjobs"] = [controller("tune")]
    api.objects["rayclusters"] = [controller("tune-x", **owned_by("RayJob", "ray.io/v1", "tune"))]
    api.objects["jobs"] = [controller("nightly-1", **owned_by("CronJob", "batch/v1", "nightly"))]
    api.objects["pods"] = [
        *(changed(RUNNING, n, **owned_by("RayCluster", "ray.io/v1", "tune-x")) for n in "ab"),
        changed(RUNNING, "c", **owned_by("Job", "batch/v1", "nightly-1")),
        changed(RUNNING, "d", **owned_by("Workflow", "argoproj.io/v1alpha1", "flow")),
    ]
    jobs = await jobs_of(connect())
    assert {n: (j.gpus["gpu1"], j.aliases, j.workload.stopping) for n, j in jobs.items()} == {
        "tune": (4, ["vision/tune-x"], "suspend"),
        "nightly-1": (2, [], "suspend"),
        "flow": (2, [], None),
    }


async def test_a_job_that_is_deleted_and_made_again(api, connect):
    def stamp(seconds_ago):
        return datetime.fromtimestamp(int(time.time() - seconds_ago), UTC).isoformat()

    old = controller("llama", labels={"owner": "ana"}, creationTimestamp=stamp(300))
    of_old = owned_by("Job", "batch/v1", "llama")
    api.objects |= {"jobs": [old], "pods": [changed(RUNNING, "a", **of_old)]}
    poller = connect()
    await jobs_of(poller)
    await until(lambda: api.is_watched("jobs") and api.is_watched("pods"))

    async def llama(condition):
        async def probe():
            job = (await jobs_of(poller))["llama"]
            return condition(job) and job

        return await until(probe)

    api.send("jobs", "DELETED", old)
    api.send("pods", "MODIFIED", changed(RUNNING, "a", deletionTimestamp=stamp(0), **of_old))
    await until(lambda: list(poller.kubernetes.cluster.deleted_from(Ref(*[""] * 4, "uid-llama"))))
    assert (await llama(lambda job: job.workload.stops)).user == "ana"

    new = {"uid": "new", "creationTimestamp": stamp(0)}
    of_new = {"ownerReferences": [of_old["ownerReferences"][0] | {"uid": "new"}]}
    api.send("jobs", "ADDED", controller("llama", labels={"owner": "ana"}, **new))
    api.send("pods", "ADDED", changed(RUNNING, "b", creationTimestamp=stamp(0), **of_new))
    job = await llama(lambda job: job.gpus == {"gpu1": 4})
    assert [stop.kind for stop in job.workload.stops] == ["deleted"]

    asked = {"asked_s_ago": 0, "pending": False, "abruptly": False, "expires": 0, "run_age_s": 60}
    answer = await poller.end(EndJob(id="1", run="r", job="vision/llama", user="ana", **asked))
    assert (answer.job_over, answer.note) == (True, "Job vision/llama is deleted.")


async def test_it_watches_and_does_not_list_again(api, connect):
    poller = connect()
    await poller.poll()
    await until(lambda: api.is_watched("pods"))
    api.send("pods", "BOOKMARK", {"metadata": {"resourceVersion": "7"}})
    api.send("pods", "ADDED", changed(RUNNING, "new", annotations={"note": "a\x85b"}))

    async def has_it():
        return "new" in await jobs_of(poller)

    await until(has_it)
    assert ["watch" in query for plural, query in api.requests if plural == "pods"] == [False, True]


async def test_an_outage_is_no_empty_queue_and_an_expired_watch_misses_nothing(api, connect):
    api.status, poller = 503, connect()
    assert await jobs_of(poller) is None
    assert "503: it is down" in poller.health.detail
    api.status = None
    assert list(await until(lambda: jobs_of(poller))) == ["running"]

    await until(lambda: api.is_watched("pods"))
    api.objects["pods"] = [changed(RUNNING, f"new-{number}") for number in range(260)]
    api.send("pods", "ERROR", {"code": 410, "message": "too old resource version"})

    async def has_caught_up():
        jobs = await jobs_of(poller)  # an expired watch is no outage, so this is never None
        return len(jobs) == 261 and jobs["running"].state == "cancelled"

    await until(has_caught_up)


async def test_a_nodes_collector_asks_only_for_its_own_pods(api, connect):
    poller = connect(poll_scheduler=None)
    await poller.check_pods()
    await until(lambda: api.is_watched("pods"))
    facts = poller.kubernetes.facts_of(Container(RUNNING["metadata"]["uid"], "0" * 64))
    assert (facts.job, dict(facts.mounts)["/scratch"]) == ("vision/running", "an emptyDir volume")
    answer = await poller.drain(DrainNode(id="1", run="gpu1", expires=0, reason="fan"))
    assert answer.refusal == NO_SCHEDULER
    asked = {(plural, query["fieldSelector"]) for plural, query in api.requests}
    assert asked == {("pods", "spec.nodeName=gpu1")}


async def test_without_credentials_it_says_what_to_set(connect, monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "missing"))
    poller = connect()
    assert await jobs_of(poller) is None
    assert "KUBECONFIG" in poller.health.detail


@pytest.mark.parametrize(
    "key", ["GPUWARD_STALL_AFTER", "gpuward/stall-after", "gpuward.io/GPUWARD_STALL_AFTER"]
)
def test_the_spellings_of_a_setting(key):
    assert settings_in({key: " 5m", "gpuwarden/quiet": "1"}) == {"STALL_AFTER": "5m"}


UID, ID = "0f0e0d0c-1111-2222-3333-444455556666", "ab" * 32
SLICE = f"kubepods-burstable-pod{UID.replace('-', '_')}.slice"


@pytest.mark.parametrize(
    ("line", "is_in_pod"),
    [
        (f"4:memory:/kubepods/besteffort/pod{UID}/{ID}", True),
        (f"0::/../../pod{UID}/{ID}", True),
        (f"0::/kubepods.slice/{SLICE}/cri-containerd-{ID}.scope", True),
        (f"0::/kubepods.slice/{SLICE}/crio-{ID}.scope/container", True),
        (f"0::/system.slice/containerd.service/{SLICE}:cri-containerd:{ID}", True),
        (f"0::/kubepods/pod{UID}/{ID}/pod{UID.replace('1', '9')}/{'c' * 64}", True),
        (f"0::/user.slice/user-1000.slice/pod{UID}/{ID}", False),
        (f"0::/system.slice/docker-{ID}.scope", False),
    ],
)
def test_the_pod_in_a_cgroup(line, is_in_pod):
    assert container_in_cgroup(line) == (Container(UID, ID) if is_in_pod else None)
