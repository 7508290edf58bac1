"""`gpuward watch`: follows one run in the foreground, and prints its status until it ends."""

import asyncio
import glob
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bot.app import Bot, Options, running
from bot.commands.overview import is_halted, run_flags
from bot.config import Config, ServerSettings
from bot.engine import Change, Engine
from bot.rules.base import RunRule
from bot.rules.registry import SPEED_GATE
from bot.state.run import Run
from bot.terminal.text import as_text
from bot.text import phrases
from bot.text.cards import Notice, strip_control_chars
from collectors.common.clock import steady_clock
from collectors.common.settings import ConfigError
from collectors.common.units import format_duration
from collectors.config import SshSettings
from collectors.host.lanes import in_thread
from collectors.run_files.file_only import WatchOptions
from collectors.schedulers.poller import JobPoller
from collectors.selection.single_run import SingleRunScope

Printer = Callable[[str], None]

_POLL_S = 0.2
_NO_LOG = "waiting for its log"
_ENDINGS = {
    "unknown": "ended, with no sign that it finished",
    "cancelled": "was cancelled",
    "requeued": "was requeued",
}


async def watch(
    given: Config, job: str | None, hints: WatchOptions, write: Printer, stop: asyncio.Event
) -> bool:
    """Watch until the run ends or `stop` is set. Returns whether it finished or passed its gate."""

    def say(text: str) -> None:
        write(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {text}")

    last_printed: Notice | None = None

    def echo(change: Change) -> None:
        nonlocal last_printed
        if isinstance(change, Notice) and change.thread is None and change != last_printed:
            last_printed = change
            say(as_text(change.card))

    interval_s = given.collector.interval
    scope = SingleRunScope(job, hints, interval_s, steady_clock())
    with tempfile.TemporaryDirectory(prefix="gpuward-watch-") as folder:
        options = Options(scope=scope, observer=echo, takes_commands=False)
        async with running(_settings(given, Path(folder), job), options) as bot:
            if missing := await in_thread(lambda: _missing_paths(hints)):
                say(missing)
            status_at = time.monotonic() + min(1, interval_s)
            last_status = ""
            while not stop.is_set():
                run = _watched(bot, job)
                if run and SPEED_GATE in run.settled and hints.tuning.keep_under_s:
                    return True
                cancelling = run and bot.bus.engine.cancels.active_on(run.id)
                if run and run.concluded and not cancelling and not _is_requeued(bot, job):
                    say(_status(bot.bus.engine, run))
                    say(f"{run.title} {_ENDINGS.get(run.ending or 'unknown', run.outcome)}.")
                    return run.outcome == "finished"
                if time.monotonic() >= status_at:
                    status_at = time.monotonic() + interval_s
                    live = run and run.ended_at is None
                    status = (
                        _status(bot.bus.engine, run) if run and live else _waiting(bot.jobs, job)
                    )
                    if status != last_status or _NO_LOG not in status:
                        say(status)
                    last_status = status
                with suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), _POLL_S)
    say("Stopped watching. The run was left as it is.")
    return False


def _settings(given: Config, folder: Path, job: str | None) -> Config:
    """The configuration for a watch, which must be able to run beside `gpuward serve`.

    It has its own state folder and no port, and it leaves alerts about nodes to `serve`.
    """
    polling = {"enabled": True, "poll_scheduler": job is not None}
    disabled = {
        name: rule.model_copy(update={"enabled": False})
        for name, rule in given.rules
        if not isinstance(rule, RunRule)
    }
    return given.model_copy(
        update={
            "server": ServerSettings(state_dir=folder),
            "collector": given.collector.model_copy(update=polling),
            "ssh": SshSettings(options=given.ssh.options, timeout=given.ssh.timeout),
            # Only the owner's own policy applies. It has no grace period, as there are no buttons.
            # The watch ends with its run, so it could not see a restart through.
            "cancel": given.cancel.model_copy(
                update={"auto": (), "grace": 0, "allow_restart": False}
            ),
            "alerts": given.alerts.model_copy(update={"endings_after": 0}),
            "rules": given.rules.model_copy(update=disabled),
        }
    )


def _missing_paths(options: WatchOptions) -> str | None:
    """A sentence that names the log or folder that is not there yet, so that a typo shows."""
    if (path := options.log or options.output_dir) is None:
        return None
    if os.path.lexists(path) or next(glob.iglob(str(path), recursive=True), None):  # noqa: PTH207
        return None
    if glob.has_magic(str(path)):
        return strip_control_chars(f"Nothing matches {path} yet. Waiting for a match.")
    return strip_control_chars(f"{path} does not exist yet. Waiting for it.")


def _watched(bot: Bot, job: str | None) -> Run | None:
    """The watched run, once it is known. Raises `ConfigError` if its job cannot be found."""
    jobs = bot.jobs
    if job and jobs and jobs.no_scheduler:
        raise ConfigError("--job: no Slurm or Grid Engine was found. Try collector.scheduler.")
    if job and jobs and jobs.queue is not None and not jobs.queue.jobs:
        raise ConfigError(f"--job: the scheduler knows no job {job}. Check the id.")
    return max(bot.bus.engine.cluster.runs.values(), key=lambda run: run.started, default=None)


def _is_requeued(bot: Bot, job: str | None) -> bool:
    return bool(job and bot.jobs and bot.jobs.queue and not bot.jobs.queue.jobs[0].is_over)


def _waiting(jobs: JobPoller | None, job: str | None) -> str:
    if jobs and jobs.queue and jobs.queue.jobs:
        found = jobs.queue.jobs[0]
        return f"job {job} is {'over' if found.is_over else found.state}; waiting"
    return "waiting for the scheduler" if job else "starting"


def _status(engine: Engine, run: Run) -> str:
    """The status line: GPUs, checkpoint, step, loss, speed and ETA, as far as they are known."""
    training, save = run.training, run.training.last_save
    fields = [run.name]
    held = {use.index for use in run.gpus.values()}
    for gpu in (gpu for node in engine.cluster.nodes.values() for gpu in node.gpus):
        if gpu.util is not None and (gpu.index in held or not held):
            used_gib = (gpu.mem_used_mib or 0) / 1024
            fields.append(f"GPU{gpu.index} {gpu.util:.0f}% {used_gib:.1f} GiB")
    fields.append(f"checkpoint {phrases.checkpoint(save, engine.now)}" if save else "no checkpoint")
    if step := phrases.step(run):
        fields.append(step if training.step is None else f"step {step}")
    if training.loss is not None:
        fields.append(f"loss {training.loss:.4g}")
    halted = is_halted(run_flags(engine, run))
    if not halted and (rate := training.steps.recent):
        fields.append(phrases.speed(rate, "step"))
    if training.epoch_s:
        fields.append(f"{training.epoch_s:.1f} s/epoch")
    if not halted and training.eta_s:
        fields.append(f"ETA {format_duration(training.eta_s)}")
    if not run.parts[0].logs:
        fields.append(_NO_LOG)
    if run.log_in_doubt:
        fields.append("the log could be another job's, so no speed gate acts: name one file")
    return strip_control_chars(" | ".join(fields))
