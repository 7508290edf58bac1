"""A `Timeline` with a real store behind it, and commands to ask it things."""

from contextlib import ExitStack

import pytest

from bot.bus import Bus
from bot.commands.base import Caller
from bot.commands.router import Commands
from bot.engine import Engine
from bot.reports.building import build_report
from bot.reports.ended_runs import find_page
from bot.store.archive.runs import RunQuery
from bot.store.opening import open_store
from bot.terminal.text import as_text
from collectors.common.units import DAY
from tests.support.timeline import Timeline

ANA = Caller("ana", frozenset({"ana"}))


class StoredTimeline(Timeline):
    """Commits every change as the bus does, and can be killed and started again."""

    def open(self, folder):
        self.folder, self._stack = folder, ExitStack()
        self._open_store()
        return self

    def _open_store(self):
        self.store = self._stack.enter_context(open_store(self.folder))
        self.engine = Engine(self.config, self.now, self.store.load())
        self.bus = Bus(self.engine, self.store, lambda: self.now)
        self.commands = Commands(self.bus)

    def close(self):
        self._stack.close()

    def crash(self):
        """Start again from what has been stored, as after `kill -9`."""
        self.close()
        self._open_store()

    def snapshot(self):
        self.store.snapshot(self.engine.cluster, self.now)

    def keep(self, changes):
        super().keep(changes)
        if changes:
            self.store.commit(changes, self.engine.cluster, self.now)

    def queue(self, *jobs, **fields):
        """Send the scheduler's queue."""
        self.send("jobs", jobs=list(jobs), **{"nodes": dict.fromkeys(self.nodes)} | fields)

    async def ended(self, **query):
        return (await find_page(self.engine, self.store.archive, RunQuery(**query))).runs

    async def report(self, seconds=7 * DAY):
        return await build_report(self.engine, self.store.archive, seconds)

    async def minutes(self, user=None):
        """The report's GPU-minutes by use, in all or for one user."""
        report = await self.report()
        amount = report.users[user] if user else report.total
        return {use: round(seconds / 60, 1) for use, seconds in amount.gpu_s.items() if seconds > 1}

    async def ask(self, text, caller=ANA):
        return as_text((await self.commands.run("gpus", text, caller)).card)


@pytest.fixture
def stored_line(tmp_path):
    """Makes a `StoredTimeline` from settings."""
    with ExitStack() as stack:

        def make(**settings):
            line = StoredTimeline({"server": {"state_dir": tmp_path / "state"}} | settings)
            stack.callback(line.open(tmp_path / "state").close)
            return line

        yield make
