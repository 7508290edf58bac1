"""Servers on loopback for the receivers' tests, and a clash to tell them of."""

import asyncio
import json
import shutil
import socket
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import pytest
from aiohttp import web

from tests.support.processes import until

SECRET = "whsec_AAECAwQFBgcICQoLDA0ODxAREhMUFRYX"


def needs_program(name):
    return pytest.mark.skipif(not shutil.which(name), reason=f"needs {name}")


def reserved_port():
    """A socket that refuses connections but keeps its port from other tests, and its address."""
    held = socket.socket()
    held.bind(("127.0.0.1", 0))
    return held, f"127.0.0.1:{held.getsockname()[1]}"


@dataclass
class Call:
    path: str
    headers: dict
    body: bytes
    status: int

    @property
    def json(self):
        return json.loads(self.body)


class Endpoint:
    """An HTTP server that records requests. `answer` gives the status for a request's body."""

    def __init__(self):
        self._socket, self.address = reserved_port()
        self.calls = []
        self.url = f"http://{self.address}/s3cret"
        self.answer, self.headers = lambda body: 200, {}
        self.responds = asyncio.Event()
        self.responds.set()
        self._runner = None

    async def start(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket).start()
        return self

    async def stop(self):
        if self._runner:
            await self._runner.cleanup()
        self._socket.close()

    async def _handle(self, request):
        body = await request.read()
        status = self.answer(body)
        self.calls.append(Call(request.raw_path, dict(request.headers), body, status))
        await self.responds.wait()
        return web.Response(status=status, headers=self.headers)

    @property
    def taken(self):
        """The JSON of each request that it has accepted."""
        return [call.json for call in self.calls if call.status == 200 and call.body]

    @property
    def events(self):
        """What a webhook has accepted, as in ["clash alert.fired"]."""
        return [f"{each['data']['rule']} {each['type']}" for each in self.taken]


@pytest.fixture
async def endpoint():
    """Makes an `Endpoint`, which listens unless `down`."""
    made = []

    async def make(*, down=False):
        made.append(Endpoint())
        return made[-1] if down else await made[-1].start()

    yield make
    for each in made:
        await each.stop()


class Alertmanager:
    """A real Alertmanager, which notifies the webhook at `notifies` at once."""

    def __init__(self, children, folder, notifies):
        self._children, self._folder = children, folder
        self._socket, self.address = reserved_port()
        route = {"receiver": "hook", "group_by": ["..."], "group_wait": "0s"}
        receiver = {"name": "hook", "webhook_configs": [{"url": notifies}]}
        settings = {"route": route | {"group_interval": "1s"}, "receivers": [receiver]}
        (folder / "alertmanager.yml").write_text(json.dumps(settings))

    async def start(self):
        options = {
            "config.file": self._folder / "alertmanager.yml",
            "storage.path": self._folder / "alertmanager",
            "web.listen-address": self.address,
            "cluster.listen-address": "",
        }
        command = ["prometheus-alertmanager", *(f"--{k}={v}" for k, v in options.items())]
        log = self._folder / "alertmanager.log"
        self._socket.close()
        self._children.start(command, log=log)

        async def answers():
            return await self.alerts() is not None

        await until(answers, 60, what=log.read_text)
        return self

    async def alerts(self):
        """Its active alerts, or None while it does not answer."""
        with suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", f"http://{self.address}/api/v2/alerts") as response:
                return await response.json()


def clash_events(now, *, shared=True, name="train"):
    """Events in which bo's run is on ana's GPU, or has left it."""
    head = {"time": now, "node": "gpu1"}
    runs = [("r1", "ana", name), ("r2", "bo", "sweep")][: 2 if shared else 1]
    described = [
        head | {"type": "run", "run": run, "user": user, "name": title, "started": 1000 + n}
        for n, (run, user, title) in enumerate(runs)
    ]
    processes = [{"pid": 10 + n, "run": run[0], "mem_mib": 9000} for n, run in enumerate(runs)]
    gpus = [{"index": 0, "util": 90, "processes": processes}]
    return [*described, head | {"type": "gpu", "gpus": gpus}]
