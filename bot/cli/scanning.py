"""`gpuward scan`: one look at other hosts' GPUs, with no bot."""

import asyncio
import json
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bot.cli.errors import FAILED, UsageError, plain_errors
from bot.cli.scan_report import Report, SchedulerState
from bot.cli.scan_survey import HostScan, Survey
from bot.config import Config, load_config
from bot.terminal.text import as_text
from collectors.config import CollectorSettings
from collectors.schedulers.base import Queue, SchedulerError
from collectors.schedulers.commands import local_command, with_site
from collectors.schedulers.find import find_scheduler
from collectors.ssh.census import HostTracker
from collectors.ssh.connection import Ssh
from collectors.ssh.hosts import expand_hosts, node_name
from collectors.ssh.probe import probe
from collectors.units import parse_duration


@dataclass(frozen=True)
class SchedulerOptions:
    host: str | None
    path: str | None
    env: Sequence[str]

    def applied_to(self, settings: CollectorSettings) -> CollectorSettings:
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
            _queue(ssh, config.collector),
            asyncio.gather(*(_scan_host(ssh, host, samples, interval_s) for host in hosts)),
        )
    surveys = [Survey(each, queue, config.runs) for each in scans if each.error is None]
    usage = [row for survey in surveys for row in survey.usage()]
    return Report(scans, scheduler, usage, [gpu for survey in surveys for gpu in survey.shared()])


async def _queue(ssh: Ssh, settings: CollectorSettings) -> tuple[Queue | None, SchedulerState]:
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
    found = HostScan(host, node_name(host))
    tracker = HostTracker(found.node)
    for number in range(samples):
        await asyncio.sleep(interval_s if number else 0)
        try:
            reading = await probe(ssh, host, tracker.followed)
        except OSError as error:
            found.error = None if found.samples else str(error)
            break
        found.samples.append(tracker.count(reading, time.time()))
        found.health = reading.health
        found.hostname = reading.processes.hostname if reading.processes else found.hostname
        if reading.gpus is None:
            break  # more samples would only repeat the wait
    return found
