"""Runs, endings, cancels, restarts and drains on a real Kubernetes, through Slack.

Each test plays several workloads at once, since most of its time is spent waiting for the cluster.
"""

import asyncio
import json
import re
import socket
import time
from pathlib import Path

import pytest
import yaml

from bot.doctor.kubernetes import check_kubernetes
from collectors.config import CollectorSettings
from collectors.requests import EndJob
from collectors.schedulers.commands import local_command
from collectors.schedulers.poller import JobPoller
from tests.standins.nvml import gpu_uuid
from tests.support.kubernetes import poll, running_kubernetes
from tests.support.kubernetes_site import (
    OWNED,
    PYTHON,
    KubernetesSite,
    under_bash,
    with_exit_status,
)
from tests.support.processes import until

pytestmark = pytest.mark.heavy

GPUS = 12


@pytest.fixture(scope="module")
def kubernetes_cluster():
    with running_kubernetes(gpus=GPUS) as cluster:
        yield cluster


@pytest.fixture
async def site(kubernetes, slack, nvml, children, tmp_path):
    site = KubernetesSite(kubernetes, slack, nvml, children, tmp_path)
    yield site
    site.stop()


def job(site, name, *options, labels=OWNED, **more):
    """A Job that fails with its first pod, and its pod's spec. A pod has 1 s to stop."""
    manifest = site.cluster.job(name, *options, labels=labels, **more)
    manifest["spec"]["backoffLimit"] = 0
    spec = manifest["spec"]["template"]["spec"]
    spec["terminationGracePeriodSeconds"] = 1
    return manifest, spec


def pod(name, spec, labels=OWNED):
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def on_a_volume(site, name, spec, mount_path):
    """Mount a folder that the trainer's user cannot reach from the host, as with a PVC."""
    folder = site.output_dir(name) / "volume"
    folder.parent.mkdir(mode=0o700)
    folder.mkdir()
    folder.chmod(0o777)
    spec["volumes"].append({"name": "saves", "hostPath": {"path": str(folder)}})
    spec["containers"][0]["volumeMounts"].append({"name": "saves", "mountPath": mount_path})
    return folder


async def test_a_cancel_saves_and_leaves_the_workload_stopped(site):
    await site.start()

    async def cancel(name, label="Save and cancel", user="U1"):
        await site.run(name)
        offer = await site.ask("/cancel", site.id(name), user)
        text = offer.text
        await site.slack.click(offer, label, user)
        return text

    async def saves(name, policy, status=0, shell=False, pods=1):
        out = site.output_dir(name)
        options = ("--on_sigterm", "save", "--save_seconds", 5, "--output_dir", out / "$(POD)")
        manifest, spec = job(site, name, *options, pods=pods)
        spec["restartPolicy"] = policy
        if status:
            with_exit_status(spec, status)
        if shell:
            under_bash(spec, f"touch {out}/went-on")
        await site.apply(manifest)
        await site.run(name, lambda run: run["step"] and len(run["gpus"]) == pods)
        assert "would be suspended" in await cancel(name)
        await site.says(name, r"Saved and cancelled.*checkpoint-\d+")
        await site.no_pods(name)
        found = await site.get(f"job/{name}")
        assert found["spec"]["suspend"]
        assert [each["type"] for each in found["status"]["conditions"]] == ["Suspended"]
        assert not found["status"].keys() & {"failed", "succeeded", "active"}
        assert len(list(out.glob("*/*/trainer_state.json"))) == len(list(out.iterdir())) == pods
        assert len(site.about(name)) == 1

    async def loses(name, folder, storage):
        manifest, spec = job(site, name, "--on_sigterm", "save", "--output_dir", folder)
        spec["volumes"].append({"name": "scratch", "emptyDir": {}})
        spec["containers"][0]["volumeMounts"].append({"name": "scratch", "mountPath": "/scratch"})
        await site.apply(manifest)
        assert f"would be lost: they are on {storage}" in await cancel(name)
        report = await site.says(name, "no new checkpoint could be verified")
        assert f"{folder}/checkpoint-" in report.text
        assert "deleted with its pod" in report.text
        assert not report.matches("Saved and|has saved")

    async def saves_below_its_working_folder():
        options = ("--on_sigterm", "save", "--saves_to", "out", "--save_every", 20)
        manifest, spec = job(site, "nested", *options)
        spec["containers"][0]["workingDir"] = "/train"
        on_a_volume(site, "nested", spec, "/train/out")
        await site.apply(manifest)
        await site.run("nested", lambda run: run["checkpoint"])
        assert "would be lost" not in await cancel("nested")
        await site.says("nested", r"Saved and cancelled.*Checkpoint: /train/out/checkpoint-\d+")

    async def deployment():
        _, spec = job(site, "serve")
        template = {"metadata": {"labels": OWNED}, "spec": spec | {"restartPolicy": "Always"}}
        body = {"selector": {"matchLabels": OWNED}, "template": template}
        kind = {"apiVersion": "apps/v1", "kind": "Deployment"}
        await site.apply(kind | {"metadata": {"name": "serve"}, "spec": body})
        assert "scaled to 0" in await cancel("serve", "Cancel now")
        await site.says("serve", "Cancelled")
        await site.no_pods("serve")

    async def bare_pod_with_no_owner():
        _, spec = job(site, "bare", user=0)
        await site.apply(pod("bare", spec | {"restartPolicy": "Always"}, labels={}))
        assert (await site.run("bare"))["user"] == "an unknown user"
        assert "not allowed" in (await site.ask("/cancel", site.id("bare"))).text
        assert "would be deleted" in await cancel("bare", "Cancel now", "U3")
        await site.says("bare", "Cancelled")
        await site.no_pods("bare")

    await asyncio.gather(
        saves("never-0", "Never", pods=2),
        saves("never-143", "Never", 143),
        saves("again-0", "OnFailure"),
        saves("again-143", "OnFailure", 143),
        saves("shell", "OnFailure", shell=True),
        loses("scratch", "/scratch/out", "an emptyDir volume"),
        loses("layer", "/tmp/out", "its container's own file system"),
        saves_below_its_working_folder(),
        deployment(),
        bare_pod_with_no_owner(),
    )


async def test_each_ending_has_its_cause(site):
    await site.start()

    async def ends(name, pattern, change=None, act=None, options=()):
        manifest, spec = job(site, name, *options)
        if change:
            change(manifest, spec)
        await site.apply(manifest)
        if act:
            await site.run(name)
            (found,) = await asyncio.to_thread(site.cluster.pods, f"job-name={name}")
            await act(found["metadata"]["name"])
        if pattern:
            await site.says(name, pattern)

    def little_memory(_, spec):
        code = "import time; print('step 1/9 loss 1', flush=True); time.sleep(6); b'x' * 2**30"
        spec["containers"][0]["command"] = [PYTHON, "-c", code]
        spec["containers"][0]["resources"]["limits"]["memory"] = "60Mi"

    def in_place(manifest, spec):
        manifest["spec"]["backoffLimit"], spec["restartPolicy"] = 9, "OnFailure"

    def never_on_a_gpu(manifest, spec):
        in_place(manifest, spec)
        spec["containers"][0]["command"] = ["sh", "-c", "echo no data in /x; exit 3"]

    def patch(name, spec):
        return lambda _: site.kubectl("patch", f"job/{name}", "--type=merge", f"-p={spec}")

    async def preempted():
        """The scheduler takes the pod's place for one with a higher priority."""

        def half_the_disk(_, spec):
            spec["containers"][0]["resources"]["limits"]["ephemeral-storage"] = half

        async def outrank(_):
            _, spec = job(site, "urgent", gpus=0)
            half_the_disk(None, spec)
            spec["containers"][0]["command"] = ["sleep", "600"]
            await site.apply(pod("urgent", spec | {"priorityClassName": "system-node-critical"}))

        node = await site.get("node/gpu1")
        half = int(node["status"]["allocatable"]["ephemeral-storage"].removesuffix("Ki")) * 600
        await ends("low", "was preempted", half_the_disk, outrank)

    await asyncio.gather(
        ends("done", "has finished", options=("--steps", 100)),
        ends("oom", "has failed.*OOMKilled", little_memory),
        ends(
            "late",
            "has failed.*DeadlineExceeded",
            act=patch("late", '{"spec":{"activeDeadlineSeconds":1}}'),
        ),
        ends("moved", "has failed.*EvictionByEvictionAPI", act=site.evict),
        ends("paused", None, act=patch("paused", '{"spec":{"suspend":true}}')),
        ends("loop", "CUDA out of memory", in_place, options=("--crash_at", 120)),
        ends("early", "has failed.*no data in /x.*status 3.*CrashLoopBackOff", never_on_a_gpu),
        preempted(),
    )
    (thread,) = [each for each in site.about("loop") if each.thread_ts is None]
    await site.slack.wait_for("CrashLoopBackOff", 120)
    await until(lambda: any(each.thread_ts == thread.ts for each in site.slack.messages), 120)
    assert [each for each in site.about("loop") if each.thread_ts is None] == [thread]
    assert [len(site.about(name)) for name in ("paused", "oom", "late", "early")] == [0, 1, 1, 1]
    assert not any(run["name"] == site.id("paused") for run in await site.bot.get("/v1/runs"))


async def test_with_a_collector_that_sees_only_pods(site):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    await site.start(collector_port=port)

    async def free_gpus(count):
        async def shown():
            return f"{count} of {GPUS} GPUs free" in (await site.ask("/gpus", "")).text

        await until(shown, 60)

    # A pod is a run, and its GPUs are taken, before it uses them. Its Job alone names its owner.
    site.off_gpus.add("hangs")
    manifest, _ = job(
        site, "hangs", "--hang_at", 20, pods=2, annotations={"gpuward/stall-after": "5s"}
    )
    await site.apply(manifest)
    assert (await site.run("hangs", lambda run: True))["user"] == "ana"
    await free_gpus(GPUS - 2)
    site.off_gpus.clear()
    await site.run("hangs", lambda run: len(run["gpus"]) == 2)
    assert len(await site.bot.get("/v1/runs")) == 1

    async def stalls():
        assert "U1" in (await site.says("hangs", "stalled")).mentions

    async def takes_every_gpu():
        _, spec = job(site, "greedy")
        every = ",".join(map(gpu_uuid, range(GPUS)))
        spec["containers"][0]["env"].append({"name": "USES", "value": every})
        await site.apply(pod("greedy", spec, {"owner": "bo"}))
        await site.slack.wait_for(f"bo is using more GPUs.*{GPUS} used / 1 requested", 60)
        await site.says("greedy", "GPU clash")
        await site.kubectl("delete", "pod/greedy")

    async def restarts():
        manifest, spec = job(
            site, "again", "--output_dir", "/out", "--resume", "--step_seconds", 0.1
        )
        out = on_a_volume(site, "again", spec, "/out")
        spec["containers"][0]["command"][1] = "/stand-ins/resumable_train.py"
        manifest["spec"]["template"]["metadata"] = {"annotations": {"GPUWARD_RESUMES": "1"}}
        await site.apply(manifest)
        await site.run("again", lambda run: (run["step"] or 0) > 45)
        offer = await site.ask("/gpus", f"restart {site.id('again')}")
        await site.slack.click(offer, "Save and restart")
        await site.says("again", "resumed.*from /out/checkpoint-")
        assert len((out / ".starts").read_text().splitlines()) == 2
        assert "failed" not in (await site.get("job/again"))["status"]

    await asyncio.gather(stalls(), restarts())
    await takes_every_gpu()
    assert not any(each.matches("(ana|unknown user) is using more") for each in site.slack.messages)

    assert "cordoned" in (await site.ask("/gpus", "drain gpu1 its fan", "U3")).text
    assert (await site.get("node/gpu1"))["spec"]["unschedulable"]
    await site.ask("/gpus", "undrain gpu1", "U3")
    await poll(lambda: "unschedulable" not in site.cluster.get("node/gpu1")["spec"], str)
    await free_gpus(GPUS - 3)
    await site.kubectl("cordon", "gpu1")
    await free_gpus(0)


# By kind: its group, and the `spec` that a cancel must leave. No controller of theirs runs here.
CUSTOM_KINDS = {
    "JobSet": ("jobset.x-k8s.io", {"suspend": True}),
    "PyTorchJob": ("kubeflow.org", {"runPolicy": {"suspend": True}}),
    "TrainJob": ("trainer.kubeflow.org", {"suspend": True}),
    "RayJob": ("ray.io", {"suspend": True}),
    "Job": ("batch.volcano.sh", {}),
    "Workflow": ("argoproj.io", {}),
}


def definition(kind, group, version="v1"):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
    names = {"kind": kind, "plural": f"{kind.lower()}s"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names['plural']}.{group}"},
        "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": versions},
    }


def create(cluster, kind, api_version, name, parent=None, spec=None, labels=None):
    metadata = {"name": name, "labels": labels or {}}
    if parent:
        own = {key: parent["metadata"][key] for key in ("name", "uid")} | {"controller": True}
        metadata["ownerReferences"] = [own | {key: parent[key] for key in ("apiVersion", "kind")}]
    manifest = {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec or {}}
    made = cluster.kubectl("create", "--filename=-", "--output=json", stdin=json.dumps(manifest))
    return json.loads(made)


def as_the_documented_bot(cluster, path):
    """Write a kubeconfig with the rights that docs/kubernetes.md gives the bot."""
    page = (Path(__file__).parents[2] / "docs/kubernetes.md").read_text()
    rules = yaml.safe_load(re.findall(r"```yaml\n(- \{apiGroups.*?)```", page, re.DOTALL)[1])
    name = cluster.namespace
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "rules": rules}
    cluster.apply(role | {"metadata": {"name": name}})
    config = yaml.safe_load(Path(cluster.env["KUBECONFIG"]).read_text())
    config["users"][0]["user"] = {"token": cluster.kubectl("create", "token", "default").strip()}
    path.write_text(json.dumps(config))
    account = f"--serviceaccount={name}:default"
    return lambda: cluster.kubectl(
        "create", "clusterrolebinding", name, f"--clusterrole={name}", account
    )


async def test_other_kinds_and_the_documented_rights(kubernetes, tmp_path, monkeypatch):
    kubernetes.apply(
        *(definition(kind, group) for kind, (group, _) in CUSTOM_KINDS.items()),
        definition("Command", "bus.volcano.sh", "v1alpha1"),
        definition("Workload", "kueue.x-k8s.io", "v1beta1"),
    )
    kubernetes.kubectl("wait", "--for=condition=Established", "crd", "--all")
    waiting = kubernetes.pod_spec(gpus=GPUS + 1)
    for kind, (group, _) in CUSTOM_KINDS.items():
        top = create(kubernetes, kind, f"{group}/v1", kind.lower(), labels=OWNED)
        if kind == "TrainJob":
            top = create(kubernetes, "JobSet", "jobset.x-k8s.io/v1", "trainjob", top)
        create(
            kubernetes, "Pod", "v1", kind.lower(), top, waiting, OWNED if kind == "Workflow" else {}
        )
    in_queue = OWNED | {"kueue.x-k8s.io/queue-name": "main"}
    top = create(kubernetes, "JobSet", "jobset.x-k8s.io/v1", "queued", labels=in_queue)
    create(kubernetes, "Pod", "v1", "queued", top, waiting)
    of_job = {"kueue.x-k8s.io/job-uid": top["metadata"]["uid"]}
    create(kubernetes, "Workload", "kueue.x-k8s.io/v1beta1", "queued", top, labels=of_job)

    grant = as_the_documented_bot(kubernetes, tmp_path / "kubeconfig")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    settings = CollectorSettings(scheduler="kubernetes", poll_scheduler=True)

    async def doctor_says(text):
        return text in str([result async for result in check_kubernetes(settings)])

    assert await doctor_says("does not let gpuward list pods")
    grant()
    await until(lambda: doctor_says("every right"), 60)

    poller = JobPoller(settings, local_command, time.time)

    async def end(name, user="ana"):
        asked = {"asked_s_ago": 0, "pending": True, "abruptly": True, "expires": 0}
        job_id = f"{kubernetes.namespace}/{name}"
        return await poller.end(EndJob(id="1", run="r", job=job_id, user=user, **asked))

    try:
        assert (await end("jobset", "bo")).refusal == "it belongs to ana"
        answers = {name: await end(name) for name in (*map(str.lower, CUSTOM_KINDS), "queued")}
        assert (await end("job")).job_over is False  # a repeat does no harm
    finally:
        await poller.close()
    assert "cannot suspend a Workflow" in answers.pop("workflow").refusal
    # None is called over while its pod is still there.
    assert {answer.job_over for answer in answers.values()} == {False}
    for kind, (group, spec) in CUSTOM_KINDS.items():
        assert kubernetes.get(f"{kind.lower()}s.{group}/{kind.lower()}")["spec"] == spec
    assert (
        kubernetes.get("jobsets/trainjob")["spec"] == kubernetes.get("jobsets/queued")["spec"] == {}
    )
    assert kubernetes.get("workloads/queued")["spec"] == {"active": False}
    (command,) = kubernetes.get("commands")["items"]
    assert (command["action"], command["target"]["name"]) == ("AbortJob", "job")
