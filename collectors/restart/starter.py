"""Starts a run at most once, detached from the collector. `child` has the other half of this."""

import asyncio
import fcntl
import logging
import os
import re
import secrets
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from collectors.host.files import printable
from collectors.host.lanes import in_thread
from collectors.host.masking import mask
from collectors.host.owners import Owner
from collectors.host.processes import ProcessId, read_proc
from collectors.requests import RefusedError
from collectors.restart import child
from collectors.restart.records import Command, write_private

log = logging.getLogger(__name__)

_START_TIMEOUT_S = 20.0
_POLL_S = 0.005
_IN_A_SERVICE = re.compile(r"^\d+:(name=systemd)?:/.*\.service$", re.MULTILINE)
# The collector's own interpreter may need the first, and `systemd-run --user` the others.
_PASSED_ON = ("LD_LIBRARY_PATH", "PATH", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")
_NOT_DETACHED = (
    "systemd did not start it as a service of its own, so it ends if gpuward's service is stopped."
)


def uses_systemd() -> bool:
    """Whether runs are started as services. systemd kills all that a stopped service started."""
    in_service = _IN_A_SERVICE.search(read_proc(os.getpid(), "cgroup") or "")
    return Path("/run/systemd/system").is_dir() and (os.geteuid() == 0 or bool(in_service))


def starter_pid() -> int:
    """Return the process from which a restarted run inherits its namespaces and its sandbox."""
    return 1 if uses_systemd() and os.geteuid() == 0 else os.getpid()


class Marker:
    """A run's marker file, while it is locked and so cannot change."""

    def __init__(self, folder: Path, fd: int) -> None:
        self._folder, self._fd = folder, fd
        content = child.read_marker(fd)
        self.process = ProcessId(*content["process"]) if "process" in content else None
        self.error: str | None = content.get("error")

    def reset(self) -> None:
        """Withdraw the order and forget the error of a try that started nothing."""
        (self._folder / child.ORDER).unlink(missing_ok=True)
        os.ftruncate(self._fd, 0)


@asynccontextmanager
async def locked_marker(folder: Path) -> AsyncIterator[Marker]:
    """Keep any `child` from starting the run. Raises TimeoutError if one is stuck half way."""
    fd = await in_thread(partial(child.open_marker, folder))
    try:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not _try_lock(fd):
            if time.monotonic() > deadline:
                raise TimeoutError("it is still being started")
            await asyncio.sleep(_POLL_S)
        yield Marker(folder, fd)
    finally:
        os.close(fd)


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def write_order(folder: Path, owner: Owner, command: Command) -> None:
    """Store what `child` is to run. Call it while the marker is locked."""
    write_private(folder / child.ORDER, command.model_dump() | {"owner": _as_json(owner)})


def _as_json(owner: Owner) -> dict[str, object]:
    return {"uid": owner.uid, "gid": owner.gid, "groups": owner.groups}


async def start(folder: Path, in_slice: str | None) -> tuple[ProcessId, list[str]]:
    """Carry out the stored order, unless that has been done. Returns the process, and any notes.

    Raises `RefusedError` if the command cannot be run, and OSError if a retry may work.
    """
    notes = await in_thread(partial(_spawn, folder, in_slice))
    deadline = time.monotonic() + _START_TIMEOUT_S
    while time.monotonic() < deadline:
        async with locked_marker(folder) as marker:
            if marker.process:
                return marker.process, notes
            if marker.error:
                raise could_not_start(marker.error)
        await asyncio.sleep(_POLL_S)
    raise TimeoutError("the process that was to start it did not get that far")


def could_not_start(error: str) -> RefusedError:
    return RefusedError(f"it could not be started ({mask(printable(error))})")


def _spawn(folder: Path, in_slice: str | None) -> list[str]:
    argv = [sys.executable, "-I", "-S", child.__file__, str(folder.absolute())]
    notes = []
    if uses_systemd():
        try:
            _run([*_as_a_service(in_slice), *(word.replace("$", "$$") for word in argv)])
        except OSError as error:
            log.warning("Cannot start a run as a systemd service: %s", error)
            notes.append(_NOT_DETACHED)
        else:
            return []
    _run([*argv, "--detach"])
    return notes


def _as_a_service(in_slice: str | None) -> list[str]:
    """Return the words that start a transient service. Every user can read them."""
    words = ["systemd-run", "--quiet", "--collect", f"--unit=gpuward-run-{secrets.token_hex(6)}"]
    words += ["--description=A run that gpuward started again"]
    # By default a service gets fewer threads than a login, and ends if one worker is OOM-killed.
    words += ["--property=TasksMax=infinity", "--property=OOMPolicy=continue"]
    if libraries := os.environ.get("LD_LIBRARY_PATH"):
        words.append(f"--setenv=LD_LIBRARY_PATH={libraries}")
    if os.geteuid() != 0:
        words.append("--user")
    elif in_slice:  # a site's limits for the user are set on the user's slice
        words.append(f"--slice={in_slice}")
    return [*words, "--"]


def _run(argv: list[str]) -> None:
    try:
        result = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            # The detached child would hold a pipe open for as long as its start takes.
            stderr=subprocess.DEVNULL if "--detach" in argv else subprocess.PIPE,
            env={name: os.environ[name] for name in _PASSED_ON if name in os.environ},
            cwd="/",
            start_new_session=True,
            timeout=_START_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"{Path(argv[0]).name} did not answer") from None
    if result.returncode:
        said = (result.stderr or b"").decode(errors="replace").strip()
        raise OSError(said or f"{Path(argv[0]).name} exited with status {result.returncode}")
