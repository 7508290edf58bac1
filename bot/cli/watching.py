"""`gpuward watch`: its options and its output."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bot.cli.errors import FAILED, UsageError, plain_errors
from bot.config import load_config
from bot.watch import watch as watch_run
from collectors.events import Tuning
from collectors.runs.afar import Hints
from collectors.service import run_until_signalled
from collectors.units import parse_duration


@dataclass(frozen=True)
class Flags:
    job: str | None
    log: Path | None
    output_dir: Path | None
    log_file: Path | None
    interval: str | None
    run_name: str | None
    stall_after: str | None
    quiet: bool


def watch(flags: Flags, config_file: Path | None) -> None:
    with plain_errors(), ExitStack() as stack:
        if not (flags.job or flags.log or flags.output_dir):
            raise UsageError("Say what to watch, with --job, --log or --output-dir.")
        config = load_config(config_file)
        if interval_s := _seconds("--interval", flags.interval):
            collector = config.collector.model_copy(update={"interval": interval_s})
            config = config.model_copy(update={"collector": collector})
        tuning = Tuning(
            stall_after_s=_seconds("--stall-after", flags.stall_after), quiet=flags.quiet
        )
        log, folder = (p and p.expanduser().absolute() for p in (flags.log, flags.output_dir))
        hints = Hints(flags.run_name, log, folder, tuning)
        try:
            copy = flags.log_file and stack.enter_context(
                flags.log_file.open("a", encoding="utf-8")
            )
        except OSError as error:
            raise UsageError(f"--log-file: cannot write to it: {error.strerror}.") from None

        def write(line: str) -> None:
            for file in (None, copy) if copy else (None,):
                with suppress(OSError):  # a closed terminal must not stop the watch
                    print(line, file=file, flush=True)

        if not run_until_signalled(partial(watch_run, config, flags.job, hints, write)):
            raise SystemExit(FAILED)


def _seconds(flag: str, typed: str | None) -> float | None:
    try:
        return None if typed is None else parse_duration(typed)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}.") from None
