"""Runs in real Docker, Podman and containerd containers, and under imitations of their monitors."""

import json
import os
import shutil
import subprocess
import tempfile
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path

import psutil
import pytest

from collectors.run_files.containers import find
from tests.support.processes import NOBODY, Children, needs_root, until
from tests.support.terminals import Collector, Puppet, needs_program

pytestmark = needs_root
PYTHON = "/usr/bin/python3"
CRASH = "raise ValueError('bad batch')"
BAR = "sys.stderr.write(f'\\r 10%|###       | {{n}}/9000 [00:05<00:09,  6.37it/s]')"
BARS = "[" + BAR + " for n in range({}, {})]; sys.stderr.flush()"


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o777)
        yield Path(name)


@pytest.fixture
async def collector():
    yield (collector := Collector())
    collector.runs.close()


class Engines:
    """Daemons on sockets of their own. Their containers borrow the host's /usr, and no network."""

    def __init__(self, home, children):
        self.home, self.names, self._children = home, [], children
        (home / "image/usr").mkdir(parents=True)
        for name in ("bin", "lib", "lib64"):
            (home / "image" / name).symlink_to(f"usr/{name}")
        self.cli = {
            "docker": f"docker -H unix://{home}/docker.sock",
            "ctr": f"ctr -a {home}/containerd.sock",
            "podman": f"podman --root {home}/p --runroot {home}/pr --tmpdir {home}/pt"
            " --runtime runc --storage-driver vfs --cgroup-manager cgroupfs --events-backend none",
        }
        (home / "containerd.toml").write_text(
            f'version = 2\nroot = "{home}/c"\nstate = "{home}/cs"\n'
            'disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n'
            f'[grpc]\naddress = "{home}/containerd.sock"\n'
        )
        (home / "daemon.json").write_text(json.dumps({"deprecated-key-path": f"{home}/key"}))
        children.start(f"exec containerd -c {home}/containerd.toml")
        self._wait_for("ctr version")
        self._dockerd = children.start(
            f"exec dockerd --config-file {home}/daemon.json -H unix://{home}/docker.sock"
            f" --containerd {home}/containerd.sock --data-root {home}/d --exec-root {home}/de"
            f" --pidfile {home}/pid --storage-driver vfs --bridge none --iptables=false"
            " --ip-forward=false --ip-masq=false"
        )
        self._wait_for("docker version")
        subprocess.run(["tar", "-C", home / "image", "-cf", home / "image.tar", "."], check=True)
        self.call(f"docker import {home}/image.tar empty")
        find._docker_daemons.cache_clear()

    def call(self, line, check=True):
        engine, _, rest = line.partition(" ")
        child = self._children.start(f"{self.cli[engine]} {rest}", log=self.home / "calls.log")
        assert child.wait(60) == 0 or not check, (self.home / "calls.log").read_text()[-1000:]
        return child.returncode == 0

    def _wait_for(self, line):
        deadline = time.monotonic() + 60
        while not self.call(line, check=time.monotonic() > deadline):
            time.sleep(0.1)

    def run(self, engine, options, folder, command):
        self.names.append((engine, name := uuid.uuid4().hex))
        if engine == "ctr":
            binds = (f"--mount type=bind,src={x},dst={x},options=rbind" for x in ("/usr", folder))
            options += f" {' '.join(binds)} --cwd {folder} --rootfs {self.home}/image {name}"
        else:
            options += f" --name {name} --network none -v /usr:/usr:ro -v {folder}:/work -w /work"
            options += " --ulimit nofile=1024 --ulimit nproc=1024"
            options += " empty" if engine == "docker" else f" --rootfs {self.home}/image"
        self.call(f"{engine} run -d {options} {command}")
        return name

    def close(self):
        for engine, name in self.names:
            if engine == "ctr":
                self.call(f"ctr task rm -f {name}", check=False)
            else:
                self.call(f"{engine} rm -f {'-t 0' if engine == 'podman' else ''} {name}", False)
        self._dockerd.terminate()  # which makes it remove its mounts
        self._dockerd.wait(60)


@pytest.fixture(scope="module")
def engines():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, Children() as children:
        yield (engines := Engines(Path(home), children))
        engines.close()


def real(test):
    return pytest.mark.heavy(needs_program("dockerd", "containerd", "podman", "runc")(test))


async def started(run, collector):
    """Follow a run that knows only its pid inside the container."""
    await run.started()
    argv = run.command.split()
    (run.pid,) = (p.pid for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == argv)
    await collector.follow(run)
    return run


def puppet(folder):
    return Puppet(folder, uuid.uuid4().hex, PYTHON)


@real
@pytest.mark.parametrize(
    ("engine", "options"),
    [
        ("docker", "--rm --log-opt max-size=4k --log-opt max-file=2"),
        ("docker", f"-t --user {NOBODY} --log-opt max-size=4k"),
        ("podman", f"--rm --user {NOBODY} --log-driver k8s-file --log-opt max-size=9k"),
        ("podman", "-t --log-driver k8s-file"),
        ("ctr", "--log-uri file://{folder}/out"),
    ],
)
async def test_a_containers_steps_and_error_are_read(engines, folder, collector, engine, options):
    run = puppet(folder)
    engines.run(engine, options.format(folder=folder), folder, run.command)
    await started(run, collector)
    for last in range(30, 181, 30):
        await run.do(f"steps({last - 29}, {last})")
        await until(lambda: collector.reading(run).step == last or collector.poll())  # noqa: B023
    assert (await collector.tail(run))[-1] == "step 180/300 loss 0.5556"
    await run.do(CRASH)
    await collector.poll()
    assert collector.told(run, "run_ended")[0].error.text == "ValueError: bad batch"


@real
async def test_bars_that_docker_holds_back_count_as_work(engines, folder, collector):
    run = puppet(folder)
    engines.run("docker", "", folder, run.command)
    await started(run, collector)
    await run.do(BARS.format(1, 400))
    await until(lambda: collector.reading(run).step or collector.poll())
    assert 300 < (step := collector.reading(run).step) < 399
    assert "holds back a progress bar" in collector.told(run, "run")[-1].blind_spots[0]
    await collector.poll()
    collector.events.clear()
    await collector.poll()
    assert collector.events == []
    await run.do(BARS.format(400, 403))
    await collector.poll()
    assert [event.working for event in collector.told(run, "output")] == [True]
    assert collector.reading(run).step == step


@real
@pytest.mark.parametrize("engine", ["docker", "podman"])
async def test_output_that_is_not_logged_is_explained(engines, folder, collector, engine):
    unlogged, execed = puppet(folder), puppet(folder)
    engines.run(engine, "--log-driver none", folder, unlogged.command)
    name = engines.run(engine, "--log-driver json-file", folder, "sleep 600")
    engines.call(f"{engine} exec -d {name} {execed.command}")
    await started(unlogged, collector)
    await started(execed, collector)
    assert "log driver leaves no file" in collector.told(unlogged, "run")[-1].blind_spots[0]
    assert collector.told(execed, "run")[-1].logs == []
    if engine == "docker":
        assert "`exec`" in collector.told(execed, "run")[-1].blind_spots[0]


# Takes a monitor's name, holds a file open, and starts a run whose output it reads.
MONITOR = """
import os, subprocess
open("/proc/self/comm", "w").write(os.environ["NAME"])
held = open(os.environ["HOLD"], "a")
subprocess.run(os.environ["RUN"].split(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
"""
AS_NOBODY = f"setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups"


def record(text, tag="F", stream="stdout", age_s=0):
    moment = datetime.fromtimestamp(time.time() - age_s, UTC)
    return f"{moment:%Y-%m-%dT%H:%M:%S.%f}123Z {stream} {tag} {text}\n"


def append(path, text):
    with path.open("a") as file:
        file.write(text)


async def under_monitor(
    children, folder, name, arguments, *, hold=os.devnull, prefix="", python=PYTHON
):
    run = puppet(folder)
    (folder / "monitor.py").write_text(MONITOR)
    env = {"NAME": name, "HOLD": str(hold), "RUN": f"{'' if prefix else AS_NOBODY} {run.command}"}
    children.start(f"exec {prefix} {python} monitor.py {arguments}", env=env, cwd=folder)
    return await run.started()


@pytest.fixture
def in_cgroup(monkeypatch):
    """Makes a process appear to be in a cgroup."""
    cgroups, read = {}, find.read_proc
    monkeypatch.setattr(
        find,
        "read_proc",
        lambda pid, name: cgroups[pid] if name == "cgroup" and pid in cgroups else read(pid, name),
    )
    return lambda pid, path: cgroups.update({pid: f"0::{path}\n"})


async def test_a_pods_log_is_read_across_parts_and_rotation(
    children, folder, tmp_path, collector, in_cgroup, monkeypatch
):
    log, container = tmp_path / "0.log", "ab" * 32
    log.write_text(record("step 250/300 loss 0.1", age_s=60) + record("KeyError: old", age_s=60))
    log.chmod(0o600)
    (tmp_path / f"train_ml_main-{container}.log").symlink_to(log)
    monkeypatch.setattr(find, "_KUBELET_LINKS", str(tmp_path))
    run = await under_monitor(children, folder, "containerd-shim", "-namespace k8s.io -id pod")
    in_cgroup(run.pid, f"/kubepods/besteffort/pod1234/{container}")
    await collector.follow(run)
    assert (collector.reading(run).step, await collector.tail(run)) == (None, [])
    append(
        log, record("step 1", "P") + record("2/300 loss 0.5") + record("step 13/300 loss 4")[:-9]
    )
    await collector.poll()
    assert collector.reading(run).step == 12
    append(log, record("step 13/300 loss 4")[-9:] + "not a record\n{}\n" + record(""))
    log.rename(tmp_path / "0.log.20260131-091502")
    log.write_text(record("step 14/300 loss 0.3"))
    await collector.poll()
    assert [line.split()[1] for line in await collector.tail(run)] == ["12/300", "13/300", "14/300"]
    append(log, record("MemoryError: no room", stream="stderr"))
    log.unlink()
    await run.do("exit(1)")
    await collector.poll()
    assert collector.told(run, "run_ended")[0].error.kind == "host_oom"


@pytest.mark.parametrize(
    ("cgroup", "is_read"),
    [
        ("/docker/{}", True),
        ("/system.slice/docker-{}.scope", True),
        ("/user.slice/user-1000.slice/user@1000.service/docker-{}.scope", False),
        ("/user.slice/docker/{}", False),
        ("/docker/" + "0" * 64 + "/docker/{}", False),
    ],
)
async def test_only_a_cgroup_that_root_made_names_a_container(
    children, folder, tmp_path, collector, in_cgroup, monkeypatch, cgroup, is_read
):
    container = "cd" * 32
    (tmp_path / container).mkdir(0o700)
    (tmp_path / container / f"{container}-json.log").touch()
    monkeypatch.setattr(find, "_DOCKER_LOGS", tmp_path)
    run = await under_monitor(children, folder, "other", "")
    in_cgroup(run.pid, cgroup.format(container))
    await collector.follow(run)
    assert bool(collector.told(run, "run")[-1].logs) is is_read


@pytest.mark.parametrize(
    ("prefix", "holds", "is_read"),
    [
        pytest.param("", True, True, id="roots-conmon"),
        pytest.param("", False, False, id="a-file-that-it-does-not-write"),
        pytest.param(AS_NOBODY, False, False, id="a-users-conmon"),
        pytest.param("unshare --pid --fork", True, False, id="root-in-a-container"),
    ],
)
async def test_conmon_leads_only_to_a_file_that_it_writes(
    children, folder, tmp_path, collector, prefix, holds, is_read
):
    (log := tmp_path / "ctr.log").touch(0o600)
    hold = log if holds else os.devnull
    run = await under_monitor(
        children, folder, "conmon", f"-l k8s-file:{log}", hold=hold, prefix=prefix
    )
    await started(run, collector)
    append(log, record("step 7/300 loss 0.5"))
    await collector.poll()
    assert await collector.tail(run) == (["step 7/300 loss 0.5"] if is_read else [])


async def test_a_setuid_program_is_no_monitor(children, folder, tmp_path, collector):
    (log := tmp_path / "ctr.log").touch(0o600)
    tmp_path.chmod(0o700)
    (python := Path(shutil.copy(PYTHON, tmp_path))).chmod(0o4700)
    run = await under_monitor(children, folder, "conmon", f"-l {log}", hold=log, python=python)
    await collector.follow(run)
    assert collector.told(run, "run")[-1].logs == []


async def test_a_log_that_is_replaced_by_a_link_is_not_followed(children, folder, collector):
    (log := folder / "ctr.log").touch()
    run = await under_monitor(children, folder, "conmon", f"-l k8s-file:{log}", hold=log)
    await collector.follow(run)
    (folder / "another.log").write_text(record("another container's line"))
    append(log, record("its own line"))
    log.unlink()
    log.symlink_to(folder / "another.log")
    await collector.poll()
    assert await collector.tail(run) == ["its own line"]
