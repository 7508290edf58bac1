"""The real bot with three Slack users, against the Slack stand-in."""

import asyncio
import json
import time

import pytest

from bot.app import running
from bot.config import Config
from collectors.events import parse_event
from tests.standins.slack.records import Channel
from tests.support.processes import until


class Team:
    """The real bot against the Slack stand-in. U1 is ana, U2 is bo, U3 an admin, S1 on call."""

    def __init__(self, slack, folder):
        self.slack, self._folder, self._task = slack, folder, None
        slack.channels["C3"], slack.groups["S1"] = Channel("oncall"), ["U3"]
        self.time = time.time()

    async def start(self, slack=None, **sections):
        await self.stop()
        stand_in = self.slack
        tokens = {"bot_token": stand_in.bot_token, "app_token": stand_in.app_token}
        own = tokens | {"api_url": stand_in.api_url, "users": {"ana": "U1", "bo": "U2"}}
        own |= {"admins": ["U3"], "oncall_channel": "#oncall", "oncall_group": "S1"}
        config = Config(
            server={"state_dir": self._folder},
            collector={"enabled": False},
            slack=own | (slack or {}),
            **{"rules": {"stall": {"after": 30}}} | sections,
        )
        self._stopping, self.bot = asyncio.Event(), None

        async def run_bot():
            async with running(config) as self.bot:
                await self._stopping.wait()

        self._task = asyncio.create_task(run_bot())
        await until(lambda: self.bot)
        self.engine = self.bot.bus.engine
        await stand_in.connected()

    async def stop(self):
        if self._task:
            self._stopping.set()
            await self._task
            await until(lambda: not self.slack.sockets)

    async def send(self, kind, node="gpu1", **fields):
        event = {"type": kind, "time": self.time, "node": node} | fields
        await self.bot.bus.publish(parse_event(json.dumps(event)))

    async def sample(self, node="gpu1", runs=(), gpus=2, util=90, name="NVIDIA H100", **more):
        """Send one GPU sample, with `runs` on the first GPUs, one each."""
        per_gpu = [[{"pid": 10 + n, "run": run, "mem_mib": 9000}] for n, run in enumerate(runs)]
        per_gpu += [[] for _ in range(gpus - len(per_gpu))]
        readings = {"name": name, "mem_total_mib": 81920, "mem_used_mib": 0} | more
        every = [
            {"index": n, "util": util if processes else 0, "processes": processes} | readings
            for n, processes in enumerate(per_gpu)
        ]
        await self.send("gpu", node, gpus=every)

    async def train(self, run="train", user="ana", node="gpu1", **described):
        about = {"name": run, "user": user, "started": self.time - 3600} | described
        await self.send("run", node, run=run, **about)
        await self.send("progress", node, run=run, step=1)
        await self.sample(node, [run])
        await until(lambda: run in self.engine.cluster.runs)

    async def hang(self, *pairs, seconds=40):
        """Time passes for these (node, run) pairs, with no progress."""
        self.time += seconds
        for node, run in pairs or [("gpu1", "train")]:
            await self.sample(node, [run], util=0)

    async def ask(self, text, user="U1"):
        return await (await self.slack.command("/gpus", text, user)).wait(timeout=60)

    async def click(self, message, label, user="U1"):
        return await (await self.slack.click(message, label, user)).wait()

    def posted(self, pattern=""):
        shared = (m for m in self.slack.messages if m.visibility != "ephemeral")
        return [m for m in shared if m.thread_ts is None and m.matches(pattern)]

    async def delivered(self):
        """Wait until every event sent so far is judged, and its notices are delivered."""
        bus, began = self.bot.bus, self.bot.bus.clock()
        await until(lambda: bus.engine.now > began + 0.3 and not bus.store.messages.unsent())


@pytest.fixture
async def team(slack, tmp_path):
    team = Team(slack, tmp_path)
    yield team
    await team.stop()
