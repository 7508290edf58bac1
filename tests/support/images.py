"""Building and running images with buildah: no engine, and no image registry."""

import ast
import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

# Taken before the fixtures hide the proxies and the home folder, which the installers may need.
_ENVIRONMENT = dict(os.environ)
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpuward-tests"
_SUITE = "bookworm"
_BASE_KEPT_S = 14 * 86400
_AUTHORITIES = "/etc/ssl/builder.pem"


def _output(*command, **variables):
    result = subprocess.run(
        ["nice", "-n", "4", *map(str, command)],  # any more, and it is the last test to end
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=_ENVIRONMENT | variables,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout.strip()


def _debian_base():
    """A cached archive of Debian with python3, but neither pip nor venv."""
    archive = _CACHE / f"{_SUITE}.tar"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with (_CACHE / "base.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if archive.exists() and time.time() - archive.stat().st_mtime < _BASE_KEPT_S:
            return archive
        with tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
            root, packed = Path(scratch, "root"), Path(scratch, "root.tar")
            options = ("--variant=minbase", "--include=python3,ca-certificates")
            # What debootstrap mounts then goes when it does, even if it is killed.
            _output("unshare", "--mount", "debootstrap", *options, _SUITE, root, *_mirror())
            unwanted = ("./dev/*", "*.deb", "./usr/share/doc/*", "./usr/share/locale/*")
            _output("tar", "-cf", packed, *(f"--exclude={it}" for it in unwanted), "-C", root, ".")
            return packed.replace(archive)


def _mirror():
    """This machine's, if it runs the same Debian. Otherwise debootstrap chooses."""
    filters = ("Origin: Debian", f"Codename: {_SUITE}")
    return _output("apt-get", "indextargets", "--format", "$(REPO_URI)", *filters).split()[:1]


def _write_installer_settings(root):
    """Let pip and apt in an image reach whatever they reach on this machine."""
    listed = _output(sys.executable, "-m", "pip", "config", "list").splitlines()
    pip = {}
    for line in sorted(listed, key=lambda line: line.startswith(":env:")):
        key, _, value = line.partition("=")
        pip[key.rpartition(".")[2]] = ast.literal_eval(value)
    lines = ["[global]", f"cert = {_AUTHORITIES}"]
    for key in ("index-url", "extra-index-url", "trusted-host", "proxy", "default-timeout"):
        if remote := [word for word in pip.get(key, "").split() if not word.startswith("file:")]:
            lines.append(f"{key} = {' '.join(remote)}")
    apt = [
        line
        for line in _output("apt-config", "dump", "--no-empty").splitlines()
        if line.lower().startswith(("acquire::http", "acquire::check-"))
    ]
    apt.append(f'Acquire::https::CaInfo "{_AUTHORITIES}";')
    authorities = pip.get("cert") or _ENVIRONMENT.get("SSL_CERT_FILE")
    for name, text in {
        "/etc/pip.conf": "\n".join(lines),
        "/etc/apt/apt.conf.d/99builder": "\n".join(apt),
        _AUTHORITIES: Path(authorities or "/etc/ssl/certs/ca-certificates.crt").read_text(),
    }.items():
        path = root / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")


class Image:
    """One image and its containers, in storage of their own that goes with them."""

    def __init__(self, children):
        self._children, self._started = children, []

    def __enter__(self):
        self._storage = Path(tempfile.mkdtemp(prefix="gpuward-image-"))
        self._buildah = ["buildah", "--storage-driver", "vfs"]
        self._buildah += ["--root", self._storage / "root", "--runroot", self._storage / "run"]
        return self

    def __exit__(self, *_):
        # These have the image's environment, so `children` would not know them.
        for process in self._started:
            if process.poll() is None:
                for each in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
                process.wait(30)
        shutil.rmtree(self._storage)

    def _ask(self, *arguments):
        return _output(*self._buildah, *arguments, TMPDIR=str(self._storage))

    def build(self, context):
        base, settings = self._ask("from", "scratch"), self._storage / "settings"
        _write_installer_settings(settings)
        self._ask("add", base, _debian_base(), "/")
        self._ask("add", base, settings, "/")
        self._ask("config", "--env", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", base)
        self._ask("commit", "--rm", base, "localhost/base")
        # The other format, OCI, has no health check.
        options = ("--isolation", "chroot", "--pull-never", "--format", "docker")
        named = ("--build-arg", "BASE=localhost/base", "--tag", "localhost/built")
        self._ask("build", *options, *named, context)
        described = json.loads(self._ask("inspect", "--type", "image", "localhost/built"))
        self.config = described["Docker"]["config"]

    def container(self, *options):
        return self._ask("from", "--pull-never", *options, "localhost/built")

    def _command(self, container, command, options):
        return [*self._buildah, "run", "--isolation", "chroot", *options, container, "--", *command]

    def run(self, container, command, *options):
        return subprocess.run(
            self._command(container, command, options),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def start(self, container, command, *options, log):
        process = self._children.start(self._command(container, command, options), log=log)
        self._started.append(process)
        return process
