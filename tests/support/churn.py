"""Short runs coming and going for days, through the real engine and store on a supplied clock."""

import asyncio
import random
from collections import Counter, deque
from dataclasses import dataclass
from itertools import count

from bot.alerts.alert import AlertChange
from bot.alerts.board import Mute
from bot.cancel.record import Cancel, Dispatch
from bot.config import Config
from bot.engine import Engine
from bot.store.messages import PRINTED
from bot.store.records import Store
from bot.store.snapshots import Snapshots
from collectors import events
from collectors.common.units import DAY
from collectors.requests import Answer, StopStatus
from tests.support.timeline import START

_GPUS = 8
_POLLS_PER_RUN = 4
_POLLS_PER_SNAPSHOT = 20
_NODE_LIFETIME_S = 2 * DAY  # then a node with a new name replaces it, as in a cloud
_OUTCOME_WEIGHTS = {"finished": 85, "failed": 5, "nan": 4, "muted": 2, "cancelled": 4}


@dataclass
class _Run:
    """One simulated run. `fate` is how it will go, a key of `_OUTCOME_WEIGHTS`."""

    id: str
    user: str
    pid: int
    fate: str
    polls: int = 0


class Churn:
    """A simulated node with a run on each GPU. Polls are spaced to give `runs_per_day`."""

    def __init__(self, database, runs_per_day):
        # Only sizes matter here.
        database.execute("PRAGMA synchronous = OFF")
        database.execute("PRAGMA journal_mode = MEMORY")
        self.now, self.database, self.store = START, database, Store(database)
        self._poll_s = DAY * _GPUS / _POLLS_PER_RUN / runs_per_day
        self.engine = Engine(Config(), self.now)
        self._snapshots = Snapshots(self.store, self.engine.cluster, self.now)
        self.seen = Counter()
        self._random, self._pids = random.Random(1), count(1)
        self._node, self._runs, self._changes = "", {}, []

    def play(self, days):
        for poll in range(round(days * DAY / self._poll_s)):
            self.now = self.engine.now = self.now + self._poll_s
            self._poll()
            self._store([*self._changes, *self.engine.tick(self.now)])
            self._changes = []
            if poll % _POLLS_PER_SNAPSHOT == 0:
                self._snapshots.store_part(self.now)
                asyncio.run(self.store.archive.catch_up())
            for key in self.store.messages.unsent():
                self.store.messages.mark_sent(self.store.messages.get(key), PRINTED)

    def _poll(self):
        if (name := f"node{self.now // _NODE_LIFETIME_S:.0f}") != self._node:
            self._node, self._runs = name, {}
            self.engine.cluster.node(self._node, self.now).source = "collector"
        self._send(events.HeartbeatEvent, interval_s=self._poll_s)
        for index in range(_GPUS):
            run = self._runs.get(index)
            if run and run.polls == _POLLS_PER_RUN:
                self._end(run)
            if not run or run.polls == _POLLS_PER_RUN:
                run = self._runs[index] = self._start()
            run.polls += 1
            loss = float("nan") if run.fate in ("nan", "muted") else 2.0
            self._send(events.ProgressEvent, run=run.id, step=run.polls, loss=loss)
        gpus = [
            {"index": index, "util": 90, "processes": [{"pid": run.pid, "run": run.id}]}
            for index, run in self._runs.items()
        ]
        self._send(events.GpuEvent, gpus=gpus)
        # Each node polls a scheduler of its own.
        self._send(events.JobsEvent, jobs=[])

    def _start(self):
        pid, (fate,) = (
            next(self._pids),
            self._random.choices([*_OUTCOME_WEIGHTS], _OUTCOME_WEIGHTS.values()),
        )
        run = _Run(f"{self._node}:{pid}", f"user{pid % 5}", pid, fate)
        job = f"{pid // 50}_{pid % 50}" if pid % 2 and fate != "cancelled" else None
        about = {"user": run.user, "started": self.now, "pids": [pid], "job": job}
        self._send(events.RunEvent, run=run.id, group=f"port-{pid}", **about)
        self.seen["runs"] += 1
        if fate == "muted":
            self.engine.board.mutes.append(Mute("run", run.id, run.id, self.now + DAY, run.user))
            self._changes.append(self.engine.board)
            self.seen["mutes"] += 1
        return run

    def _end(self, run):
        if run.fate == "cancelled":
            known = self.engine.cluster.runs[run.id]
            self._store(
                self.engine.cancels.begin(known, "now", run.user, self.now, by_owner=True)[1]
            )
        if run.fate == "failed":
            error = events.RunError(kind="cuda_oom", text="CUDA out of memory")
            self._send(events.RunEndedEvent, run=run.id, outcome="failed", error=error)
        else:
            self._send(events.RunEndedEvent, run=run.id, outcome="finished")

    def _send(self, kind, **fields):
        self._changes += self.engine.apply(kind(time=self.now, node=self._node, **fields))

    def _store(self, changes):
        """Every request finds the run's processes already gone."""
        self.store.commit(changes, self.engine.cluster, self.now)
        gone = StopStatus(ranks_alive=0, processes_alive=0, gpus_held=False)
        for change in changes:
            self.seen["alerts"] += isinstance(change, AlertChange) and change.what == "fired"
            self.seen["cancels"] += isinstance(change, Cancel) and change.result == "stopped"
        for dispatch in (change for change in changes if isinstance(change, Dispatch)):
            answer = Answer(id=dispatch.request.id, status=gone)
            self._store(list(self.engine.cancels.note_answer(answer, self.now)))

    def rows(self):
        query = "SELECT name FROM sqlite_schema WHERE type = 'table'"
        return {
            table: self.database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]
            for (table,) in self.database.execute(query).fetchall()
        }

    def entries(self):
        """The size of every container that the engine can reach, by class and attribute."""
        sizes, visited, waiting = Counter(), set(), [("", self.engine), ("", self._snapshots)]
        while waiting:
            name, value = waiting.pop()
            if id(value) in visited:
                continue
            visited.add(id(value))
            if isinstance(value, dict | list | set | tuple | deque):
                sizes[name] += len(value)
                waiting += [
                    (name, v) for v in (value.values() if isinstance(value, dict) else value)
                ]
            elif type(value).__module__.startswith("bot."):
                attributes = getattr(value, "__dict__", None) or getattr(value, "__slots__", ())
                waiting += [(f"{type(value).__name__}.{a}", getattr(value, a)) for a in attributes]
        return sizes
