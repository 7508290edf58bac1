import pytest

from tests.support.timeline import Timeline


@pytest.fixture
def line():
    return Timeline()


@pytest.fixture(autouse=True)
def _nothing_is_caught_and_logged(caplog):
    """The engine carries on after an error, which would otherwise pass for a quiet rule."""
    yield
    assert [each.getMessage() for each in caplog.get_records("call") if each.exc_info] == []
