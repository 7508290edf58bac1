"""`gpuward serve` under a simulated cluster: its CPU and memory, and how soon Slack hears.

Run it from the repository's root: python -m benchmarks.bot_load
"""

import argparse
import asyncio
import random
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks import measure
from benchmarks.fleet import AGE_S, GPUS, POLL_S, node_name, store_mature_runs
from tests.standins.slack.server import SlackStandIn
from tests.support.lab import free_address
from tests.support.nats import Servers
from tests.support.processes import Children, until
from tests.support.serve import Served, slack_settings

_BETWEEN_ALERTS_S = 1.1  # Slack takes one post a second in a channel


@asynccontextmanager
async def loaded_bot(nodes, nats):
    with tempfile.TemporaryDirectory() as folder, Children() as children:
        async with SlackStandIn() as slack:
            address, began = free_address(), time.time() - AGE_S
            url = f"http://{address}"
            settings = {"server.listen": address, "server.token": "secret"}
            settings |= {"collector.enabled": False, "alerts.storm_size": 10**6}
            if nats:
                servers = Servers(children, Path(folder))
                url = (await servers.start(settings='authorization { token: "secret" }')).url
                settings |= {"server.nats_url": url, "server.nats_token": "secret"}
            bot = Served(children, Path(folder), slack_settings(slack) | settings)
            store_mature_runs(bot.state_dir, nodes, began)
            await bot.start()
            await slack.connected()
            arguments = [url, "secret", nodes, began]
            fleet = children.start(
                [sys.executable, "-m", "benchmarks.fleet", *arguments],
                stdin=subprocess.PIPE,
                log=Path(folder) / "fleet.log",
                bufsize=0,
            )
            await asyncio.sleep(POLL_S + 5)
            yield bot, slack, fleet
            await check_that_it_kept_up(bot, nodes, began)
            asked = time.monotonic()
            bot.process.terminate()
            await until(lambda bot=bot: bot.process.poll() is not None)
            print(f"  SIGTERM to exit {bot.process.returncode}: {time.monotonic() - asked:.1f} s")


async def check_that_it_kept_up(bot, nodes, began):
    oldest_step = 2 * (time.time() - began - 2 * POLL_S)
    current = [run for run in await bot.get("/v1/runs") if run["step"] >= oldest_step]
    if len(current) != nodes:
        sys.exit(f"Only {len(current)} of {nodes} runs are up to date.\n{bot.output}")


async def core_share(bot, nodes, seconds):
    pid, began = bot.process.pid, time.monotonic()
    before_s = measure.cpu_s(pid)
    await asyncio.sleep(seconds)
    share = (measure.cpu_s(pid) - before_s) / (time.monotonic() - began)
    peak_mib = measure.peak_rss_mib(pid)
    print(
        f"{nodes:,} nodes: {share:.1%} of a core ({measure.verdict(share <= 0.3)}), "
        f"{share * POLL_S / (nodes * GPUS) * 1e6:.0f} µs a GPU a poll, "
        f"at most {peak_mib:.0f} MiB ({measure.verdict(peak_mib <= 400)}); {measure.machine()}"
    )
    return share


async def command_s(slack, delay_s):
    await asyncio.sleep(delay_s)
    reply = await slack.command("/gpus")
    return (await reply.wait("GPUs free", 30)).arrived - reply.sent


async def alert_s(slack, fleet, number):
    """From before the node sends its fault."""
    await asyncio.sleep(number * _BETWEEN_ALERTS_S)
    breached = time.time()
    fleet.stdin.write(b"%d\n" % number)
    return (await slack.wait_for(f"GPU fault on {node_name(number)}", 30)).arrived - breached


def report(what, seconds, limit_s):
    middle, worst = (measure.percentile(seconds, share) for share in (0.5, 0.99))
    print(
        f"  {what}, {len(seconds)} times: median {middle * 1000:.0f} ms, 99th percentile "
        f"{worst * 1000:.0f} ms ({measure.verdict(worst <= limit_s)}), "
        f"longest {max(seconds) * 1000:.0f} ms; {measure.machine()}"
    )


async def main(nodes, seconds, alerts, nats):
    async with loaded_bot(nodes // 10, nats) as (bot, _, _):
        small = await core_share(bot, nodes // 10, seconds) / (nodes // 10)
    async with loaded_bot(nodes, nats) as (bot, slack, fleet):
        ratio = await core_share(bot, nodes, seconds) / nodes / small
        print(f"  a GPU costs {ratio:.2f} times as much ({measure.verdict(ratio <= 1.3)})")
        # At random moments, so that they meet the bot's pauses as people's commands would.
        delays = [random.uniform(0, alerts * _BETWEEN_ALERTS_S) for _ in range(2 * alerts)]
        commands = asyncio.gather(*(command_s(slack, delay_s) for delay_s in delays))
        posts = asyncio.gather(*(alert_s(slack, fleet, number) for number in range(alerts)))
        report("/gpus", await commands, 0.25)
        report("breach to message", await posts, 1.0)
        print(f"  at most {measure.peak_rss_mib(bot.process.pid):.0f} MiB by now")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2048)
    parser.add_argument("--seconds", type=float, default=60, help="for which CPU time is read")
    parser.add_argument("--alerts", type=int, default=100, help="and twice as many commands")
    parser.add_argument("--nats", action="store_true", help="through a nats-server")
    asyncio.run(main(**vars(parser.parse_args())))
