"""`gpuward watch`: its options and its output."""

import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TextIO, get_args

from bot.cli.errors import FAILED, UsageError, plain_errors
from bot.config import PolicyRule, load_config
from bot.watch import watch as watch_run
from collectors.events import Tuning
from collectors.runs.afar import Hints
from collectors.runs.clues import FileId
from collectors.runs.local import rule_names
from collectors.service import run_until_signalled
from collectors.units import parse_duration


@dataclass(frozen=True)
class Limits:
    stall_after: str | None
    keep_under: str | None
    cancel_over: str | None
    auto_cancel: str
    dry_run: bool
    quiet: bool


@dataclass(frozen=True)
class Flags:
    job: str | None
    log: Path | None
    output_dir: Path | None
    log_file: Path | None
    interval: str | None
    run_name: str | None
    limits: Limits


def watch(flags: Flags, config_file: Path | None) -> None:
    with plain_errors(), ExitStack() as stack:
        if not (flags.job or flags.log or flags.output_dir):
            raise UsageError("Say what to watch, with --job, --log or --output-dir.")
        config = load_config(config_file)
        if interval_s := _seconds("--interval", flags.interval):
            collector = config.collector.model_copy(update={"interval": interval_s})
            config = config.model_copy(update={"collector": collector})
        if flags.limits.dry_run:
            cancel = config.cancel.model_copy(update={"dry_run": True})
            config = config.model_copy(update={"cancel": cancel})
        log, folder = (p and p.expanduser().absolute() for p in (flags.log, flags.output_dir))
        if log and log.is_dir():
            raise UsageError("--log names a folder. Name a file or a glob, or use --output-dir.")
        tuning = _tuning(flags)
        try:
            copy = flags.log_file and stack.enter_context(
                flags.log_file.open("a", encoding="utf-8")
            )
        except OSError as error:
            raise UsageError(f"--log-file: cannot write to it: {error.strerror}.") from None
        hints = Hints(flags.run_name, log, folder, tuning, _own_files(copy or None))

        def write(line: str) -> None:
            for file in (None, copy) if copy else (None,):
                with suppress(OSError):  # a closed terminal must not stop the watch
                    print(line, file=file, flush=True)

        if not run_until_signalled(partial(watch_run, config, flags.job, hints, write)):
            raise SystemExit(FAILED)


def _own_files(copy: TextIO | None) -> frozenset[FileId]:
    """What this command writes, which a glob or a guess would take for the run's log."""
    found = set()
    for descriptor in (1, 2, *([copy.fileno()] if copy else [])):
        with suppress(OSError):
            about = os.fstat(descriptor)
            found.add((about.st_dev, about.st_ino))
    return frozenset(found)


def _tuning(flags: Flags) -> Tuning:
    limits, allowed = flags.limits, get_args(PolicyRule)
    rules = rule_names(limits.auto_cancel)
    if unknown := [rule for rule in rules if rule not in allowed]:
        raise UsageError(f"--auto-cancel: `{unknown[0]}` is not one of {', '.join(allowed)}.")
    keep_s = _seconds("--keep-under", limits.keep_under)
    cancel_s = _seconds("--cancel-over", limits.cancel_over)
    if keep_s and cancel_s and keep_s > cancel_s:
        raise UsageError("--keep-under must not be above --cancel-over.")
    if (rules or keep_s or cancel_s) and not flags.job:
        raise UsageError(
            "Cancelling needs --job. For a run outside a scheduler, start it with "
            "GPUWARD_KEEP_UNDER or GPUWARD_AUTO_CANCEL set, beside `gpuward serve`."
        )
    return Tuning(
        stall_after_s=_seconds("--stall-after", limits.stall_after),
        keep_under_s=keep_s,
        cancel_over_s=cancel_s,
        auto_cancel=rules,
        quiet=limits.quiet,
    )


def _seconds(flag: str, typed: str | None) -> float | None:
    try:
        return None if typed is None else parse_duration(typed)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}.") from None
