"""The program that becomes a restarted run. It takes the run's folder in the state folder.

It begins with the collector's rights and environment. The owner's variables are given only to the
final `exec`, and the owner's files are opened only after the rights have been dropped. It imports
nothing of gpuward's, so that it starts quickly.

Any number of these may be started for one run. Each locks the run's marker file, and goes on only
if no process is named in it. The one that goes on writes its own id there just before `exec`, which
releases the lock. A marker that is not locked therefore says for certain whether the run began.
"""

import ctypes
import fcntl
import json
import os
import resource
import signal
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

MARKER, ORDER = "started.json", "order.json"
PID_VARIABLE = "GPUWARD_RESTART_PID"  # tells the run from other runs that inherit its variables

_PR_CAPBSET_READ, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 23, 24, 38
_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_CLEAR_ALL = 47, 4
_MAX_MARKER_BYTES = 65536


def open_marker(folder: Path) -> int:
    return os.open(folder / MARKER, os.O_RDWR | os.O_CREAT, 0o600)


def read_marker(marker: int) -> dict[str, Any]:
    """Return `process` if the run was started, `error` if it could not be, or else nothing."""
    content = os.pread(marker, _MAX_MARKER_BYTES, 0).partition(b"\n")[0]
    try:
        return dict(json.loads(content or b"{}"))
    except (ValueError, TypeError):  # it may have been started, and must not be again
        return {"process": [0, 0]}


def main(folder: Path, *, detach: bool) -> None:
    if detach:
        if os.fork():
            return
        os.setsid()
    marker = open_marker(folder)
    fcntl.flock(marker, fcntl.LOCK_EX)
    if read_marker(marker) or not (folder / ORDER).exists():
        return
    order = json.loads((folder / ORDER).read_bytes())
    try:
        _set_limits(order["rights"])
        _drop_rights(order["owner"], order["rights"])
        os.chdir(_raw(order["folder"]))
        _redirect(order["redirections"])
        _reset_signals()
        argv = [_raw(word) for word in order["argv"]]
        environ = {_raw(name): _raw(value) for name, value in order["environ"].items()}
        environ[PID_VARIABLE.encode()] = b"%d" % os.getpid()
        start_ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        _write(marker, {"process": [os.getpid(), start_ticks]})
        os.execve(_raw(order["program"]), argv, environ)
    except (OSError, ValueError) as error:
        name = getattr(error, "filename", None)
        cause = getattr(error, "strerror", None) or str(error)
        _write(marker, {"error": f"{os.fsdecode(name)}: {cause}" if name else cause})


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _write(marker: int, content: dict[str, object]) -> None:
    os.pwrite(marker, json.dumps(content).encode() + b"\n", 0)
    os.fsync(marker)


def _set_limits(rights: dict[str, Any]) -> None:
    """Take on the run's limits. One that this process may not raise stays as low as it is."""
    os.umask(rights["umask"])
    with suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, rights["nice"])
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(str(rights["oom_score_adj"]))
    with suppress(OSError):
        os.sched_setaffinity(0, rights["cpus"])
    for number, (soft, hard) in enumerate(rights["limits"]):
        try:
            resource.setrlimit(number, (soft, hard))
        except (OSError, ValueError):
            _, most = resource.getrlimit(number)
            resource.setrlimit(number, (most if soft < 0 else min(soft, most), most))


def _drop_rights(owner: dict[str, Any], rights: dict[str, Any]) -> None:
    _prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_CLEAR_ALL)
    for capability in range(64):
        is_extra = not rights["capability_bounds"] >> capability & 1
        if is_extra and _prctl(_PR_CAPBSET_READ, capability) == 1:
            _require(_prctl(_PR_CAPBSET_DROP, capability), "cannot drop a capability")
    if rights["no_new_privileges"]:
        _require(_prctl(_PR_SET_NO_NEW_PRIVS, 1), "cannot forbid new privileges")
    uid, gid, groups = owner["uid"], owner["gid"], owner["groups"]
    # Only root can change its groups. A user's own collector may have fewer, but never more.
    if os.geteuid() == 0 or not {*os.getgroups()} <= {gid, *groups}:
        os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)


def _prctl(option: int, argument: int) -> int:
    arguments = map(ctypes.c_ulong, (argument, 0, 0, 0))
    return int(ctypes.CDLL(None).prctl(option, *arguments))


def _require(result: int, otherwise: str) -> None:
    if result != 0:
        raise PermissionError(otherwise)


def _redirect(paths: dict[str, str]) -> None:
    os.dup2(_open(paths["stdin"], os.O_RDONLY), 0)
    for fd, path in ((1, paths["stdout"]), (2, paths["stderr"])):
        mode = 0o600 if path == paths["new_log"] else 0o666  # only its owner saw the terminal
        os.dup2(_open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, mode), fd)
        # A progress bar leaves its line open, and the run's first line must not be joined to it.
        with suppress(OSError), Path(f"/proc/self/fd/{fd}").open("rb") as log:
            log.seek(-1, os.SEEK_END)
            if log.read(1) not in (b"\n", b""):
                os.write(fd, b"\n")


def _open(path: str, flags: int, mode: int = 0) -> int:
    # The path was a regular file's real one, so a link or a FIFO in its place is someone's trap.
    fd = os.open(_raw(path), flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, mode)
    if path != os.devnull and not stat.S_ISREG(os.fstat(fd).st_mode):
        raise OSError(0, "Not a regular file", path)
    os.set_blocking(fd, True)
    return fd


def _reset_signals() -> None:
    """Stop ignoring and blocking signals, since `exec` keeps both. Python ignores SIGPIPE."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


if __name__ == "__main__":
    main(Path(sys.argv[1]), detach="--detach" in sys.argv[2:])
