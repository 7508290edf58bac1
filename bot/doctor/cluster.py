"""The scheduler, and the hosts that are read through ssh."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import nullcontext, suppress

from bot.config import Config
from bot.doctor.result import Result, counted, listed, note, ok, problem
from collectors.host.masking import mask
from collectors.schedulers.base import Queue, SchedulerError
from collectors.schedulers.commands import local_command, with_site
from collectors.schedulers.find import find_scheduler
from collectors.ssh.connection import Ssh
from collectors.ssh.probe import probe

_MOST_REASONS = 10
_NAME_A_POLLER = (
    "set collector.poll_scheduler = true on exactly one collector, "
    "or collector.scheduler_host here."
)


async def check_scheduler(config: Config) -> AsyncIterator[Result]:
    settings = config.collector
    if settings.scheduler == "none":
        yield ok("scheduler", 'Not used, since collector.scheduler is "none".')
        return
    try:
        name, queue = await _ask(config)
    except SchedulerError as error:
        mend = "Check that its commands work for this account, and collector.scheduler_path."
        yield problem("scheduler", f"{mask(str(error)).rstrip('.')}.", mend)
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
        yield note("scheduler", text, f"If they run under Slurm or Grid Engine, {_NAME_A_POLLER}")
    elif queue is None and (settings.poll_scheduler or settings.scheduler_host):
        text = "One is to be polled, but neither Slurm nor Grid Engine was found."
        yield problem("scheduler", text, "Set collector.scheduler_path to its commands' folder.")
    elif queue is None:
        yield ok("scheduler", "Neither Slurm nor Grid Engine is here, and none is needed.")


async def _ask(config: Config) -> tuple[str, Queue | None]:
    settings, ssh = config.collector, Ssh(config.ssh)
    host = settings.scheduler_host
    async with ssh if host else nullcontext():
        commands = ssh.command_on(host) if host else local_command
        commands = with_site(commands, settings.scheduler_path, settings.scheduler_env)
        scheduler = await find_scheduler(settings.scheduler, commands, settings.gpu_resource)
        return (scheduler.name, await scheduler.queue()) if scheduler else ("", None)


async def check_ssh(config: Config, hosts: list[str]) -> AsyncIterator[Result]:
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
        if health.state in ("ok", "absent"):
            (readable if health.state == "ok" else without_gpus).add(host)
        else:
            failures[host] = f"its GPUs cannot be read: {health.detail}"

    async with Ssh(config.ssh) as ssh:
        with suppress(TimeoutError):  # thousands of dead hosts would take an hour
            async with asyncio.timeout(2 * config.ssh.timeout):
                await asyncio.gather(*map(read, hosts))
    if readable:
        yield ok("ssh", f"The GPUs of {len(readable):,} of {counted(len(hosts), 'host')} are read.")
    if without_gpus:
        yield note("ssh", f"No GPU or nvidia-smi on {listed(sorted(without_gpus))}.")
    for result in _failed(failures):
        yield result
    if left := sorted(set(hosts) - readable - without_gpus - failures.keys()):
        yield note("ssh", f"There was no time for {listed(left)}.", "Try `gpuward scan` on them.")


def _failed(failures: dict[str, str]) -> list[Result]:
    by_reason: dict[str, list[str]] = defaultdict(list)
    for host, reason in sorted(failures.items()):
        shown = reason in by_reason or len(by_reason) < _MOST_REASONS
        by_reason[reason if shown else "these failed too"].append(host)
    return [
        problem(
            "ssh",
            f"{listed(hosts)}: {mask(reason).rstrip('.')}.",
            f"`ssh {hosts[0]} nvidia-smi` must work with no prompt; or take it out of ssh.hosts.",
        )
        for reason, hosts in by_reason.items()
    ]
