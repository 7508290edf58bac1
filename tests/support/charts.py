"""A fixture that replaces the process which draws charts."""

import sys

import pytest


@pytest.fixture
def painter(monkeypatch):
    """Puts a small program in place of the one that draws."""

    def replace(program):
        command = [sys.executable, "-I", "-S", "-c", f"import os, sys, time\n{program}"]
        monkeypatch.setattr("bot.charts.drawing.python_module", lambda _: command)

    return replace
