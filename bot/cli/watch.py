"""`gpuward watch`: checks the command's flags and sets up its output.

The watching itself is done by `bot/watch.py`.
"""

import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import get_args

from bot.cli.errors import FAILED, UsageError, plain_errors
from bot.cli.output_copy import OutputCopy
from bot.config import PolicyRule, load_config
from bot.watch import watch as watch_run
from collectors.common.service import run_until_signalled
from collectors.common.units import parse_duration
from collectors.events import Tuning
from collectors.run_files.file_only import WatchOptions
from collectors.run_files.locations import FileId
from collectors.runs.local import rule_names


@dataclass(frozen=True)
class Limits:
    """The flags that decide when the run raises an alert or is cancelled, as they were typed."""

    stall_after: str | None
    keep_under: str | None
    cancel_over: str | None
    auto_cancel: str
    dry_run: bool
    quiet: bool


@dataclass(frozen=True)
class Flags:
    """All flags of `gpuward watch` except `--config`, as they were typed."""

    job: str | None
    log: Path | None
    output_dir: Path | None
    log_file: Path | None
    interval: str | None
    run_name: str | None
    limits: Limits


def watch(flags: Flags, config_file: Path | None) -> None:
    """Follow one run. Exit with status 1 unless it finishes or passes its speed gate."""
    with plain_errors(), ExitStack() as stack:
        if not (flags.job or flags.log or flags.output_dir):
            raise UsageError("Say what to watch, with --job, --log or --output-dir.")
        config = load_config(config_file)
        if (interval_s := _seconds("--interval", flags.interval)) is not None:
            if interval_s == 0:
                raise UsageError("--interval: must be more than 0, such as 1s.")
            collector = config.collector.model_copy(update={"interval": interval_s})
            config = config.model_copy(update={"collector": collector})
        if flags.limits.dry_run:
            cancel = config.cancel.model_copy(update={"dry_run": True})
            config = config.model_copy(update={"cancel": cancel})
        log = flags.log.expanduser().absolute() if flags.log else None
        folder = flags.output_dir.expanduser().absolute() if flags.output_dir else None
        if log and log.is_dir():
            raise UsageError("--log names a folder. Name a file or a glob, or use --output-dir.")
        _check_can_appear("--log", log)
        _check_can_appear("--output-dir", folder)
        tuning = _tuning(flags)
        own_files = _standard_outputs()
        copy = None
        if flags.log_file:
            path = flags.log_file.expanduser().absolute()
            copy = OutputCopy(path, filter(None, (log, folder)), own_files)
            stack.callback(copy.close)
        options = WatchOptions(flags.run_name, log, folder, tuning, own_files)

        def write(line: str) -> None:
            with suppress(OSError):  # a closed terminal must not stop the watch
                print(line, flush=True)
            if copy:
                copy.write(line)

        succeeded = run_until_signalled(partial(watch_run, config, flags.job, options, write))
        if copy and not copy.is_open:
            write(f"Nothing was written to {flags.log_file}, which could never be created.")
        if not succeeded:
            raise SystemExit(FAILED)


def _check_can_appear(flag: str, path: Path | None) -> None:
    """Refuse a path that waiting would not help, such as one below a file or a private folder."""
    if path is None:
        return
    try:
        path.stat()
    except (NotADirectoryError, PermissionError) as error:
        raise UsageError(f"{flag}: cannot look at {path}: {error.strerror}.") from None
    except OSError:
        pass  # it does not exist yet, or it is a glob


def _standard_outputs() -> set[FileId]:
    """Return the files of standard output and error, so that neither is taken for the run's log."""
    found = set()
    for descriptor in (1, 2):
        with suppress(OSError):
            stat = os.fstat(descriptor)
            found.add((stat.st_dev, stat.st_ino))
    return found


def _tuning(flags: Flags) -> Tuning:
    """Check the limits, and convert them to the run's own settings."""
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
            "Cancelling needs --job. For a run outside a scheduler, keep `gpuward serve` running "
            "and start the run with GPUWARD_KEEP_UNDER or GPUWARD_AUTO_CANCEL set."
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
