"""Real NATS servers on loopback."""

import asyncio
import json
import re
import shutil
import socket
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import pytest

from tests.support.processes import until

MANUAL = Path(__file__).parents[2] / "docs/nats.md"


def documented_users(*nodes):
    """The manual's own users and permissions. Each password is `secret-` and the user's name."""
    (block,) = re.findall(r"```conf\n(authorization.*?)```", MANUAL.read_text(), re.DOTALL)
    (entry,) = re.findall(r'^    \{ user: "gpu1".*?^    \}\n', block, re.DOTALL | re.MULTILINE)
    entries = "".join(entry.replace("gpu1", node.replace(".", "~")) for node in nodes)
    named = r'user: "([^"]+)", password: "[^"]+"'
    return re.sub(named, r'user: "\1", password: "secret-\1"', block.replace(entry, entries))


class Servers:
    """One real nats-server process, or a cluster of them."""

    def __init__(self, children, folder):
        if not (program := shutil.which("nats-server") or shutil.which("/usr/sbin/nats-server")):
            pytest.skip("needs nats-server")
        self._program, self._children, self._folder = program, children, folder
        self._holders, self.processes = ExitStack(), {}

    async def start(self, count=1, settings="", jetstream=True, limits=""):
        self._ports = {f"n{n}": [self._port() for _ in range(3)] for n in range(count)}
        self.url = ",".join(f"nats://127.0.0.1:{ports[0]}" for ports in self._ports.values())
        routes = json.dumps([f"nats://127.0.0.1:{ports[1]}" for ports in self._ports.values()])
        for name, (clients, peers, monitor) in self._ports.items():
            lines = [
                f"server_name: {name}",
                f'listen: "127.0.0.1:{clients}"',
                f'http: "127.0.0.1:{monitor}"',
            ]
            if jetstream:
                lines.append(f'jetstream {{ store_dir: "{self._folder / name}"\n{limits} }}')
            if count > 1:
                lines.append(
                    f'cluster {{ name: c, listen: "127.0.0.1:{peers}", routes: {routes} }}'
                )
            lines.append(settings)
            (self._folder / f"{name}.conf").write_text("\n".join(lines))
        await asyncio.gather(*map(self.revive, self._ports))
        return self

    async def revive(self, name):
        log = self._folder / f"{name}.log"
        log.write_text("")
        command = [self._program, "-c", self._folder / f"{name}.conf"]
        self.processes[name] = self._children.start(command, log=log)
        await until(lambda: "Server is ready" in log.read_text(), what=log.read_text)

    def kill(self, name):
        self.processes[name].kill()
        self.processes.pop(name).wait()

    async def cut_off(self, name):
        """Restart a server so that it accepts clients but cannot reach the other servers."""
        self.kill(name)
        path = self._folder / f"{name}.conf"
        settings = path.read_text()
        for _, peers, _ in self._ports.values():
            settings = settings.replace(f':{peers}"', f':{self._port()}"')
        path.write_text(settings)
        await self.revive(name)

    async def stream(self):
        """What a live server says of the stream, once there is one."""

        async def probe():
            _, _, port = self._ports[next(iter(self.processes))]
            with suppress(KeyError, IndexError, aiohttp.ClientError):
                url = f"http://127.0.0.1:{port}/jsz?streams=true&config=true"
                async with aiohttp.request("GET", url) as response:
                    found = (await response.json())["account_details"][0]["stream_detail"][0]
                alone = len(self._ports) == 1
                return found if alone or found["cluster"]["leader"] in self.processes else None

        return await until(probe, 60)

    async def holds(self, messages):
        async def probe():
            return (await self.stream())["state"]["last_seq"] >= messages

        await until(probe)

    @asynccontextmanager
    async def client(self, user=None, **options):
        """Connect a plain NATS client, whose `errors` list collects the server's errors."""
        import nats

        async def note(error):
            errors.append(str(error))

        errors, password = [], user and f"secret-{user}"
        servers = self.url.split(",")
        client = await nats.connect(servers, user=user, password=password, error_cb=note, **options)
        client.errors = errors
        try:
            yield client
        finally:
            await client.close()

    def close(self):
        self._holders.close()

    def _port(self):
        # Bound but not listening: others are not given the port, and the server can still take it.
        holder = self._holders.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]
