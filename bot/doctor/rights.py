"""Checks whether this account can see, signal and inspect other users' processes."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from bot.doctor.result import Result, note, ok, problem
from collectors.host.owners import user_name

_HOST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel fixes this inode number
_CAPABILITY_BITS = {"KILL": 5, "SETGID": 6, "SETUID": 7, "SYS_PTRACE": 19}
_PTRACE_FORBIDDEN = 3  # at this kernel.yama.ptrace_scope, not even root may attach to a process


def check_rights(proc: Path = Path("/proc")) -> Iterator[Result]:
    """Check this process's account, which processes it can see, and whether py-spy can work."""
    status = dict(re.findall(r"^(\w+):(.*)$", _read_if_exists(proc / "self/status"), re.MULTILINE))
    # The second value on the Uid and Gid lines is the effective id.
    uid = int(status["Uid"].split()[1])
    groups = status["Gid"].split()[1:2] + status["Groups"].split()
    capabilities = int(status["CapEff"], 16)
    yield _check_account(uid, capabilities)
    yield _check_visibility(proc, uid, groups)
    yield _check_py_spy(proc, may_trace_all=_has_capability(capabilities, "SYS_PTRACE"))


def _has_capability(capabilities: int, name: str) -> bool:
    return bool(capabilities & (1 << _CAPABILITY_BITS[name]))


def _check_account(uid: int, capabilities: int) -> Result:
    if uid != 0:
        return note(
            "rights",
            f"As {user_name(uid)}, gpuward can read logs and cancel runs only for that account.",
            "To cover every user's runs, run the collector as root.",
        )
    if lacking := [name for name in _CAPABILITY_BITS if not _has_capability(capabilities, name)]:
        return problem(
            "rights",
            f"Root lacks capabilities that are needed for other users' runs: {', '.join(lacking)}.",
            "Grant them with Docker's `--cap-add`, or in systemd's CapabilityBoundingSet.",
        )
    return ok("rights", "As root, gpuward can read and cancel every user's runs.")


def _check_visibility(proc: Path, uid: int, groups: list[str]) -> Result:
    """Check that neither a pid namespace nor /proc's hidepid option hides processes."""
    namespace = proc / "self/ns/pid"
    if namespace.is_symlink() and str(namespace.readlink()) != _HOST_PID_NAMESPACE:
        return problem(
            "processes",
            "This is a container's pid namespace, so the driver's pids may match no process here.",
            "Start the container with `--pid=host`, or run the collector on the host.",
        )
    mounts = [line.split() for line in _read_if_exists(proc / "self/mounts").splitlines()]
    # Each line gives the device, mount point, type and options. The last mount hides earlier ones.
    proc_mounts = [fields for fields in mounts if fields[1:3] == ["/proc", "proc"]]
    options: dict[str, str] = {}
    if proc_mounts:
        for option in proc_mounts[-1][3].split(","):
            name, _, value = option.partition("=")
            options[name] = value
    hidepid = options.get("hidepid", "off")
    exempt = uid == 0 or (options.get("gid") in groups and hidepid != "ptraceable")
    if hidepid not in ("0", "off") and not exempt:
        return note(
            "processes",
            f"/proc is mounted with hidepid={hidepid}, which hides other users' processes.",
            "Run the collector as root, or in the group that the mount's gid= names.",
        )
    return ok("processes", "Every process on this machine is visible.")


def _check_py_spy(proc: Path, *, may_trace_all: bool) -> Result:
    """Check that py-spy is installed, and that the kernel lets it attach to runs."""
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    consequence = "so stall alerts cannot show where each rank is stuck."
    if shutil.which("py-spy", path=search_path) is None:
        text = f"py-spy is not installed, {consequence}"
        return note("py-spy", text, "Install it in the same environment as gpuward.")
    scope = int(_read_if_exists(proc / "sys/kernel/yama/ptrace_scope") or 0)
    if scope >= _PTRACE_FORBIDDEN:
        return note("py-spy", f"kernel.yama.ptrace_scope is {scope}, {consequence}")
    if scope and not may_trace_all:
        text = f"kernel.yama.ptrace_scope is {scope}, {consequence}"
        return note("py-spy", text, "Run the collector as root, with SYS_PTRACE.")
    whose = "every user's" if may_trace_all else "this account's"
    return ok("py-spy", f"py-spy is installed, and can inspect {whose} runs.")


def _read_if_exists(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""
