"""Broken GPUs as an operator meets them: `gpuward serve` on the stand-in driver, and in Slack."""

import pytest

from tests.standins.nvml import Gpu
from tests.support.processes import until
from tests.support.serve import Served, slack_settings

pytestmark = pytest.mark.heavy


def gpus(letters, **fields):
    return [Gpu(uuid=f"GPU-{letter}", fields=fields.get(letter, {230: 0})) for letter in letters]


async def has_statuses(bot, **expected):
    seen = {}

    async def probe():
        seen.clear()
        seen.update({gpu["uuid"][4:]: gpu["status"] for gpu in await bot.get("/v1/gpus") or ()})
        return seen == expected

    await until(probe, 30, what=lambda: f"{seen}\n{bot.output}")


async def test_a_gpu_goes_missing_while_the_bot_is_down_and_another_needs_a_reset(machine, slack):
    machine.nvml.set(gpus("abcd"))
    bot = await machine.serve(slack_settings(slack) | {"rules.gpu_fault.missing_after": 1})
    await has_statuses(bot, a="free", b="free", c="free", d="free")
    bot.process.terminate()
    await until(lambda: bot.process.poll() is not None and not slack.sockets)

    machine.nvml.set(gpus("acd"))
    await bot.start()
    alert = await slack.wait_for("is missing", 30)
    assert "GPU 1 (GPU-b)" in alert.text
    await slack.connected()
    await (await slack.command("/gpus", "", "U1")).wait("3 of 4 GPUs free")
    await (await slack.click(alert, "Gone for good", "U1")).wait("only an admin")
    await (await slack.click(alert, "Gone for good", "U3")).wait("Marked GPU 1")
    await until(lambda: "Resolved" in alert.text)

    machine.nvml.set(gpus("acd", d={230: 1}))
    machine.nvml.xid(2, 119)
    await slack.wait_for(r"GPU 2 \(GPU-d\) reported Xid 119", 30)
    await has_statuses(bot, a="free", c="free", d="faulty")
    machine.nvml.set(gpus("acd"))
    await has_statuses(bot, a="free", c="free", d="free")
    await until(lambda: "Resolved" in alert.text)


async def test_a_bot_restarted_inside_a_job_does_not_miss_the_other_gpus(machine):
    machine.nvml.set(gpus("abcd"))
    bot = await machine.serve()
    await has_statuses(bot, a="free", b="free", c="free", d="free")
    bot.process.terminate()
    await until(lambda: bot.process.poll() is not None)

    machine.nvml.set(gpus("c"))
    in_job = machine.nvml.env | {"SLURM_JOB_ID": "7"}
    await has_statuses(await Served(machine.children, machine.folder, env=in_job).start(), c="free")


async def test_a_crash_is_reported_with_the_xid_that_came_with_it(machine):
    bot = await machine.serve()
    trainer = machine.start("toy_train.py", "--wait_for go --crash_at 1")
    machine.place([trainer.pid])
    await bot.run_where(lambda run: run["logs"])
    machine.nvml.xid(0, 31)
    (machine.folder / "go").touch()
    await bot.prints("has failed")
    await bot.prints("Its GPU reported Xid 31")
    assert "GPU fault" not in bot.output
