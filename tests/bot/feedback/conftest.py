import json

import pytest

from bot.alerts.alert import AlertChange
from bot.cli import reports
from bot.feedback.keeper import CaseKeeper
from collectors.events import parse_event
from tests.support.serve import write_config
from tests.support.stored import ANA, StoredTimeline


class KeptTimeline(StoredTimeline):
    """Gives each poll's events to the bus as one turn, with a `CaseKeeper` attached."""

    def _open_store(self):
        super()._open_store()
        self._queued, self.keeper = [], CaseKeeper(self.engine)
        self._stack.callback(self.keeper.close)
        self.bus.turn_observers.append(self.keeper.observe_turn)
        self.bus.observers += [self.keeper.observe, lambda c: self.changes.append((self.now, c))]

    def send(self, kind, run=None, node="gpu1", **fields):
        head = {"type": kind, "time": self.now, "node": run.node if run else node}
        event = head | ({"run": run.id} if run else {}) | fields
        self._queued.append(parse_event(json.dumps(event)))

    def turn(self):
        events, self._queued = self._queued, []
        self.bus._turn(events)

    def play(self, minutes):
        super().play(minutes, each_poll=self.turn)

    def hung_run(self, minutes):
        """A run that has trained, and then paused for this long. Its alert fires after 3m."""
        run = self.start()
        self.play(2)
        self.save(run)
        self.play(1)
        run.hang()
        self.play(minutes)
        return run

    @property
    def fired(self):
        changes = (change for _, change in self.changes if isinstance(change, AlertChange))
        return [change.alert for change in changes if change.what == "fired"]

    @property
    def cases(self):
        return self.folder / "feedback"

    async def answer(self, word, alert=None, caller=ANA):
        value = f"{word} {(alert or self.fired[-1]).id}"
        reply = await self.commands.press("feedback", value, caller)
        await self.keeper.write_due()
        return reply


@pytest.fixture
def kept_line(tmp_path):
    """Makes a `KeptTimeline` from settings."""
    lines = []

    def make(**settings):
        lines.append(KeptTimeline({"server": {"state_dir": tmp_path / "state"}} | settings))
        return lines[-1].open(tmp_path / "state")

    yield make
    for line in lines:
        line.close()


@pytest.fixture
def replay(tmp_path, capsys):
    """Runs `gpuward replay` with some settings. Returns its text, or its JSON lines."""

    def run(settings=None, *, as_json=True, path=tmp_path / "state"):
        reports.replay(path, write_config(tmp_path / "try.toml", settings or {}), as_json=as_json)
        output = capsys.readouterr().out
        return list(map(json.loads, output.splitlines())) if as_json else output

    return run
