"""Measures the CPU time and memory of a Kubernetes queue, with one Job on each node.

Usage: python -m benchmarks.kubernetes [NODES]
"""

import asyncio
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

from bot.config import Config
from bot.engine import Engine
from collectors.config import CollectorSettings
from collectors.events import RunEvent, parse_event
from collectors.schedulers.commands import local_command
from collectors.schedulers.poller import JobPoller
from tests.support.kubernetes_api import ApiStandIn, changed, recorded


async def measure(count: int, kubeconfig: Path) -> None:
    api, pod, node = ApiStandIn(), recorded("Pod", "running"), recorded("Node", "gpu1")
    for number in range(count):
        job = {"apiVersion": "batch/v1", "kind": "Job", "name": f"j{number}", "controller": True}
        own = changed(pod, f"p{number}", ownerReferences=[job | {"uid": f"uid-j{number}"}])
        own["spec"]["nodeName"] = f"n{number}"
        api.objects["pods"].append(own)
        api.objects["nodes"].append(changed(node, f"n{number}"))
        bare = {"metadata": {"namespace": "vision", "labels": {"owner": f"u{number % 500}"}}}
        api.objects["jobs"].append(changed(bare, f"j{number}"))
    await api.start(kubeconfig)
    os.environ["KUBECONFIG"] = str(kubeconfig)
    settings = CollectorSettings(scheduler="kubernetes", node="bot", poll_scheduler=True)
    poller, memory = JobPoller(settings, local_command, time.time), psutil.Process().memory_info
    before, began = memory().rss, time.process_time()
    await poller.poll()
    print(f"first lists, with their server: {time.process_time() - began:.2f} s", end=", ")
    print(f"{(memory().rss - before) / 2**20:.0f} MiB")
    began = time.process_time()
    (event,) = await poller.poll()
    print(f"one queue: {time.process_time() - began:.2f} s", end=", ")
    print(f"{len(line := event.model_dump_json()) / 2**20:.1f} MiB as an event")
    await poller.close()
    await api.stop()

    engine = Engine(Config(), now := time.time())
    for name in ("bot", *event.nodes):
        engine.cluster.node(name, now).source = "collector"
    for job in event.jobs:
        (name,) = job.gpus
        part = {"run": f"{name}:1:1", "job": job.id, "user": "an unknown user", "started": now}
        list(engine.apply(RunEvent(time=now, node=name, name=job.id, **part)))
    for label in ("first queue, which gives every run its owner", "later queue"):
        parsed, began = parse_event(line), time.process_time()
        list(engine.apply(parsed))
        print(f"the engine's {label}: {time.process_time() - began:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        nodes = int(sys.argv[1]) if sys.argv[1:] else 12_500
        asyncio.run(measure(nodes, Path(folder, "kubeconfig")))
