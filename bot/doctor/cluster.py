"""Checks the scheduler, and the hosts whose GPUs are read through ssh."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import nullcontext, suppress

from bot.config import Config
from bot.doctor.kubernetes import check_kubernetes
from bot.doctor.result import Result, counted, listed, note, ok, problem
from collectors.host.masking import mask
from collectors.schedulers.base import Queue, SchedulerError
from collectors.schedulers.commands import local_command, with_site
from collectors.schedulers.find import find_scheduler
from collectors.ssh.connection import Ssh
from collectors.ssh.probe import probe

_MAX_REASONS = 10  # ssh failures with any further reasons share one line
_NO_POLLER_FIX = (
    "If the collectors run under Slurm or Grid Engine, set collector.poll_scheduler = true on "
    "exactly one of them, or set collector.scheduler_host here."
)


async def check_scheduler(config: Config) -> AsyncIterator[Result]:
    """Check that the scheduler answers, and that this machine polls it if that is needed."""
    settings = config.collector
    if settings.scheduler == "none":
        yield ok("scheduler", 'Not used, since collector.scheduler is "none".')
        return
    if settings.scheduler == "kubernetes":
        async for result in check_kubernetes(settings):
            yield result
        return
    try:
        name, queue = await _read_queue(config)
    except SchedulerError as error:
        fix = "Check collector.scheduler_path, and that scheduler commands work for this account."
        yield problem("scheduler", f"{mask(str(error)).rstrip('.')}.", fix)
        return
    is_bot = not settings.bot_url
    polls = settings.enabled and settings.poll_scheduler is not False
    if queue is not None:
        size = f"{counted(len(queue.nodes), 'node')} and {counted(len(queue.jobs), 'job')}"
        if queue.only_mine:
            text = f"{name} answers, with {size}, but hides other users' jobs from this account."
            yield note("scheduler", text, "Poll it as root or as an operator to see them all.")
        else:
            yield ok("scheduler", f"{name} answers, with {size}.")
    if is_bot and config.server.listen and (queue is None or not polls):
        text = "Remote collectors are expected, but nothing here polls a scheduler."
        yield note("scheduler", text, _NO_POLLER_FIX)
    elif queue is None and (settings.poll_scheduler or settings.scheduler_host):
        text = "The settings ask to poll a scheduler, but neither Slurm nor Grid Engine was found."
        fix = "Set collector.scheduler_path to the folder that holds the scheduler's commands."
        yield problem("scheduler", text, fix)
    elif queue is None:
        yield ok("scheduler", "Neither Slurm nor Grid Engine is here, and none is needed.")


async def _read_queue(config: Config) -> tuple[str, Queue | None]:
    """Return the scheduler's name and queue, or ("", None) if no scheduler is found."""
    settings, ssh = config.collector, Ssh(config.ssh)
    host = settings.scheduler_host
    async with ssh if host else nullcontext():
        commands = ssh.command_on(host) if host else local_command
        commands = with_site(commands, settings.scheduler_path, settings.scheduler_env)
        scheduler = await find_scheduler(settings.scheduler, commands, settings.gpu_resource)
        if not scheduler:
            return "", None
        return scheduler.name, await scheduler.queue()


async def check_ssh(config: Config, hosts: list[str]) -> AsyncIterator[Result]:
    """Try to read the GPUs of every host through ssh, and summarise the outcomes."""
    if not hosts:
        return
    readable: set[str] = set()
    without_gpus: set[str] = set()
    failures: dict[str, str] = {}

    async def read(host: str) -> None:
        try:
            health = (await probe(ssh, host, [])).health
        except OSError as error:
            failures[host] = str(error)
            return
        if health.state == "ok":
            readable.add(host)
        elif health.state == "absent":
            without_gpus.add(host)
        else:
            failures[host] = f"its GPUs cannot be read: {health.detail}"

    async with Ssh(config.ssh) as ssh:
        # Without an overall deadline, thousands of dead hosts would take an hour.
        with suppress(TimeoutError):
            async with asyncio.timeout(2 * config.ssh.timeout):
                await asyncio.gather(*map(read, hosts))
    if readable:
        yield ok("ssh", f"The GPUs of {len(readable):,} of {counted(len(hosts), 'host')} are read.")
    if without_gpus:
        yield note("ssh", f"No GPU or nvidia-smi on {listed(sorted(without_gpus))}.")
    for result in _problems_by_reason(failures):
        yield result
    if unchecked := sorted(set(hosts) - readable - without_gpus - failures.keys()):
        text = f"Time ran out before these hosts were checked: {listed(unchecked)}."
        yield note("ssh", text, "Try `gpuward scan` on them.")


def _problems_by_reason(failures: dict[str, str]) -> list[Result]:
    """Return one problem for each distinct reason in `failures`, which maps host to reason."""
    by_reason: dict[str, list[str]] = defaultdict(list)
    for host, reason in sorted(failures.items()):
        shown = reason in by_reason or len(by_reason) < _MAX_REASONS
        by_reason[reason if shown else "these failed too"].append(host)
    return [
        problem(
            "ssh",
            f"{listed(hosts)}: {mask(reason).rstrip('.')}.",
            f"Make `ssh {hosts[0]} nvidia-smi` work without a prompt, "
            "or remove the host from ssh.hosts.",
        )
        for reason, hosts in by_reason.items()
    ]
