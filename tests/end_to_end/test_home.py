"""A real process is restarted and then cancelled from the Home tab alone."""

import pytest

from tests.support.processes import until
from tests.support.restart_lab import restart_lab
from tests.support.serve import slack_settings

pytestmark = pytest.mark.heavy


async def test_a_run_is_restarted_and_cancelled_from_home(children, tmp_path, slack):
    async with restart_lab(None, children, tmp_path, slack_settings(slack)) as lab:
        lab.train("--save_every 5")
        await lab.bot.run_where(lambda run: run["checkpoint"])
        await slack.connected()
        await slack.open_home()
        home = await slack.home("My runs.*resumable_train")
        await slack.click(home, "Restart…")
        await slack.home("Would resume from", timeout=60)
        await slack.click(home, "Restart now")
        await slack.home("has resumed", timeout=90)
        assert lab.starts == 2

        await slack.click(home, "Back")
        await slack.home("My runs")
        await slack.click(home, "Cancel…")
        await slack.home("Nothing stops until you choose")
        await slack.click(home, "Cancel now")
        await slack.home("[Ss]topped|[Cc]ancelled", timeout=60)
        await until(lambda: not lab.trainers())
