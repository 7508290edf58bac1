"""The events of many nodes that hold either one run together, or one run each."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import count

from collectors.requests import Answer, Diagnostics, RankSample, SavedCheckpoint, StopStatus

START = 1_800_000_000.0
POLL_S = 10
GPUS = 8
# Each phase, and how many polls it takes. `node_down` fires after 12, and `stall` here after 17.
PHASES = {"join": 1, "work": 8, "save": 2, "hang": 20, "recover": 2, "lost node": 14, "end": 3}


def node_name(number):
    return f"n{number:05}"


@dataclass
class WideCluster:
    """Yields events as dictionaries, one poll at a time, in the order of their times."""

    nodes: int
    wide: bool = True  # one run on all the nodes
    join_by: str = "group"  # or "job"
    queue: bool = False  # a scheduler lists the jobs
    collectors: bool = True  # otherwise publishers, which send no heartbeats
    spread: bool = False  # each node polls at a moment of its own
    gpus: int = GPUS
    start: float = START

    def __post_init__(self):
        self.polls, self.step, self._sequence = 0, 0, count()
        self.stuck = self.nodes * 2 // 3  # the node whose first rank hangs, and which is later lost

    def phase(self, name):
        for number in range(PHASES[name]):
            yield from self.poll(name, number)

    def poll(self, phase="work", number=0):
        began = self.start + self.polls * POLL_S
        if phase in ("join", "work", "save", "recover", "lost node"):
            self.step += POLL_S
        if self.queue:
            yield self._queue(began, "finished" if (phase, number) == ("end", 2) else "running")
        for node in range(self.nodes):
            if phase == "lost node" and node == self.stuck:
                continue
            head = {"time": began + self.spread * POLL_S * node / self.nodes}
            head["node"] = node_name(node)
            for event in self._events(node, phase, number):
                stamp = {"stream": "s", "seq": next(self._sequence)} if self.collectors else {}
                yield head | stamp | event
        self.polls += 1

    def part(self, node):
        return f"{node_name(node)}:4000:1"

    def _job(self, node):
        return "7" if self.wide else str(7 + node)

    def _events(self, node, phase, number):
        run, is_over = {"run": self.part(node)}, phase == "end"
        if self.collectors:
            live = [] if is_over and number else [self.part(node)]
            yield {"type": "heartbeat", "interval_s": POLL_S, "runs": live}
        if not is_over and (phase == "join" or (self.polls + node) % 6 == 0):
            yield run | self._description(node)
        yield {"type": "gpu", "gpus": [self._gpu(node, index, phase) for index in range(self.gpus)]}
        if is_over:
            if number == 0:
                yield run | {"type": "run_ended", "outcome": "unknown", "exit_code": 0}
            return
        first = node * self.gpus * self.wide
        ranks = [{"pid": 4001 + i, "rank": first + i, "cpu_cores": 0.1} for i in range(self.gpus)]
        yield run | {"type": "activity", "ranks": ranks}
        if phase != "hang":
            yield run | {"type": "progress", "step": self.step, "total_steps": 10**6, "loss": 2.0}
        if phase == "save":
            save = {"path": f"/out/{node}/checkpoint-90", "step": 90, "complete": number > 0}
            yield run | {"type": "checkpoint", "size_bytes": 2**30} | save

    def _description(self, node):
        about = {"type": "run", "user": "ana", "name": "pretrain", "started": self.start}
        about |= {"command": "torchrun pretrain.py", "pids": list(range(4000, 4001 + self.gpus))}
        about |= {"output_dirs": [f"/out/{node}"], "on_sigterm": "saves"}
        if self.join_by == "group":
            about["group"] = f"ring-{self._job(node)}"
        if self.queue or self.join_by == "job":
            about["job"] = self._job(node)
        return about

    def _gpu(self, node, index, phase):
        gpu = {"index": index, "uuid": f"GPU-{node}-{index}", "name": "H100", "power_limit_w": 700}
        process = {"pid": 4001 + index, "run": self.part(node), "user": "ana", "mem_mib": 60_000}
        gpu["processes"] = [] if phase == "end" else [process]
        if phase == "end" or (phase == "hang" and (node, index) == (self.stuck, 0)):
            return gpu | {"util": 0, "mem_util": 0, "power_w": 75}
        if phase == "hang":
            return gpu | {"util": 100, "mem_util": 0, "power_w": 130}
        return gpu | {"util": 90 + (node + index + self.polls) % 11, "mem_util": 40, "power_w": 550}

    def _queue(self, time, state):
        jobs = {}
        for node in range(self.nodes):
            job = {"id": self._job(node), "user": "ana", "state": state, "started": self.start}
            jobs.setdefault(job["id"], job | {"gpus": {}})["gpus"][node_name(node)] = self.gpus
        nodes = dict.fromkeys(map(node_name, range(self.nodes)))
        head = {"type": "jobs", "time": time, "node": "login"}
        return head | {"jobs": list(jobs.values()), "nodes": nodes}


class WideCollectors:
    """Connects a collector for each node. The run saves for three rounds, and then exits."""

    def __init__(self, cluster, bus):
        self._cluster, self.requests, self._rounds = cluster, 0, Counter()
        self.failing = set()  # the nodes whose requests fail
        for node in range(cluster.nodes):
            bus.attach(node_name(node), partial(self._answer, node))

    def _ranks(self, node):
        for index in range(self._cluster.gpus):
            is_stuck = (node, index) == (self._cluster.stuck, 0)
            place, waiting_for = ("load", None) if is_stuck else ("all_reduce", "collective")
            where = {"places": [place] * 2, "stack": place, "waiting_for": waiting_for}
            yield RankSample(pid=4001 + index, rank=node * self._cluster.gpus + index, **where)

    async def _answer(self, node, request):
        self.requests += 1
        if node in self.failing:
            return Answer(id=request.id, failure="it timed out")
        if request.type == "peek":
            return Answer(id=request.id, glimpse=Diagnostics(ranks=list(self._ranks(node))))
        if request.type not in ("verify", "end"):
            return Answer(id=request.id)
        self._rounds[node] += 1
        if self._rounds[node] <= 3:
            writing = {"unfinished": [f"/out/{node}/checkpoint-99"], "growing": True}
            written = str(self._rounds[node])
            status = StopStatus(ranks_alive=GPUS, processes_alive=GPUS, written=written, **writing)
        else:
            saved = SavedCheckpoint(path=f"/out/{node}/checkpoint-99", step=99)
            done = {"saved": saved, "last_good": saved, "gpus_held": False, "script_pid": 3000}
            status = StopStatus(ranks_alive=0, processes_alive=0, written="all", **done)
        return Answer(id=request.id, status=status)
