"""Running every check at once, each with a deadline."""

import asyncio
from collections.abc import AsyncIterator

from bot.config import Config
from bot.doctor import cluster, machine, network, slack
from bot.doctor.result import Result, ok, problem
from bot.http.heartbeat import heartbeat_address
from bot.http.tls import serving_context
from bot.nats.access import bot_access
from collectors.clock import steady_clock
from collectors.link.choose import choose_link
from collectors.schedulers.commands import TIMEOUT_S
from collectors.settings import ConfigError
from collectors.ssh.hosts import expand_hosts

_USUAL_S = 20.0
_SLACK_S = 60.0


async def examine(config: Config, *, send_test: bool = False) -> list[Result]:
    """Raises `ConfigError` for settings with which the bot or a collector would not start."""
    hosts = _check_settings(config)
    checks = {
        "state": (machine.check_state(config), _USUAL_S),
        "slack": (slack.check_slack(config, send_test=send_test), _SLACK_S),
        "driver": (machine.check_collecting(config), config.collector.driver_timeout + _USUAL_S),
        "scheduler": (cluster.check_scheduler(config), 3 * TIMEOUT_S),
        "ssh": (cluster.check_ssh(config, hosts), 2 * config.ssh.timeout + _USUAL_S),
        "link": (network.check_link(config), _USUAL_S),
        "nats": (network.check_nats(config), _USUAL_S),
        "bot": (network.check_bot(config), _USUAL_S),
    }
    found = await asyncio.gather(*(_gather(name, *checks[name]) for name in checks))
    return [ok("config", "The settings are valid."), *(each for some in found for each in some)]


def _check_settings(config: Config) -> list[str]:
    """Returns the ssh hosts."""
    heartbeat_address(config.server)
    bot_access(config)
    if config.server.listen:
        serving_context(config.server)
    if config.collector.bot_url:
        choose_link(config.collector, steady_clock())
    try:
        return expand_hosts(config.ssh.hosts)
    except ValueError as error:
        raise ConfigError(f"ssh.hosts: {error}") from None


async def _gather(name: str, check: AsyncIterator[Result], limit_s: float) -> list[Result]:
    """A check that hangs or breaks costs only its own remaining lines."""
    results: list[Result] = []
    try:
        async with asyncio.timeout(limit_s):
            async for result in check:
                results.append(result)
    except TimeoutError:
        mend = "Look for a hung file system, server or network, and try again."
        results.append(problem(name, f"The check did not finish within {limit_s:g}s.", mend))
    except Exception as error:
        # Its text could hold a secret.
        text = f"The check broke ({type(error).__name__})."
        results.append(problem(name, text, "Look over the settings that it concerns."))
    return results
