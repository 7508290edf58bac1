"""Posts the week's report at the time in `report.digest`."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta

from bot.bus import Bus
from bot.charts.time_chart import TimeChart
from bot.clock import parse_weekly_time
from bot.reports.building import build_report
from bot.reports.report_views import report_card, report_chart
from bot.text.cards import Notice
from collectors.common.units import DAY, MINUTE

log = logging.getLogger(__name__)

_WEEK_S = 7 * DAY
_MAX_LATE_S = 2 * DAY  # a bot that was down for longer than this skips the week


class Digest:
    """Sends one digest a week. Its message's key names the week, so a restart cannot repeat it."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        # Is given the message's key and the chart, if the receiver can show pictures.
        self.add_chart: Callable[[str, TimeChart], None] | None = None
        self._done: str | None = None  # the key of the latest week that has been dealt with

    async def run(self) -> None:
        """Check for a due digest every minute, until cancelled."""
        has_failed = False
        while True:
            try:
                await self.send_if_due()
                has_failed = False
            except Exception as error:
                if not has_failed:
                    log.warning("The weekly digest must wait: %s", error)
                has_failed = True
            await asyncio.sleep(MINUTE)

    async def send_if_due(self) -> None:
        """Queue this week's digest, if its time has come. A week with no GPU time gets none."""
        bus, config = self._bus, self._bus.engine.config
        if not config.report.digest:
            return
        due = _latest_due(config.report.digest, bus.clock())
        key = f"digest-{due:%G-W%V}"
        is_late = bus.clock() - due.timestamp() > _MAX_LATE_S
        if key == self._done or is_late or bus.store.messages.get(key):
            return
        seconds = min(_WEEK_S, config.history.keep)
        report = await build_report(bus.engine, bus.store.archive, seconds)
        self._done = key
        if chart := report_chart(report):
            card = report_card(report)
            bus.commit([Notice(key, replace(card, title=f"Weekly digest: {card.title}"))])
            if self.add_chart:
                self.add_chart(key, chart)


def _latest_due(setting: str, now: float) -> datetime:
    """Return the latest local time, up to `now`, that matches the setting."""
    weekday, hour, minute = parse_weekly_time(setting)
    today = datetime.fromtimestamp(now)
    due = today.replace(hour=hour, minute=minute, second=0, microsecond=0)
    due -= timedelta(days=(today.weekday() - weekday) % 7)
    return due if due <= today else due - timedelta(weeks=1)
