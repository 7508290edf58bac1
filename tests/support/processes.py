"""Real child processes for tests, and waiting for what they do."""

import asyncio
import importlib.util
import inspect
import os
import subprocess
import time
import uuid
from collections import defaultdict
from contextlib import suppress

import psutil
import pytest

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to play a second user")


def needs_module(*names):
    missing = [name for name in names if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


class Children:
    """Starts processes, and in the end kills them and all that they started, and no others."""

    def __init__(self):
        self._mark = uuid.uuid4().hex  # inherited, so that orphans are found too
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        running = [child.pid for child in self._started if child.poll() is None]
        doomed, others_by_parent = [], defaultdict(list)
        for process in psutil.process_iter():  # once: each `children()` would walk them all again
            with suppress(psutil.Error):
                if process.pid in running or self._has_marked(process):
                    doomed.append(process)
                else:
                    others_by_parent[process.ppid()].append(process)
        for process in doomed:
            # A process that clears its environment is found only through its parent.
            doomed.extend(others_by_parent.pop(process.pid, ()))
            with suppress(psutil.Error):
                process.kill()
        for child in self._started:
            child.kill()
            child.wait()

    def _has_marked(self, process):
        with suppress(psutil.AccessDenied):
            return process.environ().get("TEST_CHILD_OF") == self._mark
        return False

    def start(self, command, *, log=None, env=None, **options):
        """`command` is a list, or a line for bash. `log` takes its stdout and stderr."""
        argv = ["bash", "-c", command] if isinstance(command, str) else list(map(str, command))
        environment = os.environ | (env or {}) | {"TEST_CHILD_OF": self._mark}
        with open(log or os.devnull, "ab") as output:  # noqa: PTH123
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            child = subprocess.Popen(
                argv, env=environment, start_new_session=True, **(streams | options)
            )
        self._started.append(child)
        return child


async def until(probe, timeout=40, *, what=None):
    """The first true value of `probe`, which may be async."""
    began = time.monotonic()
    while True:
        found = probe()
        if inspect.isawaitable(found):
            found = await found
        if found:
            return found
        if (waited_s := time.monotonic() - began) > timeout:
            raise TimeoutError(f"after {timeout} s: {what() if what else inspect.getsource(probe)}")
        # In a long wait, frequent probes would take CPU time from what is being waited for.
        await asyncio.sleep(0.05 if waited_s < 3 else 0.2)


def install_script(folder, name, body):
    """Write an executable shell script called `name` into `folder`."""
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)
