"""Uploads charts to alerts' threads and to direct messages. An alert never waits for its chart."""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Any

import aiohttp

from bot.alerts.alert import Alert, AlertChange
from bot.charts.chart import Chart
from bot.charts.drawing import ChartError, draw
from bot.charts.snapshot import current_chart
from bot.charts.suspect import Named, named_in
from bot.charts.time_chart import TimeChart
from bot.engine import Change, Engine
from bot.rules.registry import rule_class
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
from collectors.common.units import MINUTE

log = logging.getLogger(__name__)

_MAX_WAITING = 32  # while this many charts are pending, a new alert gets no chart
_MAX_WAIT_S = 5 * MINUTE  # a chart is dropped if its turn has not come within this time
_LOOK_EVERY_S = 0.5  # how often to check whether a pending chart's alert has been posted
_UPLOAD_TIMEOUT_S = 30
_MAX_RATE_LIMIT_RETRIES = 3
_MAX_RATE_LIMIT_WAIT_S = 2 * MINUTE
# Users choose run names, so the name appears only inside the image. There it cannot mention anyone
# or imitate an alert.
_TITLE = "Chart of the run"
_ALT_TEXT = "The run's speed, loss, GPU utilisation and power over time, with its checkpoints."
_REPORT_TITLE = "Chart of GPU time"
_REPORT_ALT_TEXT = "GPU-hours by what they were spent on, in total and over time."


async def upload(
    api: SlackApi,
    png: bytes,
    *,
    title: str,
    alt_text: str,
    channel: str,
    thread_ts: str | None = None,
) -> None:
    """Upload a PNG and share it in `channel`, which must be an id. Raises `SlackError`."""
    slot = await _call_with_retries(
        api, "files.getUploadURLExternal", filename="chart.png", length=len(png), alt_txt=alt_text
    )
    await _send_bytes(api, slot["upload_url"], png)
    await _call_with_retries(
        api,
        "files.completeUploadExternal",
        files=[{"id": slot["file_id"], "title": title}],
        channel_id=channel,
        thread_ts=thread_ts,
    )


async def direct_channel(api: SlackApi, person: str) -> str:
    """Open the direct-message conversation with a member, and return its channel id.

    A post accepts a member's id in place of a channel id, but an upload does not.
    """
    response = await _call_with_retries(api, "conversations.open", users=person)
    return str(response["channel"]["id"])


async def _call_with_retries(api: SlackApi, method: str, **arguments: Any) -> Json:
    """Call the API, and retry a few times if rate limited.

    Other failures are not retried, because the call may have taken effect.
    """
    for _ in range(_MAX_RATE_LIMIT_RETRIES):
        try:
            return await api.call(method, **arguments)
        except RateLimitedError as limit:
            if limit.seconds > _MAX_RATE_LIMIT_WAIT_S:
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
        raise UnreachableError(f"The upload to Slack failed ({type(error).__name__}).") from None
    if status != 200:
        raise SlackError(f"Slack answered the upload with status {status}.")


@dataclass(frozen=True)
class _PendingChart:
    """A chart that is waiting for its alert's message to be posted."""

    chart: Chart | TimeChart
    expires_at: float  # on the monotonic clock


class ChartUploader:
    """Adds a chart to a new alert's thread, and sends charts to members who ask for them."""

    def __init__(self, api: SlackApi, messages: Messages, engine: Engine) -> None:
        self._api, self._messages, self._engine = api, messages, engine
        self._pending: dict[str, _PendingChart] = {}  # by the key of the alert's message
        self._reports: dict[str, TimeChart] = {}  # by the member who has asked
        # The suspect in the latest chart of each firing alert that has one, by the alert's id.
        self._suspects: dict[str, Named | None] = {}
        self._wake = asyncio.Event()
        self._last_logged_reason: str | None = None

    def observe(self, change: Change) -> None:
        """Queue a chart when an alert that gets one fires, and when it names another suspect."""
        if not isinstance(change, AlertChange):
            return
        alert = change.alert
        if alert.state == "resolved":
            self._suspects.pop(alert.id, None)
        if change.what == "fired" or self._has_new_suspect(alert):
            self._queue_chart(alert)

    def _has_new_suspect(self, alert: Alert) -> bool:
        if alert.id not in self._suspects or (named := named_in(alert)) is None:
            return False
        shown = self._suspects[alert.id]
        return shown is None or (shown.node, shown.who) != (named.node, named.who)

    def _queue_chart(self, alert: Alert) -> None:
        """Take a snapshot of the alert's run. It replaces an earlier one that still waits."""
        run = self._engine.cluster.runs.get(alert.subject.run or "")
        is_full = len(self._pending) >= _MAX_WAITING and alert.message not in self._pending
        if not rule_class(alert.rule).has_chart or not run or is_full:
            return
        # A muted alert has no message. A storm or a recurring alert would bring too many charts.
        if alert.message is None or alert.storm or alert.recurrence:
            return
        try:
            chart = current_chart(self._engine, run)
        except Exception as error:
            self._log_failure(error)
        else:
            self._suspects[alert.id] = named_in(alert)
            self.add_to_thread(alert.message, chart)

    def add_to_thread(self, key: str, chart: Chart | TimeChart) -> None:
        """Queue a chart for the thread of the message with this key."""
        self._pending[key] = _PendingChart(chart, time.monotonic() + _MAX_WAIT_S)
        self._wake.set()

    def send_report_to(self, person: str, chart: TimeChart) -> None:
        """Queue a report's chart for a direct message, in place of any that still waits."""
        self._reports[person] = chart
        self._wake.set()

    async def run(self) -> None:
        """Upload each pending chart once its alert has been posted. Runs until cancelled."""
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._pending or self._reports:
                await self._send_next_report()
                # Check every chart on each pass, so that one delayed message blocks no other chart.
                for key in list(self._pending):
                    try:
                        await self._upload_if_posted(key)
                    except Exception as error:
                        self._pending.pop(key, None)
                        self._log_failure(error)
                await asyncio.sleep(_LOOK_EVERY_S)

    async def send_to(self, person: str, run: Run) -> None:
        """Send the run's chart to a member in a direct message.

        Raises `ChartError` or `SlackError`, whose text can be shown to that member.
        """
        chart = current_chart(self._engine, run)
        await self._send(chart, await direct_channel(self._api, person), None)

    async def _send_next_report(self) -> None:
        """Send one chart of a report. One at a time leaves turns for the charts of alerts."""
        if person := next(iter(self._reports), None):
            chart = self._reports.pop(person)
            try:
                await self._send(chart, await direct_channel(self._api, person), None)
            except Exception as error:
                self._log_failure(error, "send a report's chart")

    async def _upload_if_posted(self, key: str) -> None:
        """Upload the chart to its message's thread, keep it pending, or drop it.

        The chart is dropped if it has expired, or if the message cannot have a thread because it
        is itself a reply or was printed in the terminal.
        """
        message = self._messages.get(key)
        posted = message.posted if message else None
        is_reply = message is not None and message.notice.thread is not None
        if is_reply or posted == PRINTED or time.monotonic() > self._pending[key].expires_at:
            del self._pending[key]
        elif posted:
            await self._send(self._pending.pop(key).chart, posted.channel, posted.ts)
            self._last_logged_reason = None

    async def _send(self, chart: Chart | TimeChart, channel: str, thread_ts: str | None) -> None:
        png = await draw(chart)
        is_run = isinstance(chart, Chart)
        title, alt_text = (_TITLE, _ALT_TEXT) if is_run else (_REPORT_TITLE, _REPORT_ALT_TEXT)
        await upload(
            self._api, png, title=title, alt_text=alt_text, channel=channel, thread_ts=thread_ts
        )

    def _log_failure(self, error: Exception, work: str = "add a chart to an alert") -> None:
        """Log why a chart was dropped, unless the previous chart failed for the same reason."""
        reason = str(error) if isinstance(error, ChartError | SlackError) else f"{error!r}."
        if reason != self._last_logged_reason:
            self._last_logged_reason = reason
            log.warning("Could not %s: %s", work, reason)
