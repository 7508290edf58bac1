"""Helpers that run the installed `gpuward` as a process."""

import asyncio
import getpass
import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import aiohttp

from bot.http.sockets import short_name
from tests.support.processes import until

BIN = Path(sys.executable).parent
STANDINS = Path(__file__).parents[1] / "standins"
ME = getpass.getuser()


def write_config(path, settings):
    """Write a TOML file from `settings`, which maps dotted keys to values."""

    def toml(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f'"{key}" = {toml(each)}' for key, each in value.items()) + "}"
        return json.dumps(value, default=str)

    path.write_text("".join(f"{key} = {toml(value)}\n" for key, value in settings.items()))
    return path


def slack_settings(slack):
    """U1 owns whatever the tests start, U2 is another user, and U3 is an admin."""
    return {
        "slack.bot_token": slack.bot_token,
        "slack.app_token": slack.app_token,
        "slack.api_url": slack.api_url,
        "slack.users": {ME: "U1", "nobody": "U2"},
        "slack.admins": ["U3"],
    }


async def gpuward(*arguments, stdin="", program="gpuward", **options):
    """Run one command to its end."""
    command = [BIN / program, *map(str, arguments)]
    return await asyncio.to_thread(
        subprocess.run, command, input=stdin, capture_output=True, text=True, timeout=100, **options
    )


class Served:
    """A `gpuward serve` process, with its own configuration, state folder and log."""

    def __init__(self, children, folder, settings=None, env=None):
        self._children, self._env = children, env
        self.state_dir, self.log = folder / "state", folder / "serve.log"
        defaults = {
            "server.state_dir": self.state_dir,
            "collector.node": "gpu1",
            "collector.interval": 0.25,
        }
        self.config = write_config(folder / "gpuward.toml", defaults | (settings or {}))

    async def start(self, *options, program=("gpuward",)):
        command = [BIN / program[0], *program[1:], "serve", "--config", self.config, *options]
        self.process = self._children.start(
            command, log=self.log, env=self._env, stdin=subprocess.PIPE
        )
        await until(lambda: self.get("/healthz"), 60, what=lambda: self.output)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def output(self):
        return self.log.read_text()

    def type(self, line):
        self.process.stdin.write(f"{line}\n".encode())
        self.process.stdin.flush()

    async def prints(self, text, timeout=30):
        await until(lambda: text in self.output, timeout, what=lambda: f"{text!r}: {self.output}")

    async def cli(self, *arguments, **options):
        return await gpuward(*arguments, "--config", self.config, **options)

    async def get(self, path):
        """GET a path over the bot's Unix socket. Returns None while the bot is not listening."""
        with (
            suppress(OSError, aiohttp.ClientError),
            short_name(self.state_dir / "bot.sock") as name,
        ):
            async with aiohttp.ClientSession(connector=aiohttp.UnixConnector(name)) as session:
                return await (await session.get(f"http://bot{path}")).json()

    async def run_where(self, condition=lambda run: run["step"], timeout=90):
        """The first live run that meets the condition; by default, that has taken a step."""
        seen = []

        async def probe():
            seen[:] = await self.get("/v1/runs") or []
            return next(filter(condition, seen), None)

        return await until(probe, timeout, what=lambda: f"{seen}\n{self.output}")
