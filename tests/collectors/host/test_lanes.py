import asyncio
import subprocess
import sys
import threading

import pytest

from collectors.host.lanes import Lane, in_thread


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
    with pytest.raises(RuntimeError, match="StopIteration"):
        await lane.run(lambda: next(iter(())))
    release = threading.Event()
    holding_the_spare_thread = in_thread(release.wait)
    with monkeypatch.context() as patch:
        await asyncio.sleep(0)
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(RuntimeError, match="new thread"):
            await lane.run(int)
    release.set()
    await holding_the_spare_thread
    assert await asyncio.wait_for(lane.run(lambda: 7), 20) == 7


async def test_calls_made_together_share_one_thread(monkeypatch):
    monkeypatch.setattr("collectors.host.lanes._MAX_QUEUE_WAIT_S", 60)
    threads = await asyncio.gather(*(Lane().run(threading.get_ident) for _ in range(8)))
    assert len({*threads}) == 1
    assert threads[0] != threading.get_ident()


@pytest.mark.parametrize("hung", [1, 40])
async def test_calls_before_and_behind_hung_ones_are_answered(hung):
    release = threading.Event()
    before = in_thread(lambda: "before")
    stuck = [in_thread(release.wait) for _ in range(hung)]
    behind = in_thread(lambda: "behind")
    assert await asyncio.wait_for(asyncio.gather(before, behind), 20) == ["before", "behind"]
    assert not any(each.done() for each in stuck)
    release.set()
    assert await asyncio.wait_for(asyncio.gather(*stuck), 20) == [True] * hung


def test_a_hung_call_does_not_keep_the_process_alive():
    program = """
import asyncio, threading
from collectors.host.lanes import Lane
async def main():
    await asyncio.wait([asyncio.create_task(Lane().run(threading.Event().wait))], timeout=0.01)
asyncio.run(main())
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=30, check=False).returncode == 0
