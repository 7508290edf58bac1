"""What this account may do to other users' processes."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from bot.doctor.result import Result, note, ok, problem
from collectors.host.owners import user_name

_HOST_PID_NAMESPACE = "pid:[4026531836]"  # a constant in the kernel
_CAPABILITY_BITS = {"KILL": 5, "SETGID": 6, "SETUID": 7, "SYS_PTRACE": 19}
_PTRACE_FORBIDDEN = 3


def check_rights(proc: Path = Path("/proc")) -> Iterator[Result]:
    status = dict(re.findall(r"^(\w+):(.*)$", _read(proc / "self/status"), re.MULTILINE))
    uid, capabilities = int(status["Uid"].split()[1]), int(status["CapEff"], 16)
    yield _account(uid, capabilities)
    yield _visibility(proc, uid, [*status["Gid"].split()[1:2], *status["Groups"].split()])
    yield _stacks(proc, may_trace_all=bool(capabilities >> _CAPABILITY_BITS["SYS_PTRACE"] & 1))


def _account(uid: int, capabilities: int) -> Result:
    if uid != 0:
        return note(
            "rights",
            f"As {user_name(uid)}, it can read the logs of, and cancel, only that account's runs.",
            "To cover everyone's, run the collector as root.",
        )
    if lacking := [name for name, bit in _CAPABILITY_BITS.items() if not capabilities >> bit & 1]:
        return problem(
            "rights",
            f"Root here lacks {', '.join(lacking)}, which other users' runs need.",
            "Grant that with Docker's `--cap-add`, or in systemd's CapabilityBoundingSet.",
        )
    return ok("rights", "As root, it can read and cancel every user's runs.")


def _visibility(proc: Path, uid: int, groups: list[str]) -> Result:
    namespace = proc / "self/ns/pid"
    if namespace.is_symlink() and str(namespace.readlink()) != _HOST_PID_NAMESPACE:
        return problem(
            "processes",
            "This is a container's pid namespace, so the driver's pids may match no process here.",
            "Start the container with `--pid=host`, or run the collector on the host.",
        )
    mounts = [line.split() for line in _read(proc / "self/mounts").splitlines()]
    # The last mount covers the others.
    latest = next((each[3] for each in reversed(mounts) if each[1:3] == ["/proc", "proc"]), "")
    options = dict(option.partition("=")[::2] for option in latest.split(","))
    hidepid = options.get("hidepid", "off")
    exempt = uid == 0 or (options.get("gid") in groups and hidepid != "ptraceable")
    if hidepid not in ("0", "off") and not exempt:
        return note(
            "processes",
            f"/proc is mounted with hidepid={hidepid}, which hides other users' processes.",
            "Run the collector as root, or in the group that the mount's gid= names.",
        )
    return ok("processes", "Every process on this machine is visible.")


def _stacks(proc: Path, *, may_trace_all: bool) -> Result:
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    without = "so stall alerts cannot say where each rank is."
    if shutil.which("py-spy", path=search) is None:
        return note("py-spy", f"It is not installed, {without}", "Install it beside gpuward.")
    scope = int(_read(proc / "sys/kernel/yama/ptrace_scope") or 0)
    if scope >= _PTRACE_FORBIDDEN:
        return note("py-spy", f"kernel.yama.ptrace_scope is {scope}, {without}")
    if scope and not may_trace_all:
        text = f"kernel.yama.ptrace_scope is {scope}, {without}"
        return note("py-spy", text, "Run the collector as root, with SYS_PTRACE.")
    whose = "every user's" if may_trace_all else "this account's"
    return ok("py-spy", f"It is installed, and may look at {whose} runs.")


def _read(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""
