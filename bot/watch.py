"""`gpuward watch`: one run in the foreground, until it ends."""

import asyncio
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bot.app import Bot, Options, running
from bot.cards import Notice, harmless
from bot.commands.overview import is_halted, troubles
from bot.config import Config, ServerSettings
from bot.engine import Change, Engine
from bot.state import phrases
from bot.state.run import Run
from bot.terminal.text import as_text
from collectors.clock import steady_clock
from collectors.config import SshSettings
from collectors.jobs import JobWatch
from collectors.one_run import OneRun
from collectors.runs.afar import Hints
from collectors.settings import ConfigError
from collectors.units import format_duration

Say = Callable[[str], None]

_LOOK_S = 0.2
_ENDINGS = {"unknown": "ended, with no sign that it finished", "cancelled": "was cancelled"}


async def watch(
    given: Config, job: str | None, hints: Hints, write: Say, stop: asyncio.Event
) -> bool:
    """Returns whether the run finished, or passed its speed gate."""

    def say(text: str) -> None:
        write(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {text}")

    last_told: Notice | None = None

    def echo(change: Change) -> None:
        nonlocal last_told
        if isinstance(change, Notice) and change.thread is None and change != last_told:
            last_told = change
            say(as_text(change.card))

    interval_s = given.collector.interval
    scope = OneRun(job, hints, interval_s, steady_clock())
    with tempfile.TemporaryDirectory(prefix="gpuward-watch-") as folder:
        options = Options(scope=scope, observer=echo, takes_commands=False)
        async with running(_settings(given, Path(folder), job), options) as bot:
            status_at = time.monotonic() + min(1, interval_s)
            while not stop.is_set():
                run = _watched(bot, job)
                if run and "speed_gate" in run.settled and hints.tuning.keep_under_s:
                    return True
                cancelling = run and bot.bus.engine.cancels.active_on(run.id)
                if run and run.concluded and not cancelling and not _is_requeued(bot, job):
                    say(_status(bot.bus.engine, run))
                    say(f"{run.title} {_ENDINGS.get(run.outcome or 'unknown', run.outcome)}.")
                    return run.outcome == "finished"
                if time.monotonic() >= status_at:
                    status_at = time.monotonic() + interval_s
                    live = run and run.ended_at is None
                    say(_status(bot.bus.engine, run) if run and live else _waiting(bot.jobs, job))
                with suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), _LOOK_S)
    say("Stopped watching. The run was left as it is.")
    return False


def _settings(given: Config, folder: Path, job: str | None) -> Config:
    """State of its own and no port, so that it runs beside `serve`, which tells of the node."""
    polling = {"enabled": True, "poll_scheduler": job is not None}
    off = {"enabled": False}
    quiet = {
        name: getattr(given.rules, name).model_copy(update=off)
        for name in ("node_down", "gpu_fault", "overuse")
    }
    return given.model_copy(
        update={
            "server": ServerSettings(state_dir=folder),
            "collector": given.collector.model_copy(update=polling),
            "ssh": SshSettings(options=given.ssh.options, timeout=given.ssh.timeout),
            # Only what its owner orders here, and at once: there is no button to press.
            "cancel": given.cancel.model_copy(update={"auto": (), "grace": 0}),
            "alerts": given.alerts.model_copy(update={"endings_after": 0}),
            "rules": given.rules.model_copy(update=quiet),
        }
    )


def _watched(bot: Bot, job: str | None) -> Run | None:
    jobs = bot.jobs
    if job and jobs and jobs.has_none:
        raise ConfigError("--job: no Slurm or Grid Engine was found. Try collector.scheduler.")
    if job and jobs and jobs.queue is not None and not jobs.queue.jobs:
        raise ConfigError(f"--job: the scheduler knows no job {job}. Check the id.")
    return max(bot.bus.engine.cluster.runs.values(), key=lambda run: run.started, default=None)


def _is_requeued(bot: Bot, job: str | None) -> bool:
    return bool(job and bot.jobs and bot.jobs.queue and not bot.jobs.queue.jobs[0].is_over)


def _waiting(jobs: JobWatch | None, job: str | None) -> str:
    if jobs and jobs.queue and jobs.queue.jobs:
        found = jobs.queue.jobs[0]
        return f"job {job} is {'over' if found.is_over else found.state}; waiting"
    return "waiting for the scheduler" if job else "starting"


def _status(engine: Engine, run: Run) -> str:
    training, save = run.training, run.training.last_save
    gpus = [gpu for node in engine.cluster.nodes.values() for gpu in node.gpus]
    ours = {use.index for use in run.gpus.values()}
    rate, eta_s, step = training.steps.recent, training.eta_s, phrases.step(run)
    if is_halted(troubles(engine, run)):
        rate = eta_s = None
    fields = [
        *(
            f"GPU{gpu.index} {gpu.util:.0f}% {(gpu.mem_used_mib or 0) / 1024:.1f} GiB"
            for gpu in gpus
            if gpu.util is not None and (gpu.index in ours or not ours)
        ),
        f"checkpoint {phrases.checkpoint(save, engine.now)}" if save else "no checkpoint",
        step and (step if training.step is None else f"step {step}"),
        training.loss is not None and f"loss {training.loss:.4g}",
        rate and phrases.speed(rate, "step"),
        training.epoch_s and f"{training.epoch_s:.1f} s/epoch",
        eta_s and f"ETA {format_duration(eta_s)}",
        not run.parts[0].logs and "waiting for its log",
        run.log_in_doubt and "the log could be another job's, so no speed gate acts: name one file",
    ]
    return harmless(" | ".join([run.name, *(str(field) for field in fields if field)]))
