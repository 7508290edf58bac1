"""Real sshds on loopback, behind a real jump host, with keys and configuration of their own.

tests/conftest.py loads this module as a plugin, so any test can use the fixture `sshd`.
Every host is this machine, with a simulated nvidia-smi.
"""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from collectors.config import SshSettings
from tests.support.processes import Children

_SSHD = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin:/usr/bin")
_PATH = "/usr/local/bin:/usr/bin:/bin"


def smi_process(pid, mem_mib=8000, kind="C", name="python", instance="N/A"):
    return (
        f"<process_info><gpu_instance_id>{instance}</gpu_instance_id><pid>{pid}</pid>"
        f"<type>{kind}</type><process_name>{name}</process_name>\n"
        f"<used_memory>{mem_mib} MiB</used_memory></process_info>"
    )


def smi_gpu(*processes, util=90, mem_util=45):
    """A process is a pid, or what `smi_process` returns."""
    listed = "".join(each if isinstance(each, str) else smi_process(each) for each in processes)
    return (
        "<product_name>Simulated A100</product_name>"
        f"<utilization><gpu_util>{util if processes else 0} %</gpu_util>"
        f"<memory_util>{mem_util if processes else 0} %</memory_util></utilization>"
        "<fb_memory_usage><total>40960 MiB</total>"
        f"<used>{8000 * len(processes)} MiB</used></fb_memory_usage>"
        f"<processes>\n{listed}</processes>"
    )


def smi_report(*gpus):
    body = "".join(
        f"<gpu id='0:{index}'>{gpu}<uuid>GPU-{index}</uuid></gpu>" for index, gpu in enumerate(gpus)
    )
    return (
        '<?xml version="1.0" ?>\n<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">\n'
        f"<nvidia_smi_log>\n{body}\n</nvidia_smi_log>\n"
    )


class Host:
    """One sshd on loopback, with its own folder and simulated nvidia-smi."""

    def __init__(self, folder):
        self.folder, self.port, self.server = folder, None, None
        (folder / "bin").mkdir(parents=True)

    def set_gpus(self, *gpus):
        """Set what nvidia-smi reports. Each argument is what `smi_gpu` returns."""
        self.set_nvidia_smi(f"cat <<'END'\n{smi_report(*gpus)}END")

    def set_nvidia_smi(self, script):
        draft = self.folder / "draft"
        draft.write_text(f"#!/bin/sh\n{script}\n")
        draft.chmod(0o755)
        draft.replace(self.folder / "bin/nvidia-smi")

    @property
    def logins(self):
        return (self.folder / "log").read_text().count("Accepted publickey")

    @property
    def connections(self):
        return psutil.Process(self.server.pid).children()

    def stop(self):
        for connection in self.connections:
            connection.kill()
        self.server.kill()
        self.server.wait()


class SshSite:
    """A jump host, the hosts behind it, and the ssh_config that reaches them."""

    def __init__(self, folder, children):
        self.folder, self._children = folder, children
        self.config = folder / "ssh_config"
        self.options = ["-F", str(self.config)]  # for `ssh.options`
        self._entries = []
        for key in ("client", "host", "stranger"):
            command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key]
            subprocess.run(command, check=True)
        self.jump = Host(folder / "jump")
        self._serve(self.jump)
        self._list("jump", self.jump.port, through="none")

    def settings(self, **settings):
        return SshSettings(options=self.options, **settings)

    def add(self, name, *, known_key=True, login=None, unprivileged=False):
        """A host with one free GPU. `login` is a line for sh that stands in for the login shell.

        An `unprivileged` host runs commands as `games`, which owns no process of any test.
        """
        host = Host(self.folder / name)
        host.set_gpus(smi_gpu())
        shell = login or 'exec sh -c "$SSH_ORIGINAL_COMMAND"'
        if unprivileged:
            shell = shell.replace("exec", "exec setpriv --reuid games --regid games --clear-groups")
        (host.folder / "login").write_text(f"export PATH={host.folder}/bin:{_PATH}\n{shell}\n")
        self._serve(host, f"ForceCommand exec /bin/sh {host.folder}/login")
        self._list(name, host.port, key="host" if known_key else "stranger")
        return host

    def add_dead(self, name, *, through="jump"):
        self.add(name).stop()
        self._entries[-1] = self._entries[-1].replace("ProxyJump jump", f"ProxyJump {through}")
        self._write_config()

    def _serve(self, host, *extra):
        (host.folder / "banner").write_text("Authorised use only.\n")
        for _ in range(10):  # another test may take the port first
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                host.port = probe.getsockname()[1]
            settings = [
                f"ListenAddress 127.0.0.1:{host.port}",
                f"HostKey {self.folder}/host",
                f"AuthorizedKeysFile {self.folder}/client.pub",
                "StrictModes no",
                "UsePAM no",
                "PasswordAuthentication no",
                "KbdInteractiveAuthentication no",
                "PidFile none",
                "PermitUserRC no",
                "PermitOpen 127.0.0.1:*",
                f"Banner {host.folder}/banner",
                f"SetEnv HOME={host.folder}",
                *extra,
            ]
            (host.folder / "sshd_config").write_text("\n".join(settings) + "\n")
            log = host.folder / "log"
            log.write_text("")
            command = [_SSHD, "-D", "-f", host.folder / "sshd_config", "-E", log]
            host.server = self._children.start(command)
            deadline = time.monotonic() + 30
            while host.server.poll() is None and time.monotonic() < deadline:
                if "Server listening" in log.read_text():
                    return
                time.sleep(0.02)
        raise AssertionError(f"sshd did not start: {log.read_text()}")

    def _list(self, name, port, *, through="jump", key="host"):
        with (self.folder / "known_hosts").open("a") as known:
            known.write(f"{name} {(self.folder / f'{key}.pub').read_text()}")
        self._entries.append(
            f"Host {name}\n Port {port}\n HostKeyAlias {name}\n ProxyJump {through}\n"
        )
        self._write_config()

    def _write_config(self):
        # Any name leads to loopback, and one that is not listed to the jump host's own port.
        self.config.write_text(
            "".join(self._entries) + f"Host *\n HostName 127.0.0.1\n Port {self.jump.port}\n"
            f" User {getpass.getuser()}\n IdentityFile {self.folder}/client\n IdentitiesOnly yes\n"
            f" IdentityAgent none\n UserKnownHostsFile {self.folder}/known_hosts\n"
            " GlobalKnownHostsFile /dev/null\n KexAlgorithms curve25519-sha256\n"
        )


@pytest.fixture
def sshd():
    if not _SSHD or not shutil.which("ssh"):
        pytest.skip("needs OpenSSH's server and client")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # where sshd confines its unprivileged half
    # Not under pytest's own folder, which other users cannot enter.
    with (
        tempfile.TemporaryDirectory(prefix="gpuward-sshd-", dir="/tmp") as folder,
        Children() as children,
    ):
        Path(folder).chmod(0o755)
        site = SshSite(Path(folder), children)
        try:
            yield site
        finally:
            site.jump.stop()  # which ends every connection through it
