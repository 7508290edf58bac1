"""A real Kubernetes cluster of one node, run by tests/standins/kubernetes/cluster.

tests/conftest.py loads this module as a plugin. The tests of one module share a cluster, and the
fixture `kubernetes` gives each of them a namespace of its own in it:

    kubernetes.apply(kubernetes.job("llama", "--on_sigterm", "save", pods=2))
    trainers = await kubernetes.trainers("llama", count=2)
    nvml.set(kubernetes.gpus(trainers))

A start takes 10 to 25 s, and every xdist worker that is given one of a module's tests pays for it.
So write few tests, each with several checks. For other settings, use `running_kubernetes`.
"""

import asyncio
import json
import os
import re
import subprocess
import tempfile
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.standins.nvml import Gpu, Process, gpu_uuid
from tests.support.processes import NOBODY, until

_STAND_INS = Path(__file__).parents[1] / "standins"
_SCRIPT = _STAND_INS / "kubernetes/cluster"
# Worked out on import, before the fixtures give each test another home folder.
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
TOOLS = Path(os.environ.get("CLUSTER_TOOLS") or _CACHE / "gpuward-tests/kubernetes")
_PATH = f"{TOOLS}/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
_PYTHON = "/usr/bin/python3"

needs_kubernetes_tools = pytest.mark.skipif(
    not (TOOLS / ".complete").exists(),
    reason="needs Kubernetes and Helm: run tests/standins/kubernetes/cluster install",
)


async def poll(probe, what, timeout=180):
    """`until`, for a probe that runs kubectl: seldom, and while the stand-ins keep answering."""

    async def slowly():
        return await asyncio.to_thread(probe) or await asyncio.sleep(0.5)

    return await until(slowly, timeout, what=what)


@dataclass(frozen=True)
class Trainer:
    """A toy trainer that runs in a pod."""

    pod: str
    pid: int  # as the tests see it
    node_pid: int  # as a pod with `hostPID` sees it
    gpus: tuple[str, ...]  # the UUIDs that its container was granted


class KubernetesCluster:
    """The node `gpu1`, with `gpu_count` GPUs, no DNS and no route out."""

    node = "gpu1"
    image = "localhost/base:1"  # BusyBox
    host_address = "10.96.0.1"  # where pods find the `host_ports` of the host's loopback

    def __init__(self, root, gpu_count):
        self.gpu_count = gpu_count
        self.namespace = "default"  # of every command that names no other
        self.folder = root / "jobs"  # trainers have it at the same path; anyone may write there
        self.folder.mkdir()
        self.folder.chmod(0o1777)
        self.home = root / "cluster"
        self.pod_logs = self.home / "var/log/pods"
        self.kubelet_folder = self.home / "var/lib/kubelet"
        self.env = {}  # what a process needs to reach this cluster, as an administrator

    def command(self, *argv, stdin="", check=True):
        """Runs `kubectl`, `helm` or `ctr`, and returns its output."""
        done = subprocess.run(
            list(map(str, argv)),
            env={"PATH": _PATH, "HOME": str(self.home), "HELM_NAMESPACE": self.namespace}
            | self.env,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert not (check and done.returncode), f"{argv}: {done.stdout}{done.stderr}"
        return done.stdout

    def kubectl(self, *arguments, **options):
        return self.command("kubectl", "--namespace", self.namespace, *arguments, **options)

    def apply(self, *manifests):
        """Each manifest is a dict, or YAML text."""
        texts = [each if isinstance(each, str) else json.dumps(each) for each in manifests]
        self.kubectl("apply", "--filename=-", stdin="---\n" + "\n---\n".join(texts))

    def get(self, *arguments):
        """One object, such as `get("job/llama")`, or None if there is none."""
        found = self.kubectl("get", *arguments, "--ignore-not-found", "--output=json")
        return json.loads(found) if found else None

    def pods(self, selector=""):
        return json.loads(self.kubectl("get", "pods", "-l", selector, "--output=json"))["items"]

    def describe(self):
        """What to print when a wait times out."""
        return self.kubectl("get", "pods,events", "--all-namespaces", check=False)

    def pod_spec(self, *options, gpus=1, user=NOBODY):
        """A pod that runs tests/standins/toy_train.py with `options`, as pid 1, in `folder`.

        `$(POD)` in an option stands for the pod's name.
        """
        mounts = {"usr": "/usr", "stand-ins": "/stand-ins", "jobs": str(self.folder)}
        sources = mounts | {"stand-ins": str(_STAND_INS)}
        container = {
            "name": "trainer",
            "image": self.image,
            "command": [_PYTHON, "/stand-ins/toy_train.py", *map(str, options)],
            "workingDir": str(self.folder),
            "env": [{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
            "resources": {"limits": {"nvidia.com/gpu": gpus}},
            "volumeMounts": [
                {"name": name, "mountPath": path, "readOnly": name != "jobs"}
                for name, path in mounts.items()
            ],
        }
        return {
            "restartPolicy": "Never",
            "securityContext": {"runAsUser": user, "runAsGroup": user},
            "containers": [container],
            "volumes": [{"name": name, "hostPath": {"path": at}} for name, at in sources.items()],
        }

    def job(self, name, *options, pods=1, labels=None, annotations=None, **pod_options):
        """The manifest of a Job of toy trainers. The labels and annotations are the Job's own."""
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": name, "labels": labels or {}, "annotations": annotations or {}},
            "spec": {
                "completionMode": "Indexed",
                "completions": pods,
                "parallelism": pods,
                "template": {"spec": self.pod_spec(*options, **pod_options)},
            },
        }

    def processes(self):
        """Every process of the node, its pods' included."""
        return psutil.Process(int((self.home / "node.pid").read_text())).children(recursive=True)

    async def trainers(self, name, count=1):
        """Waits for `count` trainers in the pods whose names begin with `name`."""

        def started():
            found = self.running_trainers(name)
            return found if len(found) >= count else None

        return await poll(started, self.describe)

    def running_trainers(self, name=""):
        found = []
        for process in self.processes():
            with suppress(psutil.Error, OSError):
                if process.cmdline()[:2] != [_PYTHON, "/stand-ins/toy_train.py"]:
                    continue
                variables = process.environ()
                status = Path(f"/proc/{process.pid}/status").read_text()
                pids = status.partition("NSpid:")[2].partition("\n")[0].split()
                gpus = tuple(filter(None, variables.get("NVIDIA_VISIBLE_DEVICES", "").split(",")))
                if "POD" in variables and variables["POD"].startswith(name):
                    found.append(Trainer(variables["POD"], process.pid, int(pids[1]), gpus))
        return sorted(found, key=lambda trainer: trainer.pod)

    def gpus(self, trainers, *, in_pod=False, util=97):
        """The node's GPUs for `nvml.set`. With `in_pod`, they are for a collector in a pod."""
        gpus = []
        for index in range(self.gpu_count):
            users = [each for each in trainers if gpu_uuid(index) in each.gpus]
            processes = [Process(each.node_pid if in_pod else each.pid) for each in users]
            gpus.append(Gpu(util=util if users else 0, processes=processes))
        return gpus


@contextmanager
def running_kubernetes(*, gpus=4, host_ports=(), extra_kubelet=""):
    """A new cluster. tests/standins/kubernetes/cluster describes the settings."""
    if os.geteuid() != 0:
        pytest.skip("a real Kubernetes needs root")
    if not (TOOLS / ".complete").exists():
        pytest.skip(needs_kubernetes_tools.kwargs["reason"])
    if not Path(_PYTHON).exists():
        pytest.skip(f"the trainers in pods need {_PYTHON}")
    settings = {
        "PATH": _PATH,
        "CLUSTER_TOOLS": str(TOOLS),
        "CLUSTER_GPUS": str(gpus),
        "CLUSTER_HOST_PORTS": " ".join(map(str, host_ports)),
        "CLUSTER_EXTRA_KUBELET": extra_kubelet,
    }
    # Not under pytest's own folder, whose path is too long for sockets.
    with tempfile.TemporaryDirectory(
        prefix="gpuward-", dir="/tmp", ignore_cleanup_errors=True
    ) as root:
        Path(root).chmod(0o755)
        cluster = KubernetesCluster(Path(root), gpus)

        def script(action):
            argv = [_SCRIPT, action, cluster.home]
            done = subprocess.run(argv, env=settings, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr + _ends_of_logs(cluster.home / "log")
            return done.stdout

        try:
            cluster.env = dict(re.findall(r"^export (?!PATH=)(\w+)=(.*)", script("start"), re.M))
            yield cluster
        finally:
            script("stop")


def _ends_of_logs(folder):
    return "".join(
        f"\n--- {log.name}\n{log.read_text(errors='replace')[-1500:]}" for log in folder.glob("*")
    )


@pytest.fixture(scope="module")
def kubernetes_cluster():
    with running_kubernetes() as cluster:
        yield cluster


@pytest.fixture
def kubernetes(kubernetes_cluster):
    """The module's cluster, with a new namespace. Afterwards its GPUs are free again."""
    cluster = kubernetes_cluster
    cluster.namespace = f"team-{uuid.uuid4().hex[:6]}"
    cluster.kubectl("create", "namespace", cluster.namespace)
    # No pod is admitted until the namespace has this account.
    cluster.kubectl("wait", "--for=create", "serviceaccount/default", "--timeout=120s")
    yield cluster
    cluster.kubectl("delete", "jobs,deployments,statefulsets", "--all", "--wait=false")
    cluster.kubectl("delete", "pods", "--all", "--grace-period=1")
    cluster.kubectl("uncordon", cluster.node)
