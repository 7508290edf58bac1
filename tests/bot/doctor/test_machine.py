"""What the doctor finds on this machine, and on those around it."""

import socket
import sqlite3
from contextlib import closing

import pytest

from bot.app import running
from bot.doctor.rights import check_rights
from bot.http.sockets import short_name
from bot.text.cards import Card, Notice
from collectors.common.settings import ConfigError
from tests.standins.nvml import Gpu
from tests.support.lab import free_address


async def test_a_new_state_folder_is_not_made(doctor, tmp_path):
    assert (await doctor()).of("state") == [f"ok: {tmp_path}/state can be created."]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("fault", ["Not a directory", "Move it aside", "Upgrade"])
async def test_an_unusable_state_folder(doctor, tmp_path, fault):
    folder = tmp_path / "state"
    if fault == "Not a directory":
        folder.touch()
    elif fault == "Move it aside":
        folder.mkdir()
        (folder / "gpuward.db").write_text("not a database" * 100)
    else:
        folder.mkdir()
        with closing(sqlite3.connect(folder / "gpuward.db")) as db:
            db.execute("PRAGMA user_version = 9999")
    (line,) = (await doctor()).of("state")
    assert line.startswith("problem") and fault in line


@pytest.mark.parametrize(
    ("gpu", "faults", "begins", "said"),
    [
        (Gpu(), {}, "ok", "2 × NVIDIA H100"),
        (Gpu(), {"init": "DRIVER_NOT_LOADED"}, "note", "No NVIDIA GPU"),
        (Gpu(), {"init": "LIB_RM_VERSION_MISMATCH"}, "problem", "Reboot"),
        (Gpu(), {"init": "HANG"}, "problem", "did not answer"),
        (Gpu(fail={"*": "GPU_IS_LOST"}), {}, "problem", "lost GPU 1"),
        (Gpu(fields={230: 1}), {}, "problem", "recovery of GPU 1"),
        (Gpu(fail={"processes": "NO_PERMISSION"}), {}, "note", "processes on GPU 1"),
    ],
)
async def test_the_driver(doctor, nvml, monkeypatch, gpu, faults, begins, said):
    nvml.set([Gpu(), gpu], fail=faults)
    for name, value in nvml.env.items():
        monkeypatch.setenv(name, value)
    timeout_s = 0.5 if "HANG" in faults.values() else 60
    report = await doctor({"collector.enabled": True, "collector.driver_timeout": timeout_s})
    (line,) = report.of("driver")
    assert line.startswith(begins) and said in line
    assert report.of("rights")


@pytest.mark.parametrize(
    ("machine", "rights", "processes"),
    [
        pytest.param({}, "ok", "ok", id="root"),
        pytest.param({"uid": 1000, "caps": "0"}, "note", "ok", id="user"),
        pytest.param({"caps": "a80425fb"}, "problem", "ok", id="dockers-capabilities"),
        pytest.param({"namespace": 4026532999}, "ok", "problem", id="own-pid-namespace"),
        pytest.param({"options": "hidepid=2"}, "ok", "ok", id="hidepid-spares-root"),
        pytest.param({"uid": 1000, "options": "hidepid=invisible"}, "note", "note", id="hidepid"),
        pytest.param({"uid": 1000, "options": "gid=27,hidepid=2"}, "note", "ok", id="its-group"),
    ],
)
def test_rights(tmp_path, machine, rights, processes):
    uid, own = machine.get("uid", 0), tmp_path / "self"
    (own / "ns").mkdir(parents=True)
    (own / "ns/pid").symlink_to(f"pid:[{machine.get('namespace', 4026531836)}]")
    (own / "mounts").write_text(f"proc /proc proc rw,{machine.get('options', 'relatime')} 0 0\n")
    groups = "4 27 " if uid else ""
    (own / "status").write_text(
        f"Uid:\t{uid}\t{uid}\nGid:\t{uid}\t{uid}\nGroups:\t{groups}\n"
        f"CapEff:\t{machine.get('caps', '1ffffffffff')}\n"
    )
    found = {result.check: result.status for result in check_rights(tmp_path)}
    assert (found["rights"], found["processes"]) == (rights, processes)


async def test_a_scheduler_that_does_not_answer(doctor, tmp_path):
    for name in ("squeue", "sinfo", "scontrol"):
        (tmp_path / name).write_text("#!/bin/sh\necho 'Unable to contact controller' >&2; exit 1")
        (tmp_path / name).chmod(0o755)
    report = await doctor(
        {"collector.scheduler": "slurm", "collector.scheduler_path": str(tmp_path)}
    )
    (line,) = report.of("scheduler")
    assert line.startswith("problem") and "Unable to contact" in line


@pytest.mark.heavy
async def test_a_real_scheduler_that_nobody_polls(doctor, slurm):
    site = {"collector.scheduler": "auto", "collector.scheduler_env": dict(slurm.env)}
    site |= {"server.listen": free_address()}
    answers, warning = (await doctor(site)).of("scheduler")
    assert answers.startswith(f"ok: slurm answers, with {len(slurm.nodes)} node")
    assert warning.startswith("note") and "poll_scheduler" in warning
    assert len((await doctor(site, {"collector.enabled": True})).of("scheduler")) == 1


@pytest.mark.heavy
async def test_ssh_hosts(doctor, sshd):
    sshd.add("good")
    sshd.add("odd", known_key=False)
    report = await doctor({"ssh.hosts": ["good", "odd"], "ssh.options": sshd.options})
    good, bad = report.of("ssh")
    assert good == "ok: The GPUs of 1 of 2 hosts are read."
    assert bad.startswith("problem: odd: Host key verification failed")


@pytest.mark.parametrize(
    "settings",
    [
        {"ssh.hosts": ["gpu[3-1]"]},
        {"collector.bot_url": "http://127.0.0.1:1"},
        {"server.listen": "127.0.0.1:1", "server.tls_cert": "/no/such.pem"},
    ],
)
async def test_settings_that_would_stop_a_start(doctor, settings):
    with pytest.raises(ConfigError):
        await doctor(settings)


async def test_the_link(doctor, configure, certificate, caplog):
    address, (cert, key) = free_address(), certificate

    async def link(scheme="https", path="", token="right", ca_file=cert):
        node = {"bot_url": f"{scheme}://{address}{path}", "token": token, "ca_file": ca_file}
        (line,) = (await doctor({f"collector.{k}": v for k, v in node.items()})).of("link")
        return line

    assert "Connection refused" in await link()
    server = {"listen": address, "token": "right", "tls_cert": cert, "tls_key": key}
    async with running(configure({f"server.{k}": v for k, v in server.items()})) as bot:
        assert (await link()).startswith("ok")
        assert "refused collector.token" in await link(token="wrong")
        assert "Set collector.ca_file" in await link(ca_file=None)
        assert "use https://" in await link("http", ca_file=None)
        assert "HTTP 404" in await link(path="/elsewhere")
        assert not bot.bus.engine.cluster.nodes and not bot.bus.collectors
    assert not caplog.records


async def test_a_port_that_another_program_holds(doctor):
    with socket.create_server(("127.0.0.1", 0)) as other:
        settings = {"server.listen": f"127.0.0.1:{other.getsockname()[1]}"}
        assert (await doctor(settings)).problems == ["listen"]


async def test_an_unhealthy_bot(doctor, configure, tmp_path):
    async with running(configure()) as bot:
        with closing(sqlite3.connect(tmp_path / "state/gpuward.db")) as db:
            db.execute(
                "CREATE TRIGGER fail BEFORE INSERT ON messages BEGIN SELECT RAISE(FAIL, ''); END"
            )
        bot.bus.commit([Notice("key", Card("Hello"))])
        (line,) = (await doctor()).of("bot")
    assert line.startswith("problem") and "state folder cannot be written" in line


async def test_a_dead_bots_socket_and_a_frozen_bots(doctor, tmp_path, monkeypatch):
    monkeypatch.setattr("bot.doctor.network._ANSWER_S", 0.2)
    (tmp_path / "state").mkdir()
    with socket.socket(socket.AF_UNIX) as frozen:
        with short_name(tmp_path / "state/bot.sock") as name:
            frozen.bind(name)
        frozen.listen()
        assert (await doctor()).problems == ["bot"]
    assert (await doctor()).of("bot")[0].startswith("note: None is running")
