"""GPUs, claims, runs and alerts as JSON, for the HTTP routes and `--json`. The keys are public."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from bot.claims.devices import visible_devices
from bot.commands.overview import is_halted, run_flags
from bot.engine import Engine
from bot.state.availability import gpu_statuses
from bot.state.claim import Claim
from bot.state.drains import why_closed
from bot.state.node import Node
from bot.state.run import Run

Json = dict[str, Any]


def list_gpus(engine: Engine) -> list[Json]:
    return list(each_gpu(engine))


def each_gpu(engine: Engine) -> Iterator[Json]:
    """Describe the GPUs one by one. The cluster may change between two of them."""
    for node in list(engine.cluster.nodes.values()):
        yield from _describe_gpus(engine, node)


def _describe_gpus(engine: Engine, node: Node) -> list[Json]:
    closed_reason = why_closed(engine.cluster, node)
    return [
        {
            "node": node.name,
            "index": gpu.index,
            "uuid": gpu.uuid,
            "name": gpu.name,
            "status": state,
            "closed_reason": closed_reason,
            "claim": describe_claim(node, claim) if (claim := node.claim_on(gpu)) else None,
            "missing": gpu.is_missing,
            "util": gpu.util,
            "mem_util": gpu.mem_util,
            "mem_used_mib": gpu.mem_used_mib,
            "mem_total_mib": gpu.mem_total_mib,
            "power_w": gpu.power_w,
            "power_limit_w": gpu.power_limit_w,
            "temperature_c": gpu.temperature_c,
            "slices": [asdict(each) for each in gpu.slices],
            "occupants": [
                {key: getattr(occupant, key) for key in ("run", "user", "pids", "mem_mib", "slice")}
                for occupant in gpu.occupants
            ],
        }
        for gpu, state in zip(
            node.gpus, gpu_statuses(engine.cluster, node, engine.now), strict=True
        )
    ]


def list_claims(engine: Engine) -> list[Json]:
    return [describe_claim(node, claim) for node, claim in engine.claims]


def describe_claim(node: Node, claim: Claim) -> Json:
    gpus = node.gpus_of(claim)
    return {
        "node": node.name,
        "gpus": [gpu.index for gpu in gpus],
        "uuids": [gpu.uuid for gpu in gpus],
        "holder": claim.holder.name,
        "user": claim.holder.account,
        "until": claim.until,
        "note": claim.note,
        "cuda_visible_devices": visible_devices(node, gpus),
    }


def list_runs(engine: Engine) -> list[Json]:
    """The live runs."""
    return list(each_run(engine))


def each_run(engine: Engine) -> Iterator[Json]:
    """Describe the live runs one by one. The cluster may change between two of them."""
    for run in list(engine.cluster.runs.values()):
        if run.ended_at is None:
            yield describe_run(engine, run)


def describe_run(engine: Engine, run: Run) -> Json:
    training, save, loss = run.training, run.training.last_save, run.training.loss
    return {
        "run": run.id,
        "label": run.label,
        "name": run.name,
        "display_name": run.display_name,
        "user": run.user,
        "job": run.job,
        "nodes": run.hosts,
        "pids": [pid for part in run.parts for pid in part.pids],
        "gpus": [{"node": use.node, "index": use.index} for use in run.gpus.values()],
        "before_gpus": run.before_gpus,
        "command": run.command,
        "started": run.started,
        "outcome": "requeued" if run.ending == "requeued" else run.outcome,
        "ending": run.ending,
        "exit_code": run.exit_code,
        "signal": run.signal,
        "requeued": run.requeued,
        "step": training.step,
        "total_steps": training.total_steps,
        "epoch": training.epoch,
        "loss": loss if loss is None or math.isfinite(loss) else str(loss),
        "steps_per_second": training.steps.recent,
        "eta_seconds": None if is_halted(run_flags(engine, run)) else training.eta_s,
        "checkpoint": save and {"path": save.path, "step": save.step, "time": save.at},
        "logs": [log for part in run.parts for log in part.logs],
        "output_dirs": [folder for part in run.parts for folder in part.output_dirs],
    }


def list_alerts(engine: Engine) -> list[Json]:
    """The open alerts, pending or firing."""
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
