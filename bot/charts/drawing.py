"""Draws a chart in a child process, so that the bot never imports matplotlib."""

import asyncio
import os
import pickle
from asyncio.subprocess import PIPE
from contextlib import suppress
from functools import lru_cache
from tempfile import TemporaryDirectory

from bot.charts.chart import Chart
from bot.charts.time_chart import TimeChart
from bot.text.cards import shorten, strip_control_chars
from collectors.host.children import python_module

_TIMEOUT_S = 60.0
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_INHERITED_VARIABLES = ("TZ", "TZDIR", "LD_LIBRARY_PATH")


class ChartError(Exception):
    """A chart could not be drawn. The error's text gives the reason."""


async def draw(chart: Chart | TimeChart) -> bytes:
    """Return the chart as a PNG. Raises `ChartError`.

    Charts are drawn one at a time, because each needs a core and about 100 MiB.
    """
    async with _drawing_lock(asyncio.get_running_loop()):
        try:
            with TemporaryDirectory(prefix="gpuward-chart-", ignore_cleanup_errors=True) as folder:
                return await _draw(chart, folder)
        except TimeoutError:
            raise ChartError(f"The chart was not drawn within {_TIMEOUT_S:g}s.") from None
        except OSError as error:
            raise ChartError(f"The chart could not be drawn: {error.strerror}.") from None


@lru_cache(maxsize=1)
def _drawing_lock(_: asyncio.AbstractEventLoop) -> asyncio.Lock:
    """Return the lock for this event loop. An asyncio lock cannot be shared between loops."""
    return asyncio.Lock()


async def _draw(chart: Chart | TimeChart, folder: str) -> bytes:
    """Run the drawing process with `folder` as its home, and return the PNG that it writes."""
    environment = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
    # matplotlib needs a folder to write in, and the home folder may be read-only or missing.
    environment |= {"HOME": folder, "MPLCONFIGDIR": folder, "MPL_IGNORE_SYSTEM_FONTS": "1"}
    environment |= {"OPENBLAS_NUM_THREADS": "1"}
    child = await asyncio.create_subprocess_exec(
        *python_module("bot.charts.figure"), stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment
    )
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            png, stderr = await child.communicate(pickle.dumps(chart))
    finally:
        if child.returncode is None:
            with suppress(ProcessLookupError):
                child.kill()
            with suppress(TimeoutError):
                await asyncio.wait_for(child.wait(), 1)
    if child.returncode or not png.startswith(_PNG_SIGNATURE):
        last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
        reason = shorten(strip_control_chars(last_line), 200) or f"exit status {child.returncode}"
        raise ChartError(f"The chart could not be drawn ({reason}).")
    return png
