"""The collector dies during a restart, by `kill -9` or by systemd's hand."""

import asyncio
import os
import shlex
import shutil
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.processes import NOBODY, needs_root, until
from tests.support.restarts import PYTHON, ROOT, RemoteNode, trainers_in

pytestmark = pytest.mark.heavy

# Each is the file or folder whose appearance marks one stage of a start.
STAGES = {
    "locked": "state/**/started.json",
    "intended": "state/**/attempt.json",
    "moving": "out/.gpuward/unfinished-*",
    "linking": "out/.gpuward/spare-*",
    "ordered": "state/**/order.json",
}
BOOT = """
mount -t tmpfs tmpfs /run; mount -t tmpfs -o ro tmpfs /dev/mqueue 2> /dev/null
mount --bind -o ro /proc/sys /proc/sys; mount -t sysfs -o ro sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup; mount --bind /dev/null /dev/console
exec env -i container=test SYSTEMD_UNIT_PATH="$1:/run/systemd/transient" \
    SYSTEMD_GENERATOR_PATH="$1" SYSTEMD_ENVIRONMENT_GENERATOR_PATH="$1" \
    /lib/systemd/systemd --unit=basic.target --log-target=null
"""


@pytest.mark.parametrize(
    ("stage", "delay_s"),
    [*((stage, 0) for stage in STAGES), *(("ordered", s) for s in (0.003, 0.01, 0.03, 0.1))],
)
async def test_a_repeat_after_a_kill_starts_it_exactly_once(children, folder, stage, delay_s):
    node = RemoteNode(children, folder, folder / "state")
    node.collect()
    run = await node.train("--save_every 10 --half_save_at 30")
    assert (await node.plan(run)).plan
    await node.kill(run)

    def kill_at_the_stage():
        deadline = time.monotonic() + 20
        while not any(folder.glob(STAGES[stage])) and time.monotonic() < deadline:
            pass
        time.sleep(delay_s)
        node.collector.kill()

    await asyncio.gather(asyncio.to_thread(kill_at_the_stage), node.start(run))
    node.collector.wait()
    node.collect()

    relaunch = (await node.start(run)).relaunch
    assert [each.pid for each in await until(lambda: trainers_in(folder))] == [relaunch.pid]
    assert Path(relaunch.put_aside[f"{folder}/out/checkpoint-30"], "weights.bin").exists()
    assert (await node.verdict(run)).verdict == "resumed"
    assert len(node.starts) == 2
    assert not any(folder.glob(STAGES["linking"]))


@pytest.fixture
async def systemd(children, tmp_path):
    """Boots a systemd with no units in namespaces of its own, and gives the words to enter them."""
    mounts = (
        each.mountpoint for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2"
    )
    if not (root := next(mounts, None)) or not Path("/lib/systemd/systemd").exists():
        pytest.skip("needs systemd and cgroup v2")
    (cgroup := Path(root, f"gpuward-test-{uuid.uuid4().hex}")).mkdir()
    (units := tmp_path / "units").mkdir()
    for name in ("basic", "sysinit"):
        (units / f"{name}.target").write_text("[Unit]\nDefaultDependencies=no\n")
    unshare = "unshare --pid --mount --net --ipc --uts --cgroup --mount-proc --kill-child"
    boot = f"{unshare} sh -c {shlex.quote(BOOT)} sh {units}"
    outer = children.start(f"echo $$ > {cgroup}/cgroup.procs; exec {boot}", log=tmp_path / "boot")
    (init,) = await until(psutil.Process(outer.pid).children)
    try:
        socket = Path(f"/proc/{init.pid}/root/run/systemd/private")
        await until(lambda: init.name() == "systemd" and socket.exists())
        yield ["nsenter", "--all", f"--target={init.pid}"]
    finally:
        init.kill()
        outer.wait()
        for path, _, _ in os.walk(cgroup, topdown=False):
            with suppress(OSError):
                Path(path).rmdir()


@needs_root
@pytest.mark.skipif(not shutil.which("systemd-run"), reason="needs systemd")
async def test_the_run_outlives_the_collectors_service(children, folder, systemd):
    def inside(*words):
        return subprocess.run([*systemd, *words], check=True, capture_output=True, text=True).stdout

    node = RemoteNode(children, folder, folder / "state")
    service = ["--unit=collector", f"--working-directory={ROOT}", "-p", "NoNewPrivileges=yes"]
    inside("systemd-run", *service, *node.collector_command())
    os.chown(folder, NOBODY, NOBODY)
    training = f"{PYTHON} train.py --output_dir out --hang_at 50 --note '$$HOME' > train.log 2>&1"
    variables = "GPUWARD_RESUME_ARGS='--resume {checkpoint}' SOME_NAME=plain-value"
    login = ["--slice=user-65534.slice", f"--uid={NOBODY}", f"--working-directory={folder}"]
    inside("systemd-run", "--unit=login", *login, "sh", "-c", f"{variables} {training} & wait")
    run = await node.new_run(timeout=60)
    await node.stuck()

    relaunch = await node.restart(run)
    (trainer,) = trainers_in(folder)
    inside("systemctl", "stop", "collector")

    assert (relaunch.verdict, relaunch.notes) == ("resumed", [])
    steps = node.log.count("\n")
    await until(lambda: node.log.count("\n") > steps + 10)
    assert trainer.uids() == (NOBODY,) * 3
    assert node.starts[1].startswith(node.starts[0])
    assert "/user-65534.slice/gpuward-run-" in Path(f"/proc/{trainer.pid}/cgroup").read_text()
    assert "NoNewPrivs:\t0" in Path(f"/proc/{trainer.pid}/status").read_text()
    shown = inside("systemctl", "show", "gpuward-run-*")
    assert "ActiveState=active" in shown
    assert "plain-value" not in shown
    assert "--output_dir" not in shown
    second = await node.new_run([run])
    inside("systemd-run", *service, *node.collector_command())
    await until(lambda: len(trainers_in(folder)) == 1)

    async def plan():
        return (await node.plan(second)).plan

    assert (await until(plan)).checkpoint
