import asyncio
import subprocess
import sys
import threading

import pytest

from collectors.host.lanes import Lane


async def test_a_hung_call_holds_its_own_lane_until_it_ends():
    lane, release, calls = Lane(), threading.Event(), []
    for work in (release.wait, lambda: calls.append("given up")):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(lane.run(work), 0.05)
    assert lane.busy_s > 0.05
    assert await Lane().run(lambda: "other") == "other"
    release.set()
    await lane.run(lambda: calls.append("next"))
    assert (calls, lane.busy_s) == (["next"], 0)


async def test_a_failure_frees_the_lane(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    lane = Lane()
    with pytest.raises(ZeroDivisionError):
        await lane.run(lambda: 1 / 0)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(RuntimeError):
            await lane.run(int)
    assert await asyncio.wait_for(lane.run(lambda: 7), 20) == 7


def test_a_hung_call_does_not_keep_the_process_alive():
    program = """
import asyncio, threading
from collectors.host.lanes import Lane
async def main():
    await asyncio.wait([asyncio.create_task(Lane().run(threading.Event().wait))], timeout=0.01)
asyncio.run(main())
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=30, check=False).returncode == 0
