"""A terminal cannot show a chart, so it gets a file."""

from pathlib import Path

from bot.charts.chart import chart_of
from bot.charts.drawing import ChartError, draw
from bot.commands.base import CommandError
from bot.engine import Engine
from bot.state.run import Run


async def save_chart(engine: Engine, run: Run) -> str:
    path = Path(engine.config.server.state_dir, "chart.png")
    marks = [(a.fired_at, a.rule) for a in engine.alerts if a.fired_at and a.subject.run == run.id]
    try:
        path.write_bytes(await draw(chart_of(run, engine.now, marks)))
    except (ChartError, OSError) as error:
        raise CommandError(f"The chart could not be drawn. {error}") from None
    return str(path)
