"""Claims on the command line, beside a real bot and its collector."""

import json
import os
import subprocess

import pytest

from tests.standins.nvml import Gpu
from tests.support.processes import until
from tests.support.serve import Served

pytestmark = pytest.mark.heavy


async def test_claim_list_and_release_across_a_kill(children, nvml, tmp_path):
    nvml.set([Gpu()] * 4)
    bot = await Served(children, tmp_path, env=nvml.env).start()
    await until(lambda: bot.get("/v1/gpus"), 60)

    made = await bot.cli("claim", 2, "8h", "$(false)", env=os.environ | {"SUDO_USER": "ana"})
    assert "Claimed gpu1 GPU 0,1" in made.stderr
    script = f"{made.stdout}printenv CUDA_DEVICE_ORDER CUDA_VISIBLE_DEVICES"
    assert subprocess.check_output(["sh", "-ec", script]) == b"PCI_BUS_ID\n0,1\n"
    bot.kill()
    await bot.start()

    taken = await bot.cli("claim", "gpu1", "1-2", "1h", "--user", "bo", "--json")
    assert taken.returncode == 1 and "claimed by ana" in json.loads(taken.stdout)["title"]
    refused = await bot.cli("release", "gpu1", 1, "--user", "bo")
    assert refused.returncode == 1 and "--force" in refused.stderr
    assert (await bot.cli("release", "gpu1", 1, "--force")).returncode == 0
    (left,) = json.loads((await bot.cli("claims", "--json")).stdout)
    assert (left["user"], left["gpus"], left["note"]) == ("ana", [0], "$(false)")
