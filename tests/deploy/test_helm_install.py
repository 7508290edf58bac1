"""The Helm chart, installed on a real cluster and used through Slack."""

import asyncio
import re
from urllib.parse import urlsplit

import psutil
import pytest

from tests.standins.nvml import Gpu
from tests.support.helm import Release
from tests.support.kubernetes import poll, running_kubernetes
from tests.support.processes import until

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

SETTINGS = {
    "slack": {"users": {"ana": "U1", "bo": "U2"}, "admins": ["U3"]},
    "collector": {"interval": 1, "kubernetes": {"namespace_owners": {"default": "bo"}}},
}
WAIT_S = 120


@pytest.fixture
def cluster(slack):
    with running_kubernetes(host_ports=[urlsplit(slack.api_url).port]) as started:
        yield started


@pytest.fixture
def release(cluster, slack, nvml):
    nvml.set([Gpu()] * cluster.gpu_count)
    made = Release(cluster, slack, nvml)
    yield made
    # pytest shows these if the test fails.
    print(made.describe(), *(message.text for message in slack.messages), sep="\n\n")


# One test, since each worker that was given another would start a cluster of its own.
async def test_the_chart_reports_a_hung_job_and_saves_and_stops_another(
    cluster, release, slack, nvml
):
    await install(cluster, release, slack)

    hangs = cluster.job("hangs", "--hang_at", 200, pods=2, labels={"gpuward/owner": "ana"})
    hangs["spec"]["template"]["metadata"] = {"annotations": {"gpuward/stall-after": "10s"}}
    saves = cluster.job("saves", "--on_sigterm", "save", "--output_dir", "$(POD)", pods=2)
    await asyncio.to_thread(cluster.apply, hangs, saves)
    nvml.set(cluster.gpus(await cluster.trainers("", count=4), in_pod=True))

    stall = await slack.wait_for("default/hangs.*stalled", WAIT_S, visibility="channel")
    assert stall.pings == {"U1"}
    await shows(slack, "", r"\bbo\b")
    await cancel_with_a_save(cluster, slack, nvml)

    # These two also give the Job's controller time to bring the pods back, if it is going to.
    await check_that_the_collectors_probe_can_fail(cluster, release)
    await check_that_the_state_outlasts_the_bot(release, slack)

    job = cluster.get("job/saves")
    assert job["spec"]["suspend"] and not job["status"].get("active")
    assert [trainer.pod[:5] for trainer in cluster.running_trainers()] == ["hangs", "hangs"]
    created = "--field-selector=involvedObject.name=saves,reason=SuccessfulCreate"
    assert len(cluster.get("events", created)["items"]) == 2
    in_channel = [m for m in slack.messages if m.visibility == "channel" and not m.thread_ts]
    assert [m for m in in_channel if not re.search("cancelled", m.text)] == [stall]
    assert "forbidden" not in release.describe().lower()


async def install(cluster, release, slack):
    # NVIDIA's GPU Operator makes this class.
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "runc"}
    cluster.apply(runtime | {"metadata": {"name": "nvidia"}})
    options = ("install", "--create-namespace")
    await asyncio.to_thread(release.helm, *options, values={"settings": SETTINGS})
    bot = await release.ready_pod("bot")
    await slack.connected(WAIT_S)
    await shows(slack, "", "No collector has reported yet")
    examined = await asyncio.to_thread(
        release.kubectl, "exec", "deploy/gpuward", "--", "gpuward", "doctor", check=False
    )
    assert "every right that it needs" in examined and "Not needed here" in examined, examined

    # The cluster has no DNS, and routes no Service. So the Service is checked by what it selects,
    # and an upgrade gives the collectors the bot's own address.
    def endpoints():
        (found,) = release.get("endpointslices")["items"]
        ready = [each for each in found["endpoints"] or () if each["conditions"]["ready"]]
        return ready and f"http://{ready[0]['addresses'][0]}:{found['ports'][0]['port']}"

    address = await poll(endpoints, release.describe)
    token = release.get("secret/gpuward-link")["data"]
    values = {"collector": {"settings": {"bot_url": address}}}
    await asyncio.to_thread(release.helm, "upgrade", values=values)
    assert release.get("secret/gpuward-link")["data"] == token
    await shows(slack, "", "4 of 4 GPUs free")
    assert (await release.ready_pod("collector"))["spec"]["runtimeClassName"] == "nvidia"
    assert (await release.ready_pod("bot"))["metadata"]["uid"] == bot["metadata"]["uid"]


async def shows(slack, text, pattern):
    """Repeats an admin's `/gpus TEXT` until its answer matches."""
    answers = []

    async def ask():
        answers.append(await (await slack.command("/gpus", text, "U3")).wait("", WAIT_S))
        return answers[-1].matches(pattern) or await asyncio.sleep(1)

    await until(ask, WAIT_S, what=lambda: answers[-1].text)


async def cancel_with_a_save(cluster, slack, nvml):
    """The Job has no owner's label, so it belongs to the owner of its namespace."""
    await shows(slack, "default/saves", r"Step: \d+.*Output: \S+, \S+")
    await (await slack.command("/cancel", "default/saves", "U1")).wait("not allowed", WAIT_S)
    offer = await (await slack.command("/cancel", "default/saves", "U2")).wait("", WAIT_S)
    pods = [trainer.pod for trainer in cluster.running_trainers("saves")]
    await slack.click(offer, "^Save", "U2")
    await poll(lambda: not cluster.running_trainers("saves"), cluster.describe)
    nvml.set(cluster.gpus(cluster.running_trainers(), in_pod=True))
    await slack.wait_for("Saved and cancelled.*default/saves", WAIT_S)
    assert len(pods) == 2
    for pod in pods:
        assert list(cluster.folder.glob(f"{pod}/checkpoint-*/trainer_state.json"))


async def check_that_the_collectors_probe_can_fail(cluster, release):
    pod = await release.ready_pod("collector")
    probe = " ".join(pod["spec"]["containers"][0]["livenessProbe"]["exec"]["command"])

    def passes():
        command = ("exec", pod["metadata"]["name"], "--", "sh", "-c", f"{probe}; echo $?")
        return release.kubectl(*command).strip() == "0"

    await poll(passes, release.describe)
    collector = next(filter(is_collector, cluster.processes()))  # parents come first
    collector.suspend()
    try:
        await poll(lambda: not passes(), release.describe)
        await asyncio.sleep(6)  # a collector that runs would have renewed its file by now
        assert not await asyncio.to_thread(passes)
    finally:
        collector.resume()


def is_collector(process):
    try:
        return "--alive-file" in process.cmdline()
    except psutil.NoSuchProcess:
        return False


async def check_that_the_state_outlasts_the_bot(release, slack):
    await asyncio.to_thread(
        release.kubectl, "delete", "pods", "-l", "app.kubernetes.io/component=bot"
    )
    await release.ready_pod("bot")
    await slack.connected(WAIT_S)
    await shows(slack, "history", "default/saves")
