import pytest

from tests.support.receivers import endpoint

__all__ = ["endpoint"]


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr("bot.receivers.sender._FIRST_RETRY_S", 0.02)
    monkeypatch.setattr("bot.receivers.sender._MAX_RETRY_S", 0.05)
