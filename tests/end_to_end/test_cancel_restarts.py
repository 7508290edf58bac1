"""The bot is killed in each stage of a cancel, under a remote collector and a real job."""

import pytest

from tests.support.dying import DYING_BOT, stored_stage
from tests.support.processes import until

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize(
    "stage",
    ["preparing", "signalling", "saving", "asking", "waiting", "killing", "ending_job", "ending"],
)
async def test_it_finishes_and_signals_at_most_once(slurm, site, stage):
    settings = {"cancel.save_timeout": 2 if stage == "asking" else 60}
    lab = await site(slurm, settings, program=["python", "-c", DYING_BOT, stage])
    how = {"asking": "save_and_linger", "waiting": "save --save_every 150"}.get(stage, "save")
    script = f"{lab.toy} --output_dir out --save_seconds 1 --on_sigterm {how}; sleep 600"
    job = slurm.submit(script, "-w", "gpu1", "--gres=gpu:1")
    await lab.place_job(job)
    bot = lab.bot
    await bot.run_where(lambda run: run["step"] and run["output_dirs"])
    await bot.cli("cancel", job, "--after-checkpoint" if stage == "waiting" else "--save")
    assert (bot.process.wait(30), stored_stage(bot)) == (-9, stage)

    await bot.start()
    if stage == "asking":
        await until(lambda: bot.get("/v1/runs"))
        await bot.cli("cancel", job, "--now")
    await bot.prints("Saved and cancelled", 60)
    assert slurm.state(job) == "CANCELLED"
    signals = (slurm.folder / f"slurm-{job}.out").read_text().count("got SIGTERM")
    assert signals == (stage != "waiting")
