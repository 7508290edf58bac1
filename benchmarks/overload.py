"""Take CPU time away from a loaded bot for a while, and measure how it recovers.

Run it from the repository's root: python -m benchmarks.overload
"""

import argparse
import asyncio
import signal
import time

from benchmarks import measure
from benchmarks.bot_load import loaded_bot
from benchmarks.fleet import POLL_S, node_name

_CYCLE_S = 0.1  # of stopping and continuing the bot
_MAX_RECOVERY_S = 900
_SAMPLED_NODES = 10


async def throttle(process, share, seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(_CYCLE_S * (1 - share))
        process.send_signal(signal.SIGCONT)
        await asyncio.sleep(_CYCLE_S * share)


async def longest_lag_s(bot, nodes):
    """The age of the oldest step that the bot knows, in a sample of the runs."""
    numbers = range(0, nodes, max(1, nodes // _SAMPLED_NODES))
    runs = await asyncio.gather(*(bot.get(f"/v1/runs/{node_name(n)}:4000") for n in numbers))
    return max(time.time() - run["started"] - run["step"] / 2 for run in runs)


async def main(nodes, share, seconds):
    async with loaded_bot(nodes, nats=False) as (bot, slack, _, _):
        await throttle(bot.process, share, seconds)
        released = time.monotonic()
        lag_s = await longest_lag_s(bot, nodes)
        print(f"  after {seconds:.0f} s with {share:.0%} of a core, {lag_s:.0f} s behind")
        while lag_s > 1.2 * POLL_S and time.monotonic() - released < _MAX_RECOVERY_S:
            await asyncio.sleep(5)
            lag_s = await longest_lag_s(bot, nodes)
        print(f"  {time.monotonic() - released:.0f} s later, {lag_s:.0f} s behind")
        print(f"  {len(slack.messages)} messages, although every node is healthy")
        print(f"  at most {measure.peak_rss_mib(bot.process.pid):.0f} MiB; {measure.machine()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=12_500)
    parser.add_argument("--share", type=float, default=0.35, help="of a core, for the bot")
    parser.add_argument("--seconds", type=float, default=180, help="for which it has that share")
    asyncio.run(main(**vars(parser.parse_args())))
