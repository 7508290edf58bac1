"""`gpuward doctor`."""

import asyncio
import json
import logging
import os
import sys
import threading
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from bot.cards import aligned
from bot.cli.errors import FAILED, plain_errors
from bot.config import load_config
from bot.doctor.examine import examine
from bot.doctor.result import Result, counted

_EXIT_S = 2.0


def doctor(config_file: Path | None, *, send_test: bool, as_json: bool) -> None:
    logging.disable()  # the report says it all, and a library's log line may hold an address
    with asyncio.Runner() as runner:
        with plain_errors():
            results = runner.run(examine(load_config(config_file), send_test=send_test))
        problems = sum(result.status == "problem" for result in results)
        if as_json:
            print(json.dumps({"ok": not problems, "checks": list(map(asdict, results))}, indent=2))
        else:
            print(_as_text(results, problems))
        sys.stdout.flush()
        status = FAILED if problems else 0
        # Closing the loop waits for a name lookup, which can hang for minutes.
        timer = threading.Timer(_EXIT_S, os._exit, [status])
        timer.start()
    timer.cancel()
    raise SystemExit(status)


def _as_text(results: Sequence[Result], problems: int) -> str:
    rows = [(each.status, each.check, f"{each.text} {each.mend}") for each in results]
    verdict = f"{counted(problems, 'problem')} to mend." if problems else "No problems."
    return "\n".join([*aligned(rows), "", verdict])
