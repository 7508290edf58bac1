"""The Python line that a process is at, through py-spy."""

import asyncio
import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from collectors.host.masking import mask

_TIMEOUT_S = 5
_FRAMES = 4


class NoStackError(Exception):
    """The text says why, and what would help."""


async def python_stack(pid: int) -> str:
    """The main thread's innermost frames, and the innermost one in the user's own code."""
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if (program := shutil.which("py-spy", path=search)) is None:
        raise NoStackError("Install py-spy beside gpuward to see where each rank is.")
    # Without --nonblocking it pauses the process, and a pause that is never lifted is a hang.
    child = await asyncio.create_subprocess_exec(
        *(program, "dump", "--nonblocking", "--json", "--full-filenames", "--pid", str(pid)),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        output, errors = await asyncio.wait_for(child.communicate(), _TIMEOUT_S)
        return _describe(json.loads(output))
    except TimeoutError:
        raise NoStackError("py-spy did not answer.") from None
    except (ValueError, LookupError, TypeError):
        if b"ermission" in errors:
            raise NoStackError("py-spy may not look: run gpuward as root to allow it.") from None
        raise NoStackError("py-spy found no Python stack.") from None
    finally:
        with suppress(ProcessLookupError):
            child.kill()


def _describe(threads: list[dict[str, list[dict[str, str]]]]) -> str:
    main = next((each for each in threads if str(each["thread_name"]) == "MainThread"), threads[-1])
    frames = main["frames"]
    own = [each for each in frames if "/lib/python" not in each["filename"]][:1]
    shown = [*frames[:_FRAMES], *(each for each in own if each not in frames[:_FRAMES])]
    return mask(" ← ".join(f"{f['name']} ({Path(f['filename']).name}:{f['line']})" for f in shown))
