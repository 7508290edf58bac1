import asyncio
import json
import pwd
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.processes import NOBODY, needs_root, until
from tests.support.serve import BIN, write_config
from tests.support.sshd import smi_gpu, smi_process

heavy = pytest.mark.heavy


def gpuward_scan(*arguments):
    command = [BIN / "gpuward", "scan", *arguments]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


@pytest.fixture
def scan(sshd, tmp_path):
    def run(*arguments, settings=None):
        usual = {"ssh.options": sshd.options, "collector.scheduler": "none"}
        config = write_config(tmp_path / "config.toml", usual | (settings or {}))
        return gpuward_scan("--config", config, "--samples", "2", "--interval", "0.2", *arguments)

    return run


def through(host, cluster):
    variables = (
        word for pair in cluster.env.items() for word in ("--scheduler-env", "=".join(pair))
    )
    return ["--scheduler-host", host, *variables]


async def pids_in(cluster, name, count):
    """Of the sleepers that a job made with `sleeper(name)`."""
    path = cluster.folder / name
    await until(lambda: path.exists() and path.read_text().count("\n") == count, 60)
    return [int(pid) for pid in path.read_text().split()]


def sleeper(name):
    return f"sh -c 'echo $$ >> {name}; exec sleep 600'"


def rows(report, *fields):
    return {(row["host"], row["user"]): [row[f] for f in fields] for row in report["usage"]}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "Name some hosts"),
        (["gpu[3-1]"], "rising numbers"),
        (["--", "-oProxyCommand=x"], "is not a host"),
        (["localhost", "--interval", "soon"], "--interval must be"),
        (["localhost", "--samples", "0"], "--samples"),
        (["localhost", "--scheduler-env", "SGE_ROOT"], "NAME=VALUE"),
        (["localhost", "--scheduler-host", "127.0.0.[1-2]"], "must be one host"),
    ],
)
def test_bad_usage_is_explained(arguments, complaint):
    done = gpuward_scan(*arguments)
    assert (done.returncode, complaint in done.stderr) == (2, True)


@heavy
@needs_root
def test_users_shared_gpus_and_a_dead_host(sshd, scan, children):
    busy = children.start([sys.executable, "-c", "while 1: pass", "\x1b[2Jhidden", "--token=abc"])
    own, other = children.start(["sleep", "601"]), children.start(["sleep", "602"], user=NOBODY)
    sshd.add("gpu1", unprivileged=True).set_gpus(
        smi_gpu(busy.pid, other.pid, util=70),
        smi_gpu(smi_process(own.pid, instance=1), smi_process(other.pid, instance=2), util="N/A"),
        smi_gpu(smi_process(busy.pid, 400), other.pid, util=20),  # a bare context is no use
        smi_gpu(smi_process(own.pid, kind="G")),
    )
    sshd.add_dead("gpu2")
    sshd.add("gpu3").set_nvidia_smi("echo 'NVML: Driver/library version mismatch'; exit 18")

    text = scan(settings={"ssh.hosts": ["gpu[1-3]"]})
    assert text.returncode == 0
    assert len([line for line in text.stdout.splitlines() if "gpu2" in line]) == 1
    assert "gpu3: its GPUs cannot be read: NVML: Driver/library version mismatch" in text.stdout
    assert "gpu1: 3 of 4 GPUs in use" in text.stdout
    assert "Shared: gpu1 GPU 0" in text.stdout
    assert "hidden --token=***" in text.stdout
    assert "\x1b" not in text.stdout

    report = json.loads(scan("gpu[1-2]", "--json").stdout)
    assert rows(report, "used", "gpus", "requested", "peak_gpu_percent", "peak_mem_mib") == {
        ("gpu1", "nobody"): [3, [0, 1, 2], None, 70, 24000],
        ("gpu1", "root"): [2, [0, 1], None, 70, 16000],
    }
    cpu = rows(report, "peak_cpu_percent")
    assert cpu["gpu1", "root"] > cpu["gpu1", "nobody"] == [0]
    (shared,) = report["shared"]
    assert {run["user"]: run["pids"] for run in shared["runs"]} == {
        "root": [busy.pid],
        "nobody": [other.pid],
    }
    assert [host["error"] is None for host in report["hosts"]] == [True, False]


@heavy
@needs_root
def test_only_users_narrows_the_report_and_one_users_separate_runs_are_shown(sshd, scan, children):
    def start(user):
        return children.start(["sleep", "600"], user=pwd.getpwnam(user).pw_uid).pid

    first, second = start("nobody"), start("nobody")
    sshd.add("gpu1", unprivileged=True).set_gpus(
        smi_gpu(first, second),
        smi_gpu(start("nobody"), start("daemon")),
        smi_gpu(start("daemon"), start("bin")),
        smi_gpu(start("bin"), start("bin")),
        smi_gpu(),
    )

    def gpus(report):
        return [[each["gpu"] for each in report[key]] for key in ("shared", "same_user")]

    assert gpus(json.loads(scan("gpu1", "--json").stdout)) == [[1, 2], [0, 3]]
    only = {"runs.only_users": ["nobody"]}
    report = json.loads(scan("gpu1", "--json", settings=only).stdout)
    assert gpus(report) == [[1], [0]]
    assert rows(report, "gpus") == {("gpu1", "nobody"): [[0, 1]]}
    text = scan("gpu1", settings=only).stdout
    assert "4 of 5 GPUs in use" in text
    assert "2 users outside runs.only_users" in text
    assert set(re.findall(r"gpu1 GPU 0 +nobody +- +(\d+)", text)) == {str(first), str(second)}


@heavy
def test_peaks_are_over_every_sample(sshd, scan, children):
    host, trainer = sshd.add("gpu1"), children.start(["sleep", "600"])
    script = host.folder / "bin/nvidia-smi"
    host.set_gpus(smi_gpu(trainer.pid, util=5))
    shutil.copy(script, host.folder / "later")
    host.set_gpus(smi_gpu(trainer.pid, util=95))
    host.set_nvidia_smi(f"{script.read_text()}\nmv {host.folder}/later {script}")
    report = json.loads(scan("gpu1", "--json").stdout)
    assert report["hosts"][0]["gpus"][0]["util"] == 5
    assert report["usage"][0]["peak_gpu_percent"] == 95


@heavy
def test_it_fails_only_if_no_host_is_reached(sshd, scan):
    sshd.add_dead("gpu1")
    done = scan("gpu1")
    assert (done.returncode, "gpu1: not reached" in done.stdout) == (1, True)


@heavy
async def test_use_against_slurms_grants(sshd, scan, slurm, children):
    options = ["-w", "gpu1", "--gres=gpu:1"]
    greedy = slurm.submit(
        f"srun -n2 {sleeper('greedy')}", "-n2", "-Jllama", *options, user="nobody"
    )
    task = (
        slurm.submit(sleeper("task"), "--array=4", "-Jtoken=hunter2", *options, user="daemon")
        + "_4"
    )
    idle = slurm.submit(sleeper("idle"), "-w", "gpu2", "--gres=gpu:2", user="daemon")
    ranks, (neighbour,) = await pids_in(slurm, "greedy", 2), await pids_in(slurm, "task", 1)
    await pids_in(slurm, "idle", 1)
    outside = children.start(["sleep", "600"], user=NOBODY)
    sshd.add("gpu1", unprivileged=True).set_gpus(
        smi_gpu(*ranks), smi_gpu(ranks[1], neighbour), smi_gpu(outside.pid)
    )
    sshd.add("gpu2", unprivileged=True)
    sshd.add("login1")
    arguments = ["gpu[1-2]", *through("login1", slurm)]

    report = json.loads(scan(*arguments, "--json").stdout)
    assert rows(report, "used", "requested", "outside_jobs", "unused", "jobs") == {
        ("gpu1", "nobody"): [3, 1, 1, 0, [greedy]],
        ("gpu1", "daemon"): [1, 1, 0, 0, [task]],
        ("gpu2", "daemon"): [0, 2, 0, 2, [idle]],
    }
    (shared,) = report["shared"]
    assert (shared["gpu"], {run["job"] for run in shared["runs"]}) == (1, {greedy, task})
    assert {run["job_name"] for run in shared["runs"]} == {"llama", "token=***"}
    assert rows(report, "job_names")["gpu1", "nobody"] == [{greedy: "llama"}]
    text = scan(*arguments).stdout
    assert text.count(f"{greedy} (llama)") == 2
    assert "3 used / 1 requested (1 outside any job)" in text
    assert "0 used / 2 requested (2 unused)" in text

    await asyncio.to_thread(slurm.stop_controller)
    done = scan(*arguments)
    assert (done.returncode, "3 used / requested unknown" in done.stdout) == (0, True)
    assert "Shared: gpu1 GPU 1" in done.stdout


@heavy
async def test_grid_engines_jobs_and_tasks_are_told_apart_without_privilege(
    sshd, scan, grid_engine
):
    plain = grid_engine.submit(f"exec {sleeper('plain')}", "-l", "gpu=1", user="nobody")
    array = grid_engine.submit(sleeper("tasks"), "-t", "1-2", "-l", "gpu=1", user="daemon")
    tasks, (alone,) = await pids_in(grid_engine, "tasks", 2), await pids_in(grid_engine, "plain", 1)
    sshd.add("localhost", unprivileged=True).set_gpus(smi_gpu(*tasks), *[smi_gpu(alone)] * 2)
    report = json.loads(scan("localhost", "--json", *through("localhost", grid_engine)).stdout)
    assert rows(report, "used", "requested", "outside_jobs") == {
        ("localhost", "nobody"): [2, 1, 0],
        ("localhost", "daemon"): [1, 2, 0],
    }
    assert rows(report, "jobs")["localhost", "nobody"] == [[plain]]
    (shared,) = report["shared"]
    assert {run["job"] for run in shared["runs"]} == {f"{array}.1", f"{array}.2"}
