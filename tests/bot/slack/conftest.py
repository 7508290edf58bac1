import asyncio
import itertools
import logging
import time
from contextlib import asynccontextmanager

import pytest

from bot.app import running
from bot.config import Config, SlackSettings
from bot.slack.manifest import manifest
from bot.text.cards import Card, Notice
from collectors.events import HeartbeatEvent, ProgressEvent, RunEvent
from collectors.requests import Answer
from tests.support.processes import until


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    """The bot's own back-offs are shortened. Those that Slack asks for are not."""
    monkeypatch.setattr("bot.delivery.outbox._FIRST_RETRY_S", 0.02)
    monkeypatch.setattr("bot.delivery.outbox._MAX_RETRY_S", 0.05)
    monkeypatch.setattr("bot.slack.connection._FIRST_RETRY_S", 0.02)
    monkeypatch.setattr("bot.slack.sender._MENTION_WAIT_S", 0.3)
    monkeypatch.setattr("bot.slack.listeners._RETRY_S", 0.1)
    monkeypatch.setattr("bot.slack.home._RETRY_S", 0.02)


@pytest.fixture
def unpaced(slack, monkeypatch):
    """For tests that post more than a burst, and are not about rate limits."""
    slack.rate_limit = False
    monkeypatch.setattr("bot.slack.sender._BURST", 100)


class Driver:
    def __init__(self, bot, slack):
        self.bot, self._slack, self.requests = bot, slack, []
        self._marks = itertools.count()

    def say(self, key, title=None, *, thread=None, audience="channel", **card):
        self.bot.bus.commit([Notice(key, Card(title or key, **card), audience, thread)])

    async def settle(self):
        """Messages go in order, so once a new one is out, the earlier ones have had their turn."""
        mark = f"mark-{next(self._marks)}"
        self.say(mark)
        await self._slack.wait_for(mark)

    async def train(self, *, steps=3, silent_s=0, name="llama"):
        """Ana's run steps every 10 s, then falls silent. Its collector refuses everything."""

        async def ask(request):
            self.requests.append(request)
            return Answer(id=request.id, refusal="the node is a stand-in")

        self.bot.bus.attach("gpu1", ask)
        began, about = time.time() - 10 * steps - silent_s, {"node": "gpu1", "run": "gpu1:41"}
        events = [RunEvent(time=began, user="ana", name=name, pids=[41], started=began, **about)]
        for tick in range(steps + silent_s // 10):
            at = began + 10 * tick
            events.append(HeartbeatEvent(time=at, node="gpu1", interval_s=10, runs=["gpu1:41"]))
            events += [ProgressEvent(time=at, step=tick + 1, **about)] * (tick < steps)
        for event in events:
            await self.bot.bus.publish(event)
        await until(lambda: self.bot.bus.engine.cluster.runs)


@pytest.fixture
def start(slack, tmp_path):
    """Runs the real bot, with only the manifest's scopes. A second call is a restart."""
    slack.install(manifest(SlackSettings()))

    @asynccontextmanager
    async def bot(*, commands=False, shadow=False, **settings):
        given = {"bot_token": slack.bot_token, "api_url": slack.api_url}
        given |= {"users": {"ana": "U1", "bo": "U2"}}
        given |= {"app_token": slack.app_token} if commands else {}
        config = Config(
            server={"state_dir": tmp_path},
            collector={"enabled": False},
            alerts={"shadow": shadow},
            rules={"stall": {"after": "2m"}},
            slack=given | settings,
        )
        async with running(config) as started:
            if commands:
                await slack.connected()
            yield Driver(started, slack)

    return bot


@pytest.fixture
def titles(slack):
    """The present first line of each message that the channel shows."""

    def read():
        shown = (m for m in slack.messages if m.visibility == "channel" and not m.deleted)
        found = (m.text.split("\n")[0] for m in shown)
        return [title for title in found if not title.startswith("mark-")]

    return read


@pytest.fixture
def answers(slack):
    """What the stand-in has answered to one method."""
    return lambda method: [answer for _, name, answer in slack.calls if name == method]


@pytest.fixture
def complaints(caplog):
    return lambda: [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]


@pytest.fixture
def intercept(slack):
    """`hook(method, request)` runs before each Web API call, and may wait or raise."""

    def install(hook):
        serve = slack._api

        async def hooked(request, method):
            await hook(method, request)
            return await serve(request, method)

        slack._api = hooked

    return install


@pytest.fixture
async def hang(intercept):
    """Makes the methods that start with a prefix wait until the test ends."""
    released = asyncio.Event()

    def begin(prefix):
        async def wait(method, _):
            if method.startswith(prefix):
                await released.wait()

        intercept(wait)

    yield begin
    released.set()
