"""`kill -9`, again and again, in a stream of alerts."""

import asyncio
import os
import random
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.faults.parts import Publisher, alerts_about, command, replies_to
from tests.support.processes import until

KILLS = 50
NODE_DOWN_S = 8


class BotProcesses:
    """Starts and kills one bot process after another, each forked from the same parent."""

    def __init__(self, children, bot):
        script = [sys.executable, Path(__file__).with_name("forking.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._bot = bot
        self._parent = children.start(
            [*script, "serve", "--config", bot.config], log=bot.log, **pipes
        )

    async def begin(self, wait=True):
        self._parent.stdin.write(b"\n")
        self._pid = int(await asyncio.to_thread(self._parent.stdout.readline))
        if wait:
            await until(lambda: self._bot.get("/healthz"), what=lambda: self._bot.output)

    async def end(self, how=signal.SIGKILL):
        os.kill(self._pid, how)
        await until(lambda: ") Z " in Path(f"/proc/{self._pid}/stat").read_text())


class Trainer(Publisher):
    """One run, on a node of its own, that the bot judges by its usual pauses."""

    step = 0

    async def play(self, seconds, *, working, poll_s=10):
        events = []
        for _ in range(seconds // poll_s):
            load = {"util": 97, "power_w": 500 + self.step % 7 * 20} if working else {"util": 0}
            process = {"pid": 7, "run": "steady", "user": "ana", "mem_mib": 30_000}
            gpu = {"index": 0, "power_w": 70, "power_limit_w": 700, "processes": [process]} | load
            events.append(self.event("gpu", poll_s, gpus=[gpu]))
            self.step += poll_s * working
            events += [self.event("progress", run="steady", step=self.step)] * working
        await self.send(*events)


@pytest.mark.heavy
@pytest.mark.timeout(400)
async def test_fifty_kills_lose_nothing_and_double_nothing(make_bot, children, slack, monkeypatch):
    slack.rate_limit, chance = False, random.Random(7)
    bot = make_bot({"rules.node_down.after": NODE_DOWN_S, "rules.slow.enabled": False})
    processes, box, trainer = (
        BotProcesses(children, bot),
        Publisher(bot),
        Trainer(bot, "rack", ago_s=9000),
    )

    async def keep_alive():
        await box.send(box.event("heartbeat"))
        await trainer.play(1, working=True, poll_s=1)

    async def wait_for(condition):
        async def probe():
            await keep_alive()
            return condition()

        await until(probe, 90, what=lambda: bot.output[-3000:])

    await processes.begin()
    await trainer.send(trainer.event("run", run="steady", name="steady", user="ana"))
    for seconds, working in ((600, True), (240, False), (600, True)):
        await trainer.play(seconds, working=working)
    await processes.end(signal.SIGTERM)
    await processes.begin()
    await slack.connected()
    await box.stall("seen")
    await wait_for(lambda: alerts_about(slack, "seen"))
    await slack.click(alerts_about(slack, "seen")[0], "Ack")
    await wait_for(lambda: "cknowledged" in alerts_about(slack, "seen")[0].text)
    await box.send(box.event("run", run="hushed", name="hushed", user="ana"))
    await bot.run_where(lambda run: run["run"] == "hushed")
    assert "Muted" in await command(bot, "mute hushed 2h")
    await box.stall("hushed")

    async def has_stalled(name):
        return name in await box.stalled()

    async def has_ended(name):
        return name not in await box.stalled()

    accepted, holding, answer = asyncio.Event(), asyncio.Lock(), slack._api

    async def hold_the_answer(request, method):
        result = await answer(request, method)
        if method == "chat.postMessage":
            accepted.set()
            async with holding:
                pass
        return result

    monkeypatch.setattr(slack, "_api", hold_the_answer)

    names = [f"r{number}" for number in range(KILLS)]
    for before, name in zip([None, *names], names, strict=False):
        await keep_alive()
        ending = before if chance.random() < 0.5 else None
        if ending:
            await box.finish(ending)
        await box.stall(name)
        if chance.random() < 0.3:  # at the worst moment: Slack has a post, and has not said so
            async with holding:
                accepted.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(accepted.wait(), 0.5)
                await processes.end()
        else:  # most of the work is done within a few hundredths of a second
            await asyncio.sleep(chance.choice([0.005, 0.02, 0.05, 0.3]) * chance.random())
            await processes.end()
        if chance.random() < 0.2:  # and once more, as it starts
            await processes.begin(wait=False)
            await asyncio.sleep(0.2 * chance.random())
            await processes.end()
        await processes.begin()
        # What died with the bot is sent again.
        if not await has_stalled(name):
            await box.stall(name)
            await until(lambda name=name: has_stalled(name))
        if before and not await has_ended(before):
            await box.finish(before)
            await until(lambda before=before: has_ended(before))

    await processes.end()
    await asyncio.sleep(NODE_DOWN_S + 1)
    await processes.begin()
    await asyncio.sleep(1.5)  # a sweep for silent nodes passes
    await box.finish(names[-1])
    await box.finish("seen")

    def is_reported(name):
        found = alerts_about(slack, name)
        return found and replies_to(slack, found[0]) and not found[0].buttons

    await wait_for(lambda: all(map(is_reported, ["seen", *names])))
    for name in ["seen", *names]:
        (alert,) = alerts_about(slack, name)
        assert len(replies_to(slack, alert)) == 1, name
    assert "cknowledged" in alerts_about(slack, "seen")[0].revisions[1].text
    threads = {alerts_about(slack, name)[0].ts for name in ["seen", *names]}
    others = [m for m in slack.messages if not m.user and (m.thread_ts or m.ts) not in threads]
    assert [each.text for each in others] == []
    assert await box.stalled() == {"hushed"}
    assert any(method.startswith("conversations.hist") for _, method, _ in slack.calls)

    # Its four-minute pause taught the bot to wait for ten.
    await trainer.play(660, working=False)
    alert = await slack.wait_for("run steady .*stalled")
    assert "its longest pause so far was" in alert.text
    assert "Traceback" not in bot.output and "damaged" not in bot.output


@pytest.mark.heavy
async def test_an_acknowledgement_outlives_a_kill_and_stops_the_escalation(make_bot, slack):
    bot = await make_bot({"alerts.escalate": ["stall"], "alerts.escalate_after": 6}).start()
    box = Publisher(bot)
    await slack.connected()
    await box.stall("seen")
    alert = await slack.wait_for("run seen .*stalled")
    await slack.click(alert, "Ack")
    await slack.wait_for("cknowledged", ts=alert.ts)
    await box.stall("unseen")
    await slack.wait_for("run unseen .*stalled")
    bot.kill()
    await bot.start()
    await until(lambda: len(alerts_about(slack, "unseen")) == 2, 30)
    assert alerts_about(slack, "seen") == [alert]
