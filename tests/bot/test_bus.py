"""The bus while events arrive faster than it applies them."""

import asyncio
import time
from collections import Counter

from bot import bus
from collectors.events import HeartbeatEvent
from tests.support.links import cancel
from tests.support.processes import until

NODES = [f"gpu{number}" for number in range(100)]


async def flood(hub, node):
    while True:
        await hub.bus.publish(HeartbeatEvent(time=time.time(), node=node))


async def test_every_node_is_heard_while_the_queue_is_full(idle_hub, monkeypatch):
    monkeypatch.setattr(bus, "_QUEUE_LENGTH", 80)
    monkeypatch.setattr(bus, "_BATCH", 9)
    hub = await idle_hub.start()
    floods = [asyncio.create_task(flood(hub, node)) for node in NODES]
    await until(lambda: len(hub.events) >= 2000)
    assert hub.published - len(hub.events) <= 80
    for task in floods:
        await cancel(task)
    heard = Counter(event.node for event in hub.events[1000:2000])
    assert min(heard[node] for node in NODES) >= 5
