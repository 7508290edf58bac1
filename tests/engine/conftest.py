import pytest

from tests.support.timeline import Timeline


@pytest.fixture
def line():
    return Timeline()
