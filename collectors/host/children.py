"""Starting child processes."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

Capture = TypeVar("Capture", bound=asyncio.SubprocessProtocol)


async def start_group(
    capture: Callable[[], Capture], argv: Sequence[str], env: Mapping[str, str], stdin: int
) -> tuple[asyncio.SubprocessTransport, Capture]:
    """A command in a process group of its own.

    By the low-level call, because only its transport can let go of pipes that a stuck child holds.
    """
    start = asyncio.get_running_loop().subprocess_exec
    starting = asyncio.ensure_future(
        start(capture, *argv, env=env, stdin=stdin, start_new_session=True)
    )
    try:
        return await asyncio.shield(starting)
    except asyncio.CancelledError:
        # asyncio would kill the command alone, and then wait for its children to close the pipes.
        with suppress(OSError):
            transport, _ = await starting
            with closing(transport):
                os.killpg(transport.get_pid(), signal.SIGKILL)
        raise


def python_module(name: str) -> list[str]:
    """The command that runs one of our modules.

    `-I` keeps a user's own `bot.py` or `collectors.py` from shadowing ours. It also forgets how
    this process found its packages, so that is passed on.
    """
    search = [entry for entry in sys.path if not _is_working_folder(entry)]
    search.append(str(Path(__file__).parents[2]))
    program = (
        f"import runpy, sys; sys.path[:] = {search!r}; "
        f"runpy.run_module({name!r}, run_name='__main__')"
    )
    return [sys.executable, "-I", "-c", program]


def _is_working_folder(entry: str) -> bool:
    try:
        return Path(entry).samefile(".")
    except OSError:
        return False
