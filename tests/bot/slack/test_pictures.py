import asyncio
import re

import aiohttp
import pytest
from aiohttp import web

from bot.alerts.alert import AlertChange, Diagnosis
from bot.alerts.messages import main_message
from bot.config import SlackSettings
from bot.slack.api import SlackApi, SlackError
from bot.slack.pictures import ChartUploader, upload
from bot.store.database import open_database
from bot.store.messages import Messages, Posted
from bot.text.cards import Notice
from tests.support.processes import until
from tests.support.timeline import Timeline

PNG = b"\x89PNG\r\n\x1a\n"
QUICK = f"os.write(1, {PNG!r})"


@pytest.fixture
async def api(slack):
    settings = SlackSettings(bot_token=slack.bot_token, api_url=slack.api_url)
    async with aiohttp.ClientSession() as session:
        yield SlackApi(settings, session)


class Scene:
    def __init__(self, api, messages):
        self.api, self.messages, self.timeline = api, messages, Timeline()
        self.pictures = ChartUploader(api, messages, self.timeline.engine)

    def stall(self, *names):
        """The messages of their alerts, which have fired and are not yet posted."""
        timeline, seen = self.timeline, len(self.timeline.changes)
        runs = [timeline.start(name, node=f"n{seen}-{i}") for i, name in enumerate(names)]
        timeline.play(15)
        for run in runs:
            run.hang("spin")
        timeline.play(15)
        changes = [change for _, change in timeline.changes[seen:]]
        for change in changes:
            self.pictures.observe(change)
        fired = (c.alert for c in changes if isinstance(c, AlertChange) and c.what == "fired")
        return [main_message(alert) for alert in fired if alert.rule == "stall"]

    async def post(self, notice):
        self.messages.put(notice, self.timeline.now)
        answer = await self.api.call("chat.postMessage", channel="C1", text="An alert")
        self.messages.mark_sent(self.messages.get(notice.key), Posted("C1", answer["ts"]))
        return answer["ts"]


@pytest.fixture
async def scene(api, slack, tmp_path, monkeypatch):
    slack.rate_limit = False
    monkeypatch.setattr("bot.slack.pictures._LOOK_EVERY_S", 0.01)
    with open_database(tmp_path) as database:
        scene = Scene(api, Messages(database))
        running = asyncio.create_task(scene.pictures.run())
        yield scene
        assert not running.done()
        running.cancel()
        await asyncio.wait([running])


@pytest.fixture
def complaints(caplog):
    return lambda: [r.getMessage() for r in caplog.records if r.name == "bot.slack.pictures"]


async def threads_with_charts(slack, count):
    await until(lambda: len(slack.files) >= count, 60)
    return [file.message.thread_ts for file in slack.files]


async def test_a_stall_gets_a_chart_in_its_thread_that_says_nothing(scene, slack):
    (notice,) = scene.stall("slow clash stalled <!channel> @here")
    ts = await scene.post(notice)
    assert await threads_with_charts(slack, 1) == [ts]
    (file,) = slack.files
    assert file.data.startswith(PNG) and len(file.data) > 20_000
    assert not re.search("stalled|slow|clash|here", f"{file.name}{file.title}{file.message.text}")
    assert file.message.mentions == set()


async def test_a_chart_is_sent_to_whoever_asks(scene, slack, painter):
    painter(QUICK)
    scene.timeline.start()
    await scene.pictures.send_to("U2", *scene.timeline.engine.cluster.runs.values())
    assert [(f.message.visibility, f.message.user) for f in slack.files] == [("dm", "U2")]


async def test_replies_and_unposted_alerts_get_none_and_hold_up_no_other(scene, slack, painter):
    painter(QUICK)
    _, reply, plain = scene.stall("a", "b", "c")
    await scene.post(Notice(reply.key, reply.card, thread="another"))
    ts = await scene.post(plain)
    assert await threads_with_charts(slack, 1) == [ts]


@pytest.mark.parametrize(("limit", "value"), [("_MAX_WAIT_S", -1), ("_MAX_WAITING", 0)])
async def test_waiting_is_bounded(scene, slack, painter, monkeypatch, complaints, limit, value):
    painter(QUICK)
    with monkeypatch.context() as patch:
        patch.setattr(f"bot.slack.pictures.{limit}", value)
        await scene.post(*scene.stall("left-out"))
    ts = await scene.post(*scene.stall("next"))
    assert await threads_with_charts(slack, 1) == [ts]
    assert complaints() == []


@pytest.mark.parametrize(
    ("program", "reason"), [("1 / 0", "ZeroDivisionError"), ("time.sleep(100)", "not drawn within")]
)
async def test_a_failed_drawing_costs_only_its_chart(
    scene, slack, painter, monkeypatch, complaints, program, reason
):
    painter(program)
    with monkeypatch.context() as patch:
        if "sleep" in program:
            patch.setattr("bot.charts.drawing._TIMEOUT_S", 0.2)
        await scene.post(*scene.stall("first"))
        assert reason in (await until(complaints))[0]
    painter(QUICK)
    ts = await scene.post(*scene.stall("second"))
    assert await threads_with_charts(slack, 1) == [ts]


async def test_a_missing_scope_is_reported_once(scene, slack, painter, complaints):
    painter(QUICK)
    slack.scopes = set(slack.scopes) - {"files:write"}
    for notice in scene.stall("a", "b", "c"):
        await scene.post(notice)
    await until(lambda: sum(answer == "missing_scope" for *_, answer in slack.calls) == 3)
    (complaint,) = complaints()
    assert "gpuward manifest" in complaint


async def test_a_pause_is_waited_out(api, slack):
    serve, limited = slack._api, {"files.completeUploadExternal"}

    async def limit_once(request, method):
        if method in limited:
            limited.clear()
            raise web.HTTPTooManyRequests(headers={"Retry-After": "1"})
        return await serve(request, method)

    slack._api = limit_once
    await upload(api, PNG, title="Chart", alt_text="Lines", channel="C1")
    refused, accepted = (at for at, name, _ in slack.calls if name.startswith("files.complete"))
    assert accepted - refused >= 0.99
    assert [(file.title, file.data) for file in slack.files] == [("Chart", PNG)]


async def test_a_file_that_is_not_taken_is_an_error(api, slack):
    async def refuse(*_):
        raise web.HTTPBadGateway

    slack._upload = refuse
    with pytest.raises(SlackError, match="502"):
        await upload(api, PNG, title="Chart", alt_text="Lines", channel="C1")
    assert slack.files == []


@pytest.mark.parametrize("is_late", [False, True])
async def test_a_diagnosed_suspect_reaches_the_chart(scene, slack, monkeypatch, is_late):
    drawn = []

    async def draw(chart):
        drawn.append(chart.suspect and chart.suspect.name)
        return PNG

    monkeypatch.setattr("bot.slack.pictures.draw", draw)
    (notice,) = scene.stall("train")
    if is_late:
        await scene.post(notice)
        await threads_with_charts(slack, 1)
    engine = scene.timeline.engine
    (alert,) = (each for each in engine.alerts if each.rule == "stall")
    diagnosis = Diagnosis("Suspect: rank 0 on n0-0 has exited.", 0)
    for change in engine.note_diagnosis(alert, diagnosis, reply=is_late):
        scene.pictures.observe(change)
    if not is_late:
        await scene.post(notice)
    await threads_with_charts(slack, 1 + is_late)
    assert drawn == [None] * is_late + ["rank 0 on n0-0 GPU 0"]
