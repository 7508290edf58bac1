"""The loop that `serve` runs on."""

import asyncio
import gc
import selectors
import socket
import weakref
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from bot import event_loop
from tests.support.processes import until


@pytest.mark.parametrize(
    ("collectors", "timeout", "expected"),
    [
        pytest.param(3, None, [], id="a-small-cluster"),
        pytest.param(2048, None, [0.05], id="a-large-one"),
        pytest.param(2048, 0.01, [0.01], id="a-timer-is-due-sooner"),
        pytest.param(2048, 0, [], id="work-is-ready"),
    ],
)
def test_how_long_a_readable_socket_waits(monkeypatch, collectors, timeout, expected):
    sleeps, (near, far) = [], socket.socketpair()
    monkeypatch.setattr(event_loop, "time", SimpleNamespace(sleep=sleeps.append))
    with near, far, event_loop.BatchingSelector() as selector:
        selector.collectors = range(collectors)
        key = selector.register(near, selectors.EVENT_READ)
        far.send(b"news")
        assert selector.select(timeout) == [(key, selectors.EVENT_READ)]
    assert sleeps == expected


def test_collectors_take_turns_and_never_hold_up_another_socket(monkeypatch):
    monkeypatch.setattr(event_loop, "_COLLECTORS_AT_ONCE", 2)
    with ExitStack() as stack:
        selector, keys = stack.enter_context(event_loop.BatchingSelector()), []
        for _ in range(7):
            near, far = map(stack.enter_context, socket.socketpair())
            keys.append(selector.register(near, selectors.EVENT_READ))
            far.send(b"news")
        *collectors, slack = keys
        selector.collector_sockets.update((key.fd, 0) for key in collectors)
        turns = [[key for key, _ in selector.select(0)] for _ in range(3)]
    assert [turn[0] for turn in turns] == [slack] * 3
    assert sorted(key.fd for turn in turns for key in turn[1:]) == [key.fd for key in collectors]


@pytest.mark.parametrize("has_grown", [True, False])
async def test_old_garbage_is_collected_after_growth_or_a_long_time(monkeypatch, has_grown):
    class Cycle:
        def __init__(self):
            self.itself = self

    blocks = SimpleNamespace(getallocatedblocks=lambda: 100)
    monkeypatch.setattr(event_loop, "sys", blocks)
    monkeypatch.setattr(event_loop, "_COLLECT_YOUNG_EVERY_S", 0)
    monkeypatch.setattr(event_loop, "_MAX_CHECKS_WITHOUT_COLLECTING", 10**9)
    old = Cycle()
    gc.disable()
    collecting = asyncio.create_task(event_loop.collect_garbage())
    try:
        await asyncio.sleep(0)
        old, young = weakref.ref(old), weakref.ref(Cycle())
        for _ in range(50):
            await asyncio.sleep(0)
        assert (old() is None, young() is None) == (False, True)
        if has_grown:
            blocks.getallocatedblocks = lambda: 200
        else:
            monkeypatch.setattr(event_loop, "_MAX_CHECKS_WITHOUT_COLLECTING", 3)
        await until(lambda: old() is None)
    finally:
        collecting.cancel()
        gc.enable()
