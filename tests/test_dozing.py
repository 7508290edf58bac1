"""The loop that `serve` runs on."""

import selectors
import socket
from types import SimpleNamespace

import pytest

from bot import dozing


@pytest.mark.parametrize(
    ("collectors", "timeout", "expected"),
    [
        pytest.param(3, None, [], id="a-small-cluster"),
        pytest.param(2048, None, [0.05], id="a-large-one"),
        pytest.param(2048, 0.01, [0.01], id="a-timer-is-due-sooner"),
        pytest.param(2048, 0, [], id="work-is-ready"),
    ],
)
def test_how_long_a_sockets_news_waits(monkeypatch, collectors, timeout, expected):
    naps, (near, far) = [], socket.socketpair()
    monkeypatch.setattr(dozing, "time", SimpleNamespace(sleep=naps.append))
    with near, far, dozing.DozingSelector() as selector:
        selector.collectors = range(collectors)
        key = selector.register(near, selectors.EVENT_READ)
        far.send(b"news")
        assert selector.select(timeout) == [(key, selectors.EVENT_READ)]
    assert naps == expected
