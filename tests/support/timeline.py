"""The engine on a supplied clock, fed as a collector would feed it."""

import json
import random
from dataclasses import dataclass, field

from bot.alerts.alert import AlertChange
from bot.config import Config
from bot.engine import Engine
from bot.terminal.text import as_text
from bot.text.cards import Notice
from collectors.events import parse_event

START = 1_800_000_000.0
POLL_S = 10
MINUTE = 60


@dataclass
class Trainee:
    """One simulated run. Change its fields between calls to `Timeline.play`."""

    id: str
    node: str
    user: str
    gpus: list
    pid: int
    load: str | list = "work"  # work, idle or spin; or one for each GPU
    steps_per_s: float = 1.0
    logs: bool = True
    mem_mib: float = 30_000
    slice: int | None = None
    cpu_cores: float | None = None
    suspended: bool = False
    step: float = 0.0
    # Its memory utilisation while it works. If None, its GPUs send none, as with an old collector.
    mem_util: float | None = None
    spin_power_w: float = 130
    activity: dict = field(default_factory=dict)  # more fields for its activity events

    def load_on(self, index):
        return self.load if isinstance(self.load, str) else self.load[self.gpus.index(index)]

    def hang(self, load="idle"):
        self.load, self.steps_per_s = load, 0

    def resume(self):
        self.load, self.steps_per_s = "work", 1.0


@dataclass
class Timeline:
    """An engine and its simulated nodes, which `play` moves forward one poll at a time."""

    settings: dict = field(default_factory=dict)

    def __post_init__(self):
        self.now = START
        self.config = Config(**self.settings)
        self.engine = Engine(self.config, self.now)
        self.changes = []  # (time, change)
        self.runs = []
        self.nodes = ["gpu1"]
        self.silent = set()  # nodes whose events are lost
        self.readings = {}  # laid over every GPU's own
        self.heartbeat = {}
        self._random = random.Random(1)

    def start(self, name="train", user="ana", gpus=(0,), node="gpu1", **described):
        pid = 100 * (len(self.changes) + len(self.engine.cluster.runs) + 1)
        run = Trainee(f"{node}-{name}", node, user, list(gpus), pid)
        self.runs.append(run)
        if node not in self.nodes:
            self.nodes.append(node)
        about = {"name": name, "command": f"python {name}.py", "started": self.now, "pids": [pid]}
        self.send("run", run, user=user, **about | described)
        return run

    def end(self, run, outcome="unknown", **fields):
        self.runs.remove(run)
        self.send("run_ended", run, outcome=outcome, **fields)

    def save(self, run, complete=True, size_bytes=1000, **fields):
        step = int(run.step)
        path = f"/out/checkpoint-{step}"
        self.send(
            "checkpoint",
            run,
            path=path,
            step=step,
            size_bytes=size_bytes,
            complete=complete,
            **fields,
        )

    def send(self, kind, run=None, node="gpu1", **fields):
        head = {"type": kind, "time": self.now, "node": run.node if run else node}
        if head["node"] not in self.silent:
            event = parse_event(json.dumps(head | ({"run": run.id} if run else {}) | fields))
            self.keep(self.engine.apply(event))

    def keep(self, changes):
        self.changes += [(self.now, change) for change in changes]

    def play(self, minutes, each_poll=lambda: None):
        for _ in range(round(minutes * MINUTE / POLL_S)):
            self.now += POLL_S
            self.keep(self.engine.tick(self.now))
            for node in self.nodes:
                self.send("heartbeat", node=node, interval_s=POLL_S, **self.heartbeat)
                self.send("gpu", node=node, gpus=[self._gpu(node, index) for index in range(4)])
            for run in self.runs:
                self._advance(run)
            each_poll()
            self.keep(self.engine.tick(self.now))

    def season(self, run):
        """Train for long enough that the run's usual pauses and speed are known."""
        self.play(15)
        self.save(run)
        self.play(5)

    def _advance(self, run):
        before, run.step = int(run.step), run.step + run.steps_per_s * POLL_S
        if run.logs and int(run.step) > before:
            self.send("progress", run, step=int(run.step), total_steps=100_000, loss=2.0)
        ranks = [{"pid": run.pid + i, "rank": i, "cpu_cores": run.cpu_cores} for i in run.gpus]
        self.send("activity", run, ranks=ranks, suspended=run.suspended, **run.activity)

    def _gpu(self, node, index):
        here = [run for run in self.runs if run.node == node and index in run.gpus]
        loads = {run.load_on(index) for run in here}
        if "work" in loads:
            util, power_w = self._random.randint(85, 100), self._random.gauss(550, 35)
        elif "spin" in loads:
            util, power_w = 100, self._random.gauss(here[0].spin_power_w, 1)
        else:
            util, power_w = 0, 75
        processes = [
            {
                "pid": r.pid + index,
                "run": r.id,
                "user": r.user,
                "mem_mib": r.mem_mib,
                "slice": r.slice,
            }
            for r in here
        ]
        gpu = {
            "index": index,
            "uuid": f"GPU-{node}-{index}",
            "name": "H100",
            "processes": processes,
        }
        gpu |= {"util": util, "power_w": power_w, "power_limit_w": 700, "mem_total_mib": 81_920}
        if known := [run for run in here if run.mem_util is not None]:
            gpu["mem_util"] = max(run.mem_util * (run.load_on(index) == "work") for run in known)
        return gpu | {"mem_used_mib": sum(run.mem_mib for run in here)} | self.readings

    @property
    def alerts(self):
        """The alerts so far, as in ["stall fired", "stall resolved"]."""
        changes = (change for _, change in self.changes if isinstance(change, AlertChange))
        reported = (each for each in changes if each.what in ("fired", "resolved"))
        return [f"{each.alert.rule} {each.what}" for each in reported]

    @property
    def messages(self):
        """The newest version of each message."""
        return list({c.key: c for _, c in self.changes if isinstance(c, Notice)}.values())

    @property
    def text(self):
        return "\n".join(as_text(message.card) for message in self.messages)
