"""Fixtures for running `doctor`, and servers that play a heartbeat monitor and a proxy."""

import asyncio
import shutil
import subprocess
from contextlib import suppress

import pytest
from aiohttp import web
from yarl import URL

from bot.config import Config
from bot.doctor.examine import run_checks


@pytest.fixture
def configure(tmp_path):
    """Build a Config from dotted keys. By default it has no collector and no scheduler."""

    def make(*groups):
        sections = {
            "server": {"state_dir": tmp_path / "state"},
            "collector": {"enabled": False, "scheduler": "none", "node": "gpu1"},
        }
        for group in groups:
            for key, value in group.items():
                section, _, name = key.partition(".")
                sections.setdefault(section, {})[name] = value
        return Config(**sections)

    return make


class Report(list):
    """The results of one `doctor` run."""

    def of(self, check):
        """The results of one check, each as `status: text fix`."""
        return [f"{r.status}: {r.text} {r.mend}".strip() for r in self if r.check == check]

    @property
    def problems(self):
        return [result.check for result in self if result.status == "problem"]


@pytest.fixture
def doctor(configure):
    async def run(*groups, send_test=False):
        report = Report(await run_checks(configure(*groups), send_test=send_test))
        assert all(result.mend for result in report if result.status == "problem")
        return report

    return run


@pytest.fixture
def certificate(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
        f"-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout {key} -out {cert}"
    )
    subprocess.run(command.split(), check=True, capture_output=True)
    return cert, key


class Monitor:
    """The outside service that a heartbeat calls."""

    def __init__(self):
        self.calls, self.status = 0, 200
        app = web.Application()
        app.router.add_get("/ping/s3cret", self._ping)
        self.runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)

    async def listen(self, tls=None):
        await web.TCPSite(self.runner, "127.0.0.1", 0, ssl_context=tls).start()
        return (
            f"{'https' if tls else 'http'}://127.0.0.1:{self.runner.addresses[-1][1]}/ping/s3cret"
        )

    async def _ping(self, _):
        self.calls += 1
        return web.Response(status=self.status)


@pytest.fixture
async def monitor():
    monitor = Monitor()
    await monitor.runner.setup()
    yield monitor
    await monitor.runner.cleanup()


class Proxy:
    """A forward proxy, for this machine only. It tunnels with CONNECT, and relays plain HTTP."""

    def __init__(self):
        self.seen, self.credentials, self.writers = [], set(), []

    def saw(self, text):
        return any(text in request for request in self.seen)

    async def serve(self, reader, writer):
        self.writers.append(writer)
        with suppress(OSError, asyncio.IncompleteReadError):
            first, *headers = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            method, target, version = first.split()
            url = URL(f"//{target}" if method == "CONNECT" else target)
            assert url.host == "127.0.0.1"
            self.seen.append(f"{method} {target}")
            self.credentials |= {h.split()[-1] for h in headers if h.startswith("Proxy-Auth")}
            far_reader, far_writer = await asyncio.open_connection(url.host, url.port)
            self.writers.append(far_writer)
            if method == "CONNECT":
                writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            else:
                if not any(header.startswith("Upgrade") for header in headers):
                    headers.append("Connection: close")  # so that each request is seen
                lines = [f"{method} {url.raw_path_qs} {version}", *headers, "", ""]
                far_writer.write("\r\n".join(lines).encode())
            await asyncio.gather(_pump(reader, far_writer), _pump(far_reader, writer))


async def _pump(reader, writer):
    with suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
    writer.close()


@pytest.fixture
async def proxy():
    proxy = Proxy()
    server = await asyncio.start_server(proxy.serve, "127.0.0.1", 0)
    proxy.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    yield proxy
    server.close()
    for writer in proxy.writers:
        writer.close()
