import pytest

from tests.support.timeline import Timeline


@pytest.fixture
def line():
    return Timeline()


@pytest.fixture(autouse=True)
def _engine_logs_no_exception(caplog):
    """The engine logs an exception and carries on, so a broken rule would look like a quiet one."""
    yield
    records = (
        each for each in caplog.get_records("call") if each.name in ("bot.engine", "bot.bus")
    )
    assert [each.getMessage() for each in records if each.exc_info] == []


@pytest.fixture
def run(line):
    """A run on `line` that has trained for long enough to have a usual speed."""
    run = line.start()
    line.season(run)
    return run
