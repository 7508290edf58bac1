"""A stalled run on a `Timeline`, for tests of cancelling by policy."""

from bot.cancel.record import Dispatch
from tests.support.timeline import Timeline

AUTO = {"cancel": {"auto": ["stall"]}}


def stalled_run(settings=None, **described):
    line = Timeline(settings or {})
    run = line.start(**described)
    line.engine.cluster.nodes["gpu1"].source = "collector"
    line.season(run)
    run.hang()
    line.play(4)
    return line, run


def requests(line):
    return [change.request.type for _, change in line.changes if isinstance(change, Dispatch)]
