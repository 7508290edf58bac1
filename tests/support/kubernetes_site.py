"""`gpuward serve` beside a real Kubernetes, with a driver that lists the pods' Python processes."""

import asyncio
import json
import re
from contextlib import suppress

import psutil

from tests.support.kubernetes import Trainer, poll
from tests.support.processes import until
from tests.support.serve import BIN, Served, slack_settings, write_config

PYTHON = "/usr/bin/python3"
OWNED = {"owner": "ana"}


def with_exit_status(spec, status):
    """Make the pod's toy trainer, still as pid 1, exit with this status."""
    _, script, *options = spec["containers"][0]["command"]
    code = (
        f"import atexit, os, runpy; atexit.register(os._exit, {status}); runpy.run_path({script!r})"
    )
    spec["containers"][0]["command"] = [PYTHON, "-c", code, *options]


def under_bash(spec, then):
    """Make a shell pid 1. It runs the command `then` after the trainer."""
    container = spec["containers"][0]
    container["command"] = ["/usr/bin/bash", "-c", f"{' '.join(container['command'])}; {then}"]


class KubernetesSite:
    """U1 is ana, U2 is bo, and U3 is an admin."""

    def __init__(self, cluster, slack, nvml, children, folder):
        self.cluster, self.slack = cluster, slack
        self._nvml, self._children, self._folder = nvml, children, folder
        self.off_gpus = set()  # the beginnings of the names of pods that the driver does not list

    async def start(self, *, collector_port=None):
        """With a port, the node has a `gpuward-collector`, which sees only pods."""
        env = self._nvml.env | {"KUBECONFIG": self.cluster.env["KUBECONFIG"]}
        own = {"collector.scheduler": "kubernetes", "collector.interval": 0.5}
        settings = slack_settings(self.slack) | own | {"slack.users": {"ana": "U1", "bo": "U2"}}
        settings |= {"rules.overuse.after": 3, "rules.clash.after": 3}
        self._driver = asyncio.create_task(self._list_processes())
        if collector_port:
            token = "a-long-random-string"
            link = {"collector.bot_url": f"http://127.0.0.1:{collector_port}"}
            link |= {"collector.token": token, "collector.state_dir": self._folder / "node"}
            config = write_config(
                self._folder / "node.toml", own | link | {"collector.node": "gpu1"}
            )
            command = [BIN / "gpuward-collector", "--config", config]
            self._children.start(command, env=env, log=self._folder / "node.log")
            settings |= {"server.listen": f"127.0.0.1:{collector_port}", "server.token": token}
            settings["collector.node"], env = "bot", {"KUBECONFIG": env["KUBECONFIG"]}
        self.bot = await Served(self._children, self._folder, settings, env).start()
        await self.slack.connected()
        return self

    def stop(self):
        self._driver.cancel()

    async def _list_processes(self):
        while True:
            self._nvml.set(self.cluster.gpus(await asyncio.to_thread(self._trainers)))
            await asyncio.sleep(0.3)

    def _trainers(self):
        found = []
        for process in self.cluster.processes():
            with suppress(psutil.Error):
                variables = process.environ() if process.cmdline()[:1] == [PYTHON] else {}
                if "POD" in variables and not variables["POD"].startswith(tuple(self.off_gpus)):
                    gpus = variables.get("USES") or variables["NVIDIA_VISIBLE_DEVICES"]
                    found.append(Trainer(variables["POD"], process.pid, 0, tuple(gpus.split(","))))
        return found

    def id(self, name):
        return f"{self.cluster.namespace}/{name}"

    def output_dir(self, name):
        return self.cluster.folder / f"{self.cluster.namespace}-{name}"

    async def kubectl(self, *arguments, **options):
        return await asyncio.to_thread(self.cluster.kubectl, *arguments, **options)

    async def apply(self, *manifests):
        await asyncio.to_thread(self.cluster.apply, *manifests)

    async def get(self, *arguments):
        return await asyncio.to_thread(self.cluster.get, *arguments)

    async def evict(self, pod):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{self.cluster.namespace}/pods/{pod}/eviction"
        await self.kubectl("create", "--raw", path, "--filename=-", stdin=json.dumps(body))

    async def no_pods(self, name):
        def are_gone():
            return not any(pod["metadata"]["name"].startswith(name) for pod in self.cluster.pods())

        await poll(are_gone, self.cluster.describe)

    async def run(self, name, condition=lambda run: run["step"]):
        return await self.bot.run_where(lambda run: run["name"] == self.id(name) and condition(run))

    async def ask(self, command, text, user="U1"):
        return await (await self.slack.command(command, text, user)).wait(timeout=60)

    def about(self, name):
        """The messages that name the workload, other than answers to commands."""
        shared = (each for each in self.slack.messages if each.visibility != "ephemeral")
        return [each for each in shared if each.matches(rf"{re.escape(self.id(name))}(?![\w-])")]

    async def says(self, name, pattern):
        def found():
            return next((each for each in self.about(name) if each.matches(pattern)), None)

        def seen():
            return (
                f"{name}: {pattern}: {[each.text for each in self.about(name)]}\n{self.bot.output}"
            )

        return await until(found, 120, what=seen)
