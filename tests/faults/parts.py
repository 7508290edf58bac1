"""A real bot on the Slack stand-in, and a script that publishes to it."""

import json
import time
from contextlib import asynccontextmanager

import aiohttp

from bot.http.sockets import short_name
from tests.support.processes import until
from tests.support.serve import Served, slack_settings


def slack_bot(children, folder, slack, settings=None, env=None):
    defaults = {
        "collector.enabled": False,
        "alerts.storm_size": 1000,
        "alerts.endings": False,
        "slack.users": {"ana": "U1"},
    }
    return Served(children, folder, slack_settings(slack) | defaults | (settings or {}), env)


@asynccontextmanager
async def session_with(bot):
    with short_name(bot.state_dir / "bot.sock") as name:
        async with aiohttp.ClientSession(connector=aiohttp.UnixConnector(name)) as session:
            yield session


async def post(bot, path, data):
    async with session_with(bot) as session:
        response = await session.post(f"http://bot{path}", data=data)
        return response.status, await response.json()


async def command(bot, text):
    """The whole reply, as JSON text."""
    return json.dumps(
        (await post(bot, "/v1/commands", json.dumps({"command": "gpus", "text": text})))[1]
    )


async def problems(bot):
    return set((await bot.get("/healthz")).get("problems", ()))


async def becomes(bot, *expected):
    async def probe():
        return await problems(bot) == set(expected)

    await until(probe, 30, what=lambda: bot.output)


async def stop(bot):
    """Its exit status, and how long it took."""
    began = time.monotonic()
    bot.process.terminate()
    await until(lambda: bot.process.poll() is not None)
    return bot.process.returncode, time.monotonic() - began


def alerts_about(slack, name):
    """The messages in the channel itself that have said that this run stalled."""
    return [m for m in slack.messages if not m.thread_ts and m.matches(rf"run {name} .*stalled")]


def replies_to(slack, message):
    """Without its chart."""
    return [each for each in slack.messages if each.thread_ts == message.ts and each.text]


class Publisher:
    """Its clock starts in the past, so that minutes can be played at once."""

    def __init__(self, bot, node="box", ago_s=3000):
        self._bot, self._node, self.now = bot, node, time.time() - ago_s

    def event(self, kind, after_s=0, **fields):
        self.now += after_s
        return {"type": kind, "time": self.now, "node": self._node} | fields

    async def send(self, *events):
        status, reply = await post(self._bot, "/v1/events", "\n".join(map(json.dumps, events)))
        assert status == 200, reply

    async def stall(self, name):
        await self.send(
            self.event("run", run=name, name=name, user="ana", tuning={"stall_after_s": 5}),
            *(self.event("progress", 1, run=name, step=step) for step in (1, 2, 3)),
            *(self.event("output", 3, run=name) for _ in range(2)),
        )

    async def finish(self, name):
        await self.send(self.event("run_ended", run=name, outcome="finished"))

    async def stalled(self):
        """The runs that the bot holds to be stalled."""
        return {
            each["run"] for each in await self._bot.get("/v1/alerts") if each["rule"] == "stall"
        }
