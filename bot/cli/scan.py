"""`gpuward scan`: reads other hosts' GPUs once through ssh, with no bot."""

import asyncio
import json
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bot.cli.errors import FAILED, UsageError, plain_errors
from bot.config import Config, load_config
from bot.scan.report import Report, SchedulerState
from bot.scan.survey import HostScan, Survey
from bot.terminal.text import as_text
from collectors.common.units import parse_duration
from collectors.config import CollectorSettings
from collectors.schedulers.base import Queue, SchedulerError
from collectors.schedulers.commands import local_command, with_site
from collectors.schedulers.find import find_scheduler
from collectors.ssh.connection import Ssh
from collectors.ssh.hosts import expand_hosts, node_name
from collectors.ssh.probe import probe
from collectors.ssh.tracker import HostTracker


@dataclass(frozen=True)
class SchedulerOptions:
    """The flags `--scheduler-host`, `--scheduler-path` and `--scheduler-env`."""

    host: str | None
    path: str | None
    env: Sequence[str]

    def applied_to(self, settings: CollectorSettings) -> CollectorSettings:
        """Return the settings with these flags applied. Any flag overrides `scheduler = "none"`."""
        if not all(re.match(r"[A-Za-z_][A-Za-z0-9_]*=", entry) for entry in self.env):
            raise UsageError("--scheduler-env takes NAME=VALUE, as in SGE_ROOT=/opt/sge.")
        host = self.host or settings.scheduler_host
        if host and len(hosts := _expand([host])) != 1:
            raise UsageError(f"The scheduler's host must be one host, and `{host}` is not.")
        given = dict(entry.split("=", 1) for entry in self.env)
        changes = {
            "scheduler_host": hosts[0] if host else None,
            "scheduler_path": self.path or settings.scheduler_path,
            "scheduler_env": {**settings.scheduler_env, **given},
        }
        if settings.scheduler == "none" and (self.host or self.path or self.env):
            changes["scheduler"] = "auto"
        return settings.model_copy(update=changes)


def scan(
    patterns: Sequence[str],
    samples: int,
    interval: str,
    scheduler: SchedulerOptions,
    config_file: Path | None,
    *,
    as_json: bool,
) -> None:
    """Print who uses the GPUs of the hosts. Exit with status 1 if no host could be reached."""
    with plain_errors():
        config = load_config(config_file)
        config = config.model_copy(update={"collector": scheduler.applied_to(config.collector)})
        hosts = _expand(patterns or config.ssh.hosts)
        if not hosts:
            raise UsageError("Name some hosts, as in `gpuward scan gpu1 gpu2`, or set ssh.hosts.")
        try:
            interval_s = parse_duration(interval)
        except ValueError as error:
            raise UsageError(f"--interval {error}.") from None
    report = asyncio.run(_scan(config, hosts, samples, interval_s))
    if as_json:
        print(json.dumps(report.as_json(), indent=2))
    else:
        print("\n\n".join(as_text(card, colour=sys.stdout.isatty()) for card in report.cards()))
    if all(host.error is not None for host in report.hosts):
        raise SystemExit(FAILED)


def _expand(patterns: Sequence[str]) -> list[str]:
    try:
        return expand_hosts(patterns)
    except ValueError as error:
        raise UsageError(str(error)) from None


async def _scan(config: Config, hosts: Sequence[str], samples: int, interval_s: float) -> Report:
    async with Ssh(config.ssh) as ssh:
        (queue, scheduler), scans = await asyncio.gather(
            _read_queue(ssh, config.collector),
            asyncio.gather(*(_scan_host(ssh, host, samples, interval_s) for host in hosts)),
        )
    surveys = [Survey(result, queue, config.runs) for result in scans if result.error is None]
    usage = [row for survey in surveys for row in survey.usage()]
    shared = [gpu for survey in surveys for gpu in survey.shared()]
    same_user = [gpu for survey in surveys for gpu in survey.same_user()]
    listed = [row for row in usage if config.runs.includes_user(row.user)]
    unlisted = [row for row in usage if not config.runs.includes_user(row.user)]
    return Report(scans, scheduler, listed, shared, same_user, unlisted)


async def _read_queue(ssh: Ssh, settings: CollectorSettings) -> tuple[Queue | None, SchedulerState]:
    """Return the scheduler's queue, or None if there is none to read, and the scheduler's state."""
    host, path = settings.scheduler_host, settings.scheduler_path
    run = with_site(ssh.command_on(host) if host else local_command, path, settings.scheduler_env)
    try:
        if scheduler := await find_scheduler(settings.scheduler, run, settings.gpu_resource):
            return await scheduler.queue(), SchedulerState("ok")
    except SchedulerError as error:
        return None, SchedulerState("down", str(error))
    if (host or path) and settings.scheduler != "none":
        detail = (
            f"neither Slurm nor Grid Engine is set up on {host or 'this machine'}; "
            "check --scheduler-path and --scheduler-env"
        )
        return None, SchedulerState("down", detail)
    return None, SchedulerState("none")


async def _scan_host(ssh: Ssh, host: str, samples: int, interval_s: float) -> HostScan:
    """Sample one host several times, stopping at the first failure."""
    result = HostScan(host, node_name(host))
    tracker = HostTracker(result.node)
    for number in range(samples):
        await asyncio.sleep(interval_s if number else 0)
        try:
            reading = await probe(ssh, host, tracker.followed)
        except OSError as error:
            if not result.samples:  # otherwise the earlier samples are reported
                result.error = str(error)
            break
        result.samples.append(tracker.update(reading, time.time()))
        result.health = reading.health
        if reading.processes:
            result.hostname = reading.processes.hostname
        if reading.gpus is None:
            break  # the GPUs cannot be read, and each further attempt could wait for a timeout
    return result
