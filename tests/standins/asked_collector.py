"""A collector as a process of its own, which a test can kill. It takes requests on a Unix socket.

python -m tests.standins.asked_collector FOLDER STATE_DIR
"""

import asyncio
import sys
import time
from pathlib import Path

from pydantic import TypeAdapter

from collectors.agent import Agent
from collectors.config import CollectorSettings
from collectors.events import RunEndedEvent, RunEvent
from collectors.requests import Request
from tests.support.restarts import TrainersOnGpus


async def main(folder, state_dir):
    async def publish(event):
        if isinstance(event, RunEvent | RunEndedEvent):
            with (folder / "events.jsonl").open("a") as events:
                print(event.model_dump_json(), file=events)

    async def serve(reader, writer):
        request = TypeAdapter(Request).validate_json(await reader.readline())
        writer.write((await agent.answer(request)).model_dump_json().encode())
        writer.close()

    settings = CollectorSettings(node="gpu1", interval=0.1, poll_scheduler=False)
    agent = Agent(settings, state_dir, TrainersOnGpus(folder), publish, time.time)
    async with await asyncio.start_unix_server(serve, folder / "collector.sock"):
        await agent.run()


asyncio.run(main(*map(Path, sys.argv[1:])))
