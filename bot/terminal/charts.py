"""Saves a chart to a file, because a terminal cannot show an image."""

from pathlib import Path

from bot.charts.drawing import ChartError, draw
from bot.charts.snapshot import current_chart
from bot.commands.base import CommandError
from bot.engine import Engine
from bot.state.run import Run


async def save_chart(engine: Engine, run: Run) -> str:
    """Write the run's chart to the state folder, and return its path. Raises `CommandError`."""
    path = Path(engine.config.server.state_dir, "chart.png")
    try:
        path.write_bytes(await draw(current_chart(engine, run)))
    except (ChartError, OSError) as error:
        raise CommandError(f"The chart could not be drawn. {error}") from None
    return str(path)
