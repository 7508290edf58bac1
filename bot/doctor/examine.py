"""Runs all the checks concurrently, each with its own timeout."""

import asyncio
from collections.abc import AsyncIterator

from bot.config import Config
from bot.doctor import cluster, machine, network, receivers, slack, sources
from bot.doctor.result import Result, ok, problem
from bot.http.heartbeat import heartbeat_address
from bot.http.tls import serving_context
from bot.nats.access import bot_access
from bot.receivers.choose import choose_client
from collectors.common.clock import steady_clock
from collectors.common.settings import ConfigError
from collectors.link.choose import choose_link
from collectors.schedulers.commands import TIMEOUT_S
from collectors.ssh.hosts import expand_hosts

_DEFAULT_TIMEOUT_S = 20.0
_SLACK_TIMEOUT_S = 60.0
_RECEIVER_TIMEOUT_S = 70.0


async def run_checks(config: Config, *, send_test: bool = False) -> list[Result]:
    """Run every check, and return the results in a fixed order.

    Raises `ConfigError` for settings with which the bot or a collector would not start.
    """
    hosts = _check_settings(config)
    # Having no Slack is no problem if the test alert has somewhere else to go.
    tests_slack = send_test and bool(config.slack.bot_token or not config.receivers)
    checks = {  # by name: the check, and its timeout in seconds
        "state": (machine.check_state(config), _DEFAULT_TIMEOUT_S),
        "slack": (slack.check_slack(config, send_test=tests_slack), _SLACK_TIMEOUT_S),
        "driver": (
            machine.check_collecting(config),
            config.collector.driver_timeout + _DEFAULT_TIMEOUT_S,
        ),
        "scheduler": (cluster.check_scheduler(config), 3 * TIMEOUT_S),
        "ssh": (cluster.check_ssh(config, hosts), 2 * config.ssh.timeout + _DEFAULT_TIMEOUT_S),
        "link": (network.check_link(config), _DEFAULT_TIMEOUT_S),
        "nats": (network.check_nats(config), _DEFAULT_TIMEOUT_S),
        "bot": (network.check_bot(config), _DEFAULT_TIMEOUT_S),
        "sources": (sources.check_sources(config), _DEFAULT_TIMEOUT_S),
    }
    pending = [
        _collect_results(name, check, timeout_s) for name, (check, timeout_s) in checks.items()
    ]
    for settings in config.receivers:
        check = receivers.check_receiver(config, settings, send_test=send_test)
        pending.append(_collect_results("receiver", check, _RECEIVER_TIMEOUT_S))
    results = [ok("config", "The settings are valid.")]
    for check_results in await asyncio.gather(*pending):
        results += check_results
    return results


def _check_settings(config: Config) -> list[str]:
    """Validate the settings as start-up does, and return the expanded list of ssh hosts."""
    heartbeat_address(config.server)
    bot_access(config)
    for settings in config.receivers:
        choose_client(settings)
    if config.server.listen:
        serving_context(config.server)
    if config.collector.bot_url:
        choose_link(config.collector, steady_clock())
    try:
        return expand_hosts(config.ssh.hosts)
    except ValueError as error:
        raise ConfigError(f"ssh.hosts: {error}") from None


async def _collect_results(
    name: str, check: AsyncIterator[Result], timeout_s: float
) -> list[Result]:
    """Return one check's results. If the check hangs or raises, a problem ends the list."""
    results: list[Result] = []
    try:
        async with asyncio.timeout(timeout_s):
            async for result in check:
                results.append(result)
    except TimeoutError:
        fix = "Look for a hung file system, server or network, and try again."
        results.append(problem(name, f"The check did not finish within {timeout_s:g}s.", fix))
    except Exception as error:
        # Report only the error's type, because its text could contain a secret.
        text = f"The check failed unexpectedly ({type(error).__name__})."
        results.append(problem(name, text, "Review the settings that this check uses."))
    return results
