import asyncio

import pytest

from collectors.common.polling import poll_forever


async def test_a_poll_that_hangs_or_fails_stops_no_other_and_all_end_together(caplog):
    calls, enough, cancelled = [], asyncio.Event(), asyncio.Event()

    async def hang():
        calls.append("hang")
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    async def fail():
        calls.append("fail")
        if calls.count("fail") == 3:
            enough.set()
        raise asyncio.CancelledError if calls.count("fail") == 1 else OSError("broken")

    async def rare():
        calls.append("rare")

    task = asyncio.create_task(poll_forever({hang: 0.001, fail: 0.001, rare: 3600}))
    await enough.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (calls.count("hang"), calls.count("rare")) == (1, 1)
    assert cancelled.is_set()
    assert "broken" in caplog.text
