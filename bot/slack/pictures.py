"""Charts in alerts' threads and in direct messages. No alert ever waits for one."""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Any

import aiohttp

from bot.alerts.alert import AlertChange, run_key
from bot.charts.chart import Chart, chart_of
from bot.charts.drawing import ChartError, draw
from bot.engine import Change, Engine
from bot.slack.api import (
    Json,
    RateLimitedError,
    SlackApi,
    SlackError,
    UnreachableError,
    proxy_for,
)
from bot.state.run import Run
from bot.store.messages import PRINTED, Messages
from collectors.units import MINUTE

log = logging.getLogger(__name__)

_PICTURED_RULES = ("stall", "slow")
_MOST_WAITING = 32
_PATIENCE_S = 5 * MINUTE
_LOOK_EVERY_S = 0.5
_UPLOAD_TIMEOUT_S = 30
_MOST_PAUSES = 3
_LONGEST_PAUSE_S = 2 * MINUTE
# The run's name is only in the picture, where it can neither ping anyone nor pass for an alert.
_TITLE = "Chart of the run"
_ALT_TEXT = "The run's speed, loss, GPU utilisation and power over time, with its checkpoints."


async def upload(
    api: SlackApi,
    png: bytes,
    *,
    title: str,
    alt_text: str,
    channel: str,
    thread_ts: str | None = None,
) -> None:
    """`channel` is an id. Raises `SlackError`."""
    slot = await _call(
        api, "files.getUploadURLExternal", filename="chart.png", length=len(png), alt_txt=alt_text
    )
    await _send_bytes(api, slot["upload_url"], png)
    await _call(
        api,
        "files.completeUploadExternal",
        files=[{"id": slot["file_id"], "title": title}],
        channel_id=channel,
        thread_ts=thread_ts,
    )


async def direct_channel(api: SlackApi, person: str) -> str:
    """Unlike a post, an upload does not take a person's id for a channel's."""
    return str((await _call(api, "conversations.open", users=person))["channel"]["id"])


async def _call(api: SlackApi, method: str, **arguments: Any) -> Json:
    """Waits out a few pauses. Nothing else is tried again, since it may have worked."""
    for _ in range(_MOST_PAUSES):
        try:
            return await api.call(method, **arguments)
        except RateLimitedError as limit:
            if limit.seconds > _LONGEST_PAUSE_S:
                raise
            await asyncio.sleep(limit.seconds)
    return await api.call(method, **arguments)


async def _send_bytes(api: SlackApi, url: str, png: bytes) -> None:
    assert api.client.session
    timeout = aiohttp.ClientTimeout(total=_UPLOAD_TIMEOUT_S)
    try:
        async with api.client.session.post(
            url, data=png, proxy=proxy_for(url), timeout=timeout
        ) as response:
            status = response.status
    except (aiohttp.ClientError, TimeoutError, OSError) as error:
        raise UnreachableError(f"Slack did not take the file ({type(error).__name__}).") from None
    if status != 200:
        raise SlackError(f"Slack answered the file with status {status}.")


@dataclass(frozen=True)
class _Waiting:
    chart: Chart
    until: float


class Pictures:
    def __init__(self, api: SlackApi, messages: Messages, engine: Engine) -> None:
        self._api, self._messages, self._engine = api, messages, engine
        self._waiting: dict[str, _Waiting] = {}  # by the key of the alert's message
        self._wake = asyncio.Event()
        self._complaint: str | None = None

    def observe(self, change: Change) -> None:
        """Snapshots the run as it is when its alert fires."""
        if not isinstance(change, AlertChange) or change.what != "fired":
            return
        alert = change.alert
        run = self._engine.cluster.runs.get(alert.subject.run or "")
        if alert.rule not in _PICTURED_RULES or not run or len(self._waiting) >= _MOST_WAITING:
            return
        if alert.message is None or alert.storm or alert.recurrence:  # muted, or one of many
            return
        try:
            waiting = _Waiting(self._chart(run), time.monotonic() + _PATIENCE_S)
        except Exception as error:
            self._complain(error)
        else:
            self._waiting[alert.message] = waiting
            self._wake.set()

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._waiting:
                # A message that is held back must not hold up the charts behind it.
                for key in list(self._waiting):
                    try:
                        await self._attend_to(key)
                    except Exception as error:
                        self._waiting.pop(key, None)
                        self._complain(error)
                await asyncio.sleep(_LOOK_EVERY_S)

    async def send_to(self, person: str, run: Run) -> None:
        """Raises `ChartError` or `SlackError`, whose text can be shown to that person."""
        chart = self._chart(run)
        await self._send(chart, await direct_channel(self._api, person), None)

    def _chart(self, run: Run) -> Chart:
        alerts, key = self._engine.alerts, run_key(run.id)
        firing = filter(None, (alerts.get(rule, key) for rule in alerts.firing_on(key)))
        marks = [(alert.fired_at, alert.rule) for alert in firing if alert.fired_at is not None]
        return chart_of(run, self._engine.now, marks)

    async def _attend_to(self, key: str) -> None:
        message = self._messages.get(key)
        posted = message.posted if message else None
        is_reply = message is not None and message.notice.thread is not None
        if is_reply or posted == PRINTED or time.monotonic() > self._waiting[key].until:
            del self._waiting[key]
        elif posted:
            await self._send(self._waiting.pop(key).chart, posted.channel, posted.ts)
            self._complaint = None

    async def _send(self, chart: Chart, channel: str, thread_ts: str | None) -> None:
        png = await draw(chart)
        await upload(
            self._api, png, title=_TITLE, alt_text=_ALT_TEXT, channel=channel, thread_ts=thread_ts
        )

    def _complain(self, error: Exception) -> None:
        reason = str(error) if isinstance(error, ChartError | SlackError) else f"{error!r}."
        if reason != self._complaint:
            self._complaint = reason
            log.warning("An alert goes without its chart: %s", reason)
