import json
import os
import sys

import pytest

from collectors.host.stacks import NoStackError, python_stack


@pytest.fixture
def py_spy(tmp_path, monkeypatch):
    """Installs a shell script as the py-spy beside the interpreter."""
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))

    def install(body):
        (tmp_path / "py-spy").write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "py-spy").chmod(0o755)

    return install


async def test_the_main_threads_stack_is_described(py_spy):
    frames = [{"name": "step", "filename": "/home/ana/train.py", "line": 7}]
    threads = [{"thread_name": "MainThread", "frames": frames}, {"thread_name": None, "frames": []}]
    py_spy(f"echo '{json.dumps(threads)}'")
    assert await python_stack(os.getpid()) == "step (train.py:7)"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("echo Permission denied >&2; exit 1", "as root"),
        ("echo '[]'", "no Python stack"),
        ("cat /dev/zero", "more than 32 MiB"),
    ],
)
async def test_each_failure_has_its_reason(py_spy, body, reason):
    py_spy(body)
    with pytest.raises(NoStackError, match=reason):
        await python_stack(os.getpid())
