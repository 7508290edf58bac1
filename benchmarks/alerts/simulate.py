"""Turn the story of one training run into the events its collector would publish."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

Event = dict[str, Any]
# "barrier": the first rank is off the GPU and the others spin in a collective, waiting for it.
# "one_works": the first rank works alone, and the others spin.
Load = Literal["work", "idle", "spin", "barrier", "one_works"]

START = 1_800_000_000.0
INTERVAL = 10.0
MINUTE = 60.0
LENGTH = 240 * MINUTE


@dataclass(frozen=True)
class Phase:
    """A stretch of a simulated run during which its behaviour does not change."""

    seconds: float
    load: Load
    pace: float = 0.0  # training speed as a share of normal; 0 means no steps
    chatter: bool = False  # prints lines that are not progress
    saving: bool = False  # writes a checkpoint, complete when the phase ends
    stuck: bool = False  # the checkpoint stops growing
    ends_epoch: bool = False
    bar: bool = False  # moves a progress bar that does not count steps
    writes: bool = False  # writes large files that are not recognised as checkpoints
    cpu_cores: float | None = None  # of each rank
    helper_cores: float | None = None  # of its other processes together
    waiting_in: str | None = None  # a debugger or a prompt


@dataclass(frozen=True)
class Visitor:
    """Another user's process on the run's first GPU."""

    start: float
    seconds: float


@dataclass
class Story:
    """The script of one simulated run, and the alert that it must raise, if any."""

    phases: list[Phase]
    gpus: int
    step_seconds: float
    power_share: float  # of the power limit, while working
    idle_share: float  # likewise, holding memory and doing nothing
    spin_share: float  # likewise, waiting in a collective at 100% utilisation
    util: float  # per cent, while working
    log_seconds: float | None = 0.0  # least time between progress lines; None: no steps seen
    logs_epochs: bool = False
    steps_restart_each_epoch: bool = False
    checkpoints_seen: bool = True
    reports_power: bool = True
    mem_util: float = 45.0  # per cent, while working at full utilisation
    old_collector: bool = False  # sends no memory utilisation, and of its processes only ranks' CPU
    interactive: bool = False
    command: str = "python train.py"
    ends_at: float = LENGTH  # the run finishes and leaves its GPUs
    outage: tuple[float, float] | None = None  # the node is unreachable; its events are lost
    visitors: list[Visitor] = field(default_factory=list)
    fault: str | None = None  # the rule that must fire, once
    fault_at: float = 0.0
    fault_ends: bool = False  # the alert must resolve; otherwise it must not
    allowed: frozenset[str] = frozenset()  # rules that may fire without counting as false


def events(story: Story, node: str, rng: random.Random) -> Iterator[Event]:
    run = f"{node}-run"
    for elapsed, kind, body in _happenings(story, node, run, rng):
        if story.outage and story.outage[0] <= elapsed < story.outage[1]:
            continue
        head = {"type": kind, "time": round(START + elapsed, 1), "node": node}
        yield head | body if kind == "gpu" else head | {"run": run} | body


def _happenings(
    story: Story, node: str, run: str, rng: random.Random
) -> Iterator[tuple[float, str, Event]]:
    yield 0.0, "run", _run("ana", story.command, 0.0) | {"interactive": story.interactive}
    phases = iter(story.phases)
    phase = Phase(0.0, "idle")
    phase_end = epoch_start = logged_at = steps = 0.0
    logged_step = step_offset = epoch = 0
    checkpoint: Event = {}
    had_activity = False
    present: set[Visitor] = set()
    now = rng.uniform(0, INTERVAL)
    while now < story.ends_at:
        while now >= phase_end:
            if phase.saving and story.checkpoints_seen:
                yield now, "checkpoint", checkpoint | {"complete": True}
            if phase.ends_epoch:
                epoch += 1
                if story.logs_epochs:
                    seconds = round(phase_end - epoch_start, 1)
                    yield now, "epoch", {"epoch": epoch, "seconds": seconds}
                if story.steps_restart_each_epoch:
                    step_offset = int(steps)
                epoch_start = phase_end
            phase = next(phases)
            phase_end += phase.seconds
            if phase.saving and story.checkpoints_seen:
                path = f"/data/{run}/checkpoint-{int(steps)}"
                checkpoint = {"path": path, "step": int(steps), "size_bytes": 0}

        if phase.saving and checkpoint and not (phase.stuck and checkpoint["size_bytes"]):
            checkpoint["size_bytes"] += rng.randrange(10**8, 10**9)
            yield now, "checkpoint", checkpoint | {"complete": False}
        steps += INTERVAL * phase.pace / story.step_seconds * rng.lognormvariate(0, 0.08)
        due = story.log_seconds is not None and now - logged_at >= story.log_seconds
        if due and phase.pace and int(steps) > logged_step:
            logged_at, logged_step = now, int(steps)
            loss = round(0.5 + 20 / (steps + 50) ** 0.5 + rng.gauss(0, 0.02), 4)
            yield now, "progress", {"step": logged_step - step_offset, "loss": loss}
        if phase.chatter and rng.random() < 0.4:
            yield now, "output", {}
        if phase.bar:
            yield now, "output", {"working": True}
        if (activity := _activity(story, phase)) or had_activity:
            yield now, "activity", activity
        had_activity = bool(activity)

        gpus = [_gpu(story, phase, node, run, index, rng) for index in range(story.gpus)]
        for number, visitor in enumerate(story.visitors):
            guest = f"{node}-guest{number}"
            if visitor.start <= now < visitor.start + visitor.seconds:
                if visitor not in present:
                    present.add(visitor)
                    about = _run("bo", "python -m ipykernel_launcher", now)
                    yield now, "run", about | {"run": guest, "interactive": True}
                process = {"pid": 9000 + number, "run": guest, "user": "bo", "mem_mib": 9000}
                gpus[0]["processes"].append(process)
                gpus[0]["mem_used_mib"] += process["mem_mib"]
            elif visitor in present:
                present.remove(visitor)
                yield now, "run_ended", {"run": guest, "outcome": "unknown"}
        yield now, "gpu", {"gpus": gpus}
        now += INTERVAL

    if now < LENGTH:
        yield now, "run_ended", {"outcome": "finished"}
    while now < LENGTH:
        gpus = [_gpu(story, Phase(0, "idle"), node, run, i, rng) for i in range(story.gpus)]
        yield now, "gpu", {"gpus": [gpu | {"mem_used_mib": 0, "processes": []} for gpu in gpus]}
        now += INTERVAL


def _run(user: str, command: str, elapsed: float) -> Event:
    started = round(START + elapsed, 1)
    return {"user": user, "name": "train", "command": command, "started": started}


def _activity(story: Story, phase: Phase) -> Event:
    activity: Event = {}
    if phase.cpu_cores is not None:
        ranks = range(story.gpus)
        activity["ranks"] = [{"pid": 100 + i, "cpu_cores": phase.cpu_cores} for i in ranks]
    if story.old_collector:
        return activity
    signs = {
        "written_bytes": 10**8 if phase.writes else None,
        "helper_cores": phase.helper_cores,
        "waiting_in": phase.waiting_in,
    }
    return activity | {name: value for name, value in signs.items() if value}


def _gpu(story: Story, phase: Phase, node: str, run: str, index: int, rng: random.Random) -> Event:
    load = phase.load
    if load == "barrier":
        load = "spin" if index else "idle"
    elif load == "one_works":
        load = "spin" if index else "work"
    if load == "work":
        effort = 0.6 + 0.4 * phase.pace if phase.pace else 0.8
        util = min(100, max(5, round(story.util * effort + rng.gauss(0, 5))))
        share = story.idle_share + (story.power_share - story.idle_share) * effort
        share *= rng.gauss(1, 0.07)
    elif load == "spin":
        util, share = 100, rng.gauss(story.spin_share, 0.002)
    else:
        util, share = 0, rng.gauss(story.idle_share, 0.002)
    # It follows utilisation and draws no random number, so the other readings do not depend on it.
    mem_util = round(story.mem_util * util / 100) if load == "work" else 0
    return {
        "index": index,
        "uuid": f"GPU-{node}-{index}",
        "name": "NVIDIA H100 80GB HBM3",
        "util": util,
        "mem_util": None if story.old_collector else mem_util,
        "mem_used_mib": 61000,
        "mem_total_mib": 81559,
        "power_w": round(min(share, 1) * 700, 1) if story.reports_power else None,
        "power_limit_w": 700 if story.reports_power else None,
        "temperature_c": round(30 + 45 * min(share, 1)),
        "processes": [{"pid": 100 + index, "run": run, "user": "ana", "mem_mib": 60500}],
    }
