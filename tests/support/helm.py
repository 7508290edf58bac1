"""Installs the Helm chart on the test cluster, with this checkout's code and the stand-ins."""

import json
import os
import shutil
import sys
from pathlib import Path

from tests.support.kubernetes import poll

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/gpuward"
_BOT_UID = 10001


class Release:
    """The release `gpuward`, in the namespace `gpuward`.

    Building the real image takes minutes. So the pods get the cluster's BusyBox image, with this
    Python mounted into it through the chart's own values. All else is as the chart makes it.
    """

    def __init__(self, cluster, slack, nvml):
        self._cluster = cluster
        code = cluster.folder.with_name("code")
        for package in ("bot", "collectors"):
            shutil.copytree(ROOT / package, code / package)
        variables = {"PATH": f"{Path(sys.executable).parent}:/usr/bin", "PYTHONPATH": str(code)}
        folders = {"/usr", sys.base_prefix, sys.prefix, str(code)}
        # The stand-in hands out its own address, which must be the one at which pods reach it.
        slack._root = slack._root.replace("127.0.0.1", cluster.host_address)
        self.values = {
            "image": {"repository": cluster.image},
            "tokens": {"slackBot": slack.bot_token, "slackApp": slack.app_token},
            "settings": {"slack": {"api_url": f"{slack._root}/api/"}},
            "bot": _extras(variables, folders),
            "collector": _extras(variables | nvml.env, folders | {str(nvml.folder)}),
        }
        self._provide_volume()

    def _provide_volume(self):
        """The cluster has no storage class, and the kubelet does not change a host path's owner."""
        self.state_dir = self._cluster.folder.with_name("bot-state")
        self.state_dir.mkdir()
        os.chown(self.state_dir, _BOT_UID, _BOT_UID)
        spec = {
            "capacity": {"storage": "10Gi"},
            "accessModes": ["ReadWriteOnce"],
            "hostPath": {"path": str(self.state_dir)},
        }
        kind = {"apiVersion": "v1", "kind": "PersistentVolume"}
        self._cluster.apply(kind | {"metadata": {"name": "bot-state"}, "spec": spec})

    def helm(self, action, *options, values=None):
        """`action` is install or upgrade. `values` are merged into the release's own."""
        self.values = _merged(self.values, values or {})
        command = ["helm", action, "gpuward", CHART, "--namespace=gpuward", "--values=-", *options]
        return self._cluster.command(*command, stdin=json.dumps(self.values))

    def kubectl(self, *arguments, **options):
        return self._cluster.kubectl("--namespace=gpuward", *arguments, **options)

    def get(self, *arguments):
        return self._cluster.get("--namespace=gpuward", *arguments)

    def pods(self, component):
        found = self.get("pods", f"--selector=app.kubernetes.io/component={component}")
        return found["items"] if found else []

    async def ready_pod(self, component):
        """Waits for the only pod of the bot or the collector to pass its probes."""

        def ready():
            pods = self.pods(component)
            if len(pods) != 1 or "deletionTimestamp" in pods[0]["metadata"]:
                return None
            statuses = pods[0]["status"].get("containerStatuses", [])
            return pods[0] if any(status["ready"] for status in statuses) else None

        return await poll(ready, self.describe)

    def describe(self):
        """What to print when a wait times out."""
        logs = sorted(self._cluster.pod_logs.glob("gpuward_*/*/*.log"))
        return self._cluster.describe() + "".join(f"\n{log}\n{log.read_text()}" for log in logs)


def _extras(variables, folders):
    """The values that give a pod these variables, and these host folders at the same paths."""
    named = {f"host-{number}": path for number, path in enumerate(sorted(folders))}
    return {
        "extraEnv": [{"name": name, "value": value} for name, value in variables.items()],
        "extraVolumes": [{"name": name, "hostPath": {"path": at}} for name, at in named.items()],
        "extraVolumeMounts": [
            {"name": name, "mountPath": at, "readOnly": True} for name, at in named.items()
        ],
    }


def _merged(old, new):
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}
