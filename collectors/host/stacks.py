"""Finds the Python line that a process is executing, through py-spy."""

import json
import os
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from collectors.common.units import MIB
from collectors.host.children import OutputTooLargeError, capture_output
from collectors.host.masking import mask

_TIMEOUT_S = 5
_MAX_OUTPUT_BYTES = 32 * MIB
_INNERMOST_FRAMES = 4
_MAX_CHARACTERS = 700
_PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")


class NoStackError(Exception):
    """No stack could be read. The message tells the user why, and any fix."""


class CannotTraceError(NoStackError):
    """py-spy is missing or is not allowed to read the process, so a retry will not help."""


class Frame(NamedTuple):
    """One call in a Python stack."""

    function: str
    path: str
    line: int

    @property
    def is_users(self) -> bool:
        """Whether it is in the user's own code, and not in Python or an installed package."""
        return not re.search(r"/lib(64)?/python|-packages/|^<frozen ", self.path)

    def __str__(self) -> str:
        return f"{self.function} ({Path(self.path).name}:{self.line})"


async def python_stack(pid: int) -> str:
    """Describe the main thread's stack on one line. Raises `NoStackError` or OSError."""
    return describe_stack(await main_thread_frames(pid))


def describe_stack(frames: Sequence[Frame]) -> str:
    """The innermost frames, and the innermost one in the user's own code, with secrets masked."""
    shown = list(frames[:_INNERMOST_FRAMES])
    user_frame = next((frame for frame in frames if frame.is_users), None)
    if user_frame is not None and user_frame not in shown:
        shown.append(user_frame)
    return mask(" ← ".join(map(str, shown)))[:_MAX_CHARACTERS]


async def main_thread_frames(pid: int) -> list[Frame]:
    """Return the main thread's frames, innermost first. Raises `NoStackError` or OSError."""
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if (program := shutil.which("py-spy", path=search)) is None:
        raise CannotTraceError("Install py-spy beside gpuward to see where each rank is.")
    # Without --nonblocking, py-spy pauses the process. If it never resumed it, the run would hang.
    argv = [program, "dump", "--nonblocking", "--json", "--full-filenames", "--pid", str(pid)]
    try:
        result = await capture_output(
            argv, os.environ, timeout_s=_TIMEOUT_S, max_bytes=_MAX_OUTPUT_BYTES
        )
    except TimeoutError:
        raise NoStackError("py-spy did not answer.") from None
    except OutputTooLargeError as error:
        raise NoStackError(f"py-spy {error}, so its answer was discarded.") from None
    try:
        frames = _main_thread(json.loads(result.output), pid)["frames"]
        return [Frame(each["name"], each["filename"], each["line"]) for each in frames]
    except (ValueError, LookupError, TypeError):
        if re.search("permission|not permitted", result.errors, re.IGNORECASE):
            message = f"py-spy is not permitted to trace the process. {_how_to_allow_tracing()}"
            raise CannotTraceError(message) from None
        raise NoStackError("py-spy found no Python stack.") from None


def _main_thread(threads: list[dict[str, Any]], pid: int) -> dict[str, Any]:
    # py-spy may lack a thread's id, as in a container, or its name, if `threading` is not imported.
    by_name = [thread for thread in threads if thread["thread_name"] == "MainThread"]
    by_id = [thread for thread in threads if thread.get("os_thread_id") == pid]
    return (by_id or by_name or threads)[-1]


def _how_to_allow_tracing() -> str:
    scope = "0"
    with suppress(OSError):  # the kernel may have no Yama
        scope = _PTRACE_SCOPE.read_text().strip()
    if scope == "3":
        return "kernel.yama.ptrace_scope is 3, which forbids even root. Boot with a lower value."
    fix = "Run gpuward as root on that node, with the capability SYS_PTRACE"
    if scope == "0":
        return f"{fix}."
    return f"{fix}, or lower kernel.yama.ptrace_scope from {scope} to 0 for its own user's runs."
