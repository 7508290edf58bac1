"""Runs `gpuward ARGUMENTS` anew for each line on stdin, sparing each the seconds of importing.

It prints each one's pid, and reaps it only at the next line, so that the pid is not reused.
"""

import os
import sys
from contextlib import suppress
from importlib.metadata import entry_points

import bot.cli.serve  # noqa: F401

(script,) = entry_points(group="console_scripts", name="gpuward")
main = script.load()
for _ in sys.stdin:
    with suppress(ChildProcessError):
        os.wait()
    if (pid := os.fork()) == 0:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        sys.exit(main())
    print(pid, flush=True)
