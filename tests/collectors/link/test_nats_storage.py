"""Real NATS servers that have less storage than the stream asks for."""

import asyncio
import time

import pytest

from bot.config import Config
from bot.doctor.network import check_nats
from collectors.events import ProgressEvent
from tests.support.processes import until

pytestmark = pytest.mark.heavy

LOGIN = {"nats_user": "a", "nats_password": "secret-a"}


def account(limits):
    user = "users: [{user: a, password: secret-a}]"
    return f"accounts {{ A {{ jetstream {{ {limits} }}, {user} }} }}"


def step():
    return ProgressEvent(time=time.time(), node="gpu2", run="a", step=7)


async def diagnose(servers):
    config = Config(server={"nats_url": servers.url, **LOGIN})
    (result,) = [each async for each in check_nats(config)]
    return result


@pytest.mark.parametrize(
    ("setup", "size_mib"),
    [
        pytest.param({"limits": "max_file_store: 1G"}, 512, id="server"),
        pytest.param({"settings": account("max_file: 512M")}, 256, id="account"),
        pytest.param({"settings": account("disk_max_stream_bytes: 512M")}, 256, id="stream"),
    ],
)
async def test_the_stream_is_as_large_as_fits(servers, idle_hub, dial, caplog, setup, size_mib):
    await servers.start(**setup)
    before = await diagnose(servers)
    assert (before.status, f"will hold {size_mib} MiB" in before.text) == ("note", True)

    hub = await idle_hub.start(nats_url=servers.url, **LOGIN)
    await dial(bot_url=servers.url, **LOGIN).publish(step())
    assert await until(hub.applied_steps) == [7]
    async with servers.client("a") as client:
        (stream,) = await client.jetstream().streams_info()
    assert (stream.config.name, stream.config.max_bytes) == ("GPUWARD", size_mib * 2**20)
    assert f"Created the stream GPUWARD with {size_mib} MiB" in caplog.text
    after = await diagnose(servers)
    assert (after.status, f"only {size_mib} MiB" in after.text) == ("note", True)


async def test_a_cluster_with_little_storage_still_keeps_three_replicas(servers, idle_hub):
    await servers.start(3, limits="max_file_store: 1G")
    await idle_hub.start(nats_url=servers.url)
    config = (await servers.stream())["config"]
    assert (config["max_bytes"], config["num_replicas"]) == (512 * 2**20, 3)


async def test_with_no_room_at_all_everyone_names_the_setting(servers, idle_hub, dial, caplog):
    await servers.start(limits="max_file_store: 10M")
    result = await diagnose(servers)
    assert (result.status, "max_file_store" in result.mend) == ("problem", True)

    starting = asyncio.create_task(idle_hub.start(nats_url=servers.url))
    await dial(bot_url=servers.url).publish(step())

    def complaints():
        return {line.split(" GPUWARD")[0] for line in caplog.messages if "max_file_store" in line}

    await until(lambda: complaints() == {"Cannot read the stream", "The stream"})
    starting.cancel()  # it waits for the bot to read the stream
