"""Measure `gpuward serve` under a simulated cluster: CPU, memory and the delay to Slack.

Run it from the repository's root: python -m benchmarks.bot_load
For 100,000 GPUs, add --nodes 12500.
"""

import argparse
import asyncio
import random
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp

from benchmarks import measure
from benchmarks.fleet import AGE_S, GPUS, POLL_S, node_name, store_mature_runs
from tests.standins.slack.server import SlackStandIn
from tests.support.lab import free_address
from tests.support.nats import Servers
from tests.support.processes import Children, until
from tests.support.serve import Served, slack_settings

_BETWEEN_ALERTS_S = 1.1  # Slack takes one post a second in a channel
_SMALL_NODES = 2048  # a larger cluster has the targets of 100,000 GPUs
_SPARE_FILES = 200
_COMMANDS = ("free", "runs", "users", "alerts", "me", node_name(0))
_ROUTES = ("/healthz", "/metrics", "/v1/runs", "/v1/gpus")


@asynccontextmanager
async def loaded_bot(nodes, nats, wide=0, jobs=False):
    with tempfile.TemporaryDirectory() as folder, Children() as children:
        async with SlackStandIn() as slack:
            address, began = free_address(), time.time() - AGE_S
            url = f"http://{address}"
            settings = {"server.listen": address, "server.token": "secret"}
            settings |= {"collector.enabled": False, "alerts.storm_size": 10**6}
            settings |= {"server.gpu_metrics": True, "server.admin_token": "admin-secret"}
            if nats:
                servers = Servers(children, Path(folder))
                url = (await servers.start(settings='authorization { token: "secret" }')).url
                settings |= {"server.nats_url": url, "server.nats_token": "secret"}
            bot = Served(children, Path(folder), slack_settings(slack) | settings)
            store_mature_runs(bot.state_dir, nodes - wide, began)
            asked = time.monotonic()
            await bot.start()
            print(f"{nodes:,} nodes, started in {time.monotonic() - asked:.1f} s")
            await slack.connected()
            arguments = [url, "secret", nodes, began, wide, int(jobs)]
            fleet = children.start(
                [sys.executable, "-m", "benchmarks.fleet", *arguments],
                stdin=subprocess.PIPE,
                log=Path(folder) / "fleet.log",
                bufsize=0,
            )
            await asyncio.sleep(POLL_S + 5 + nodes / 1000)  # until every node has connected
            runs = nodes - max(0, wide - 1)
            await check_that_it_kept_up(bot, runs, began)
            yield bot, slack, fleet, address
            await check_that_it_kept_up(bot, runs, began)
            asked = time.monotonic()
            bot.process.terminate()
            await until(lambda bot=bot: bot.process.poll() is not None)
            print(f"  SIGTERM to exit {bot.process.returncode}: {time.monotonic() - asked:.1f} s")


async def check_that_it_kept_up(bot, runs, began):
    oldest_step = 2 * (time.time() - began - 2 * POLL_S)
    current = [run for run in await bot.get("/v1/runs") if run["step"] >= oldest_step]
    if len(current) != runs:
        problem = f"Only {len(current)} of {runs} runs are up to date. Are two cores free?"
        sys.exit(f"{problem} ({measure.machine()})\n{bot.output}")


async def core_share(bot, fleet, nodes, seconds, nats):
    pid, began = bot.process.pid, time.monotonic()
    before_s, fleet_before_s = measure.cpu_s(pid), measure.cpu_s(fleet.pid)
    await asyncio.sleep(seconds)
    seconds = time.monotonic() - began
    share = (measure.cpu_s(pid) - before_s) / seconds
    target = 0.8 if nodes > _SMALL_NODES else 0.25 if nats else 0.3
    print(
        f"  {share:.1%} of a core ({measure.verdict(share <= target)}), "
        f"{share * POLL_S / (nodes * GPUS) * 1e6:.0f} µs a GPU a poll; the simulated nodes took "
        f"{(measure.cpu_s(fleet.pid) - fleet_before_s) / seconds:.0%}; {measure.machine()}"
    )
    report_memory(bot, nodes)
    return share


def report_memory(bot, nodes):
    peak_mib = measure.peak_rss_mib(bot.process.pid)
    held = peak_mib <= (1024 if nodes > _SMALL_NODES else 400)
    print(f"  at most {peak_mib:.0f} MiB by now ({measure.verdict(held)})")


async def time_lists(slack, address):
    """Time each list and route once, and the longest wait of a trivial request meanwhile."""
    admin = {"Authorization": "Bearer admin-secret"}
    async with aiohttp.ClientSession(f"http://{address}", headers=admin) as session:

        async def get_s(route):
            began = time.monotonic()
            async with session.get(route) as response:
                async for _ in response.content.iter_any():
                    pass
            return time.monotonic() - began

        for words in _COMMANDS:
            reply = await slack.command(f"/gpus {words}")
            took_s = (await reply.wait("", 30)).arrived - reply.sent
            print(f"  /gpus {words}: {took_s * 1000:.0f} ms")
        for route in _ROUTES:
            request, waits_s = asyncio.create_task(get_s(route)), []
            while not request.done():
                waits_s.append(await get_s("/v1/cancels/none"))
            print(
                f"  GET {route}: {request.result() * 1000:.0f} ms; "
                f"another request waited at most {max(waits_s) * 1000:.0f} ms"
            )


async def command_s(slack, delay_s):
    await asyncio.sleep(delay_s)
    reply = await slack.command("/gpus")
    return (await reply.wait("GPUs free", 30)).arrived - reply.sent


async def alert_s(slack, fleet, number):
    """From before the node sends its fault."""
    await asyncio.sleep(number * _BETWEEN_ALERTS_S)
    breached = time.time()
    fleet.stdin.write(b"%d\n" % number)
    try:
        return (await slack.wait_for(f"GPU fault on {node_name(number)}", 30)).arrived - breached
    except TimeoutError:
        return time.time() - breached  # it takes at least this long


def report(what, seconds, limit_s):
    median, p99 = (measure.percentile(seconds, share) for share in (0.5, 0.99))
    print(
        f"  {what}, {len(seconds)} times: median {median * 1000:.0f} ms, 99th percentile "
        f"{p99 * 1000:.0f} ms ({measure.verdict(p99 <= limit_s)}), "
        f"longest {max(seconds) * 1000:.0f} ms; {measure.machine()}"
    )


async def main(nodes, seconds, alerts, nats, wide, jobs, alone):
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if max_files < nodes + _SPARE_FILES:
        sys.exit(f"Each node takes a socket. Raise `ulimit -Hn` to {nodes + _SPARE_FILES}.")
    if not alone:
        async with loaded_bot(nodes // 10, nats) as (bot, _, fleet, _):
            small = await core_share(bot, fleet, nodes // 10, seconds, nats) / (nodes // 10)
    async with loaded_bot(nodes, nats, wide, jobs) as (bot, slack, fleet, address):
        share = await core_share(bot, fleet, nodes, seconds, nats)
        if not alone:
            ratio = share / nodes / small
            print(f"  a GPU costs {ratio:.2f} times as much ({measure.verdict(ratio <= 1.3)})")
        # At random moments, so that they meet the bot's pauses as people's commands would.
        delays = [random.uniform(0, alerts * _BETWEEN_ALERTS_S) for _ in range(2 * alerts)]
        commands = asyncio.gather(*(command_s(slack, delay_s) for delay_s in delays))
        posts = asyncio.gather(*(alert_s(slack, fleet, number) for number in range(alerts)))
        report("/gpus", await commands, 0.25)
        report("breach to message", await posts, 1.0)
        await time_lists(slack, address)
        report_memory(bot, nodes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2048)
    parser.add_argument("--seconds", type=float, default=60, help="for which CPU time is read")
    parser.add_argument("--alerts", type=int, default=100, help="and twice as many commands")
    parser.add_argument("--nats", action="store_true", help="through a nats-server")
    parser.add_argument("--wide", type=int, default=0, help="this many nodes share one run")
    parser.add_argument("--jobs", action="store_true", help="a scheduler lists every run as a job")
    parser.add_argument("--alone", action="store_true", help="skip the cluster a tenth as large")
    asyncio.run(main(**vars(parser.parse_args())))
