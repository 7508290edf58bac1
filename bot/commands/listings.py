"""GPUs, runs and alerts for programs to read."""

import math
from dataclasses import asdict
from typing import Any

from bot.commands.overview import is_halted, troubles
from bot.engine import Engine
from bot.state.availability import status
from bot.state.run import Run

Json = dict[str, Any]


def list_gpus(engine: Engine) -> list[Json]:
    return [
        {
            "node": node.name,
            "index": gpu.index,
            "uuid": gpu.uuid,
            "name": gpu.name,
            "status": status(node, gpu, engine.now),
            "util": gpu.util,
            "mem_used_mib": gpu.mem_used_mib,
            "mem_total_mib": gpu.mem_total_mib,
            "power_w": gpu.power_w,
            "power_limit_w": gpu.power_limit_w,
            "temperature_c": gpu.temperature_c,
            "slices": [asdict(each) for each in gpu.slices],
            "occupants": [
                {key: getattr(seat, key) for key in ("run", "user", "pids", "mem_mib", "slice")}
                for seat in gpu.occupants
            ],
        }
        for node in engine.cluster.nodes.values()
        for gpu in node.gpus
    ]


def list_runs(engine: Engine) -> list[Json]:
    return [describe_run(engine, x) for x in engine.cluster.runs.values() if x.ended_at is None]


def describe_run(engine: Engine, run: Run) -> Json:
    training, save, loss = run.training, run.training.last_save, run.training.loss
    return {
        "run": run.id,
        "label": run.label,
        "name": run.name,
        "user": run.user,
        "job": run.job,
        "nodes": run.hosts,
        "pids": [pid for part in run.parts for pid in part.pids],
        "gpus": [{"node": use.node, "index": use.index} for use in run.gpus.values()],
        "command": run.command,
        "started": run.started,
        "outcome": run.outcome,
        "step": training.step,
        "total_steps": training.total_steps,
        "epoch": training.epoch,
        "loss": loss if loss is None or math.isfinite(loss) else str(loss),
        "steps_per_second": training.steps.recent,
        "eta_seconds": None if is_halted(troubles(engine, run)) else training.eta_s,
        "checkpoint": save and {"path": save.path, "step": save.step, "time": save.at},
        "logs": [log for part in run.parts for log in part.logs],
        "output_dirs": [folder for part in run.parts for folder in part.output_dirs],
    }


def list_alerts(engine: Engine) -> list[Json]:
    return [
        {
            "rule": alert.rule,
            "state": alert.state,
            "run": alert.subject.run,
            "nodes": list(alert.subject.nodes),
            "fired_at": alert.fired_at,
            "title": alert.card and alert.card.title,
        }
        for alert in engine.alerts
    ]
