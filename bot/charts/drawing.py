"""Having a chart drawn by a child process, so that matplotlib never loads in the bot."""

import asyncio
import os
import pickle
from asyncio.subprocess import PIPE
from contextlib import suppress
from functools import lru_cache
from tempfile import TemporaryDirectory

from bot.cards import harmless, shorten
from bot.charts.chart import Chart
from collectors.host.children import python_module

_TIMEOUT_S = 60.0
_PNG = b"\x89PNG\r\n\x1a\n"
_INHERITED = ("TZ", "TZDIR", "LD_LIBRARY_PATH")


class ChartError(Exception):
    """There is no picture. The text says why."""


async def draw(chart: Chart) -> bytes:
    """A PNG. Callers take turns, since each drawing needs a core and about 100 MiB."""
    async with _turn(asyncio.get_running_loop()):
        try:
            with TemporaryDirectory(prefix="gpuward-chart-", ignore_cleanup_errors=True) as folder:
                return await _draw(chart, folder)
        except TimeoutError:
            raise ChartError(f"The chart was not drawn within {_TIMEOUT_S:g}s.") from None
        except OSError as error:
            raise ChartError(f"The chart could not be drawn: {error.strerror}.") from None


@lru_cache(maxsize=1)
def _turn(_: asyncio.AbstractEventLoop) -> asyncio.Lock:
    """A lock belongs to one loop."""
    return asyncio.Lock()


async def _draw(chart: Chart, folder: str) -> bytes:
    environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    # matplotlib needs a folder to write in, and the home folder may be read-only or missing.
    environment |= {"HOME": folder, "MPLCONFIGDIR": folder, "MPL_IGNORE_SYSTEM_FONTS": "1"}
    environment |= {"OPENBLAS_NUM_THREADS": "1"}
    child = await asyncio.create_subprocess_exec(
        *python_module("bot.charts.figure"), stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment
    )
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            png, complaints = await child.communicate(pickle.dumps(chart))
    finally:
        if child.returncode is None:
            with suppress(ProcessLookupError):
                child.kill()
            with suppress(TimeoutError):
                await asyncio.wait_for(child.wait(), 1)
    if child.returncode or not png.startswith(_PNG):
        last_line = complaints.decode(errors="replace").strip().rpartition("\n")[2]
        reason = shorten(harmless(last_line), 200) or f"exit status {child.returncode}"
        raise ChartError(f"The chart could not be drawn ({reason}).")
    return png
