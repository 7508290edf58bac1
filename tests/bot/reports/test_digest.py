"""The weekly digest."""

import time

import pytest

from bot.reports.digest import Digest
from collectors.common.units import DAY, HOUR
from tests.support.timeline import START

IN_AN_HOUR = time.strftime("%a %H:%M", time.localtime(START + HOUR))


async def digests_after(line, seconds):
    """Let time pass while the bot is down, start it, and return the digests that it has stored."""
    line.snapshot()
    line.now += seconds
    line.crash()
    line.play(1)
    await Digest(line.bus).send_if_due()
    messages = line.store.messages
    return [messages.get(key) for key in messages.unsent() if key.startswith("digest")]


async def test_one_digest_is_sent_each_week_however_often_the_bot_restarts(stored_line):
    line = stored_line(report={"digest": IN_AN_HOUR})
    assert await digests_after(line, 0) == []
    (first,) = await digests_after(line, HOUR)
    assert first.notice.card.title.startswith("Weekly digest: 4.1 GPU-hours")
    assert await digests_after(line, HOUR) == [first]
    assert len(await digests_after(line, 8 * DAY)) == 2


@pytest.mark.parametrize(("digest", "later_s"), [(None, HOUR), (IN_AN_HOUR, 3 * DAY)])
async def test_none_is_sent_by_default_or_days_late(stored_line, digest, later_s):
    assert await digests_after(stored_line(report={"digest": digest}), later_s) == []
