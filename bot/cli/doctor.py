"""`gpuward doctor`: runs the set-up checks and prints their results."""

import asyncio
import json
import logging
import os
import sys
import threading
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from bot.cli.errors import FAILED, plain_errors
from bot.config import load_config
from bot.doctor.examine import run_checks
from bot.doctor.result import Result, counted
from bot.text.cards import align_columns

_SHUTDOWN_TIMEOUT_S = 2.0  # how long the event loop may take to close


def doctor(config_file: Path | None, *, send_test: bool, as_json: bool) -> None:
    """Print the result of every check, and exit with status 1 if any found a problem."""
    # The report covers every problem, and a library's log line could reveal a secret URL.
    logging.disable()
    with asyncio.Runner() as runner:
        with plain_errors():
            results = runner.run(run_checks(load_config(config_file), send_test=send_test))
        problems = sum(result.status == "problem" for result in results)
        if as_json:
            print(json.dumps({"ok": not problems, "checks": list(map(asdict, results))}, indent=2))
        else:
            print(_as_text(results, problems))
        sys.stdout.flush()
        status = FAILED if problems else 0
        # Closing the loop waits for any DNS lookup in progress, which can hang for minutes.
        timer = threading.Timer(_SHUTDOWN_TIMEOUT_S, os._exit, [status])
        timer.start()
    timer.cancel()
    raise SystemExit(status)


def _as_text(results: Sequence[Result], problems: int) -> str:
    # `mend` is the advice on how to fix the problem.
    rows = [(result.status, result.check, f"{result.text} {result.mend}") for result in results]
    verdict = f"{counted(problems, 'problem')} to mend." if problems else "No problems."
    return "\n".join([*align_columns(rows), "", verdict])
