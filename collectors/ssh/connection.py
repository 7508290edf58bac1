"""Running scripts on other hosts through the system's `ssh`, so that its configuration applies."""

import asyncio
import math
import os
import re
import shlex
import shutil
import signal
import tempfile
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Self

from collectors.config import SshSettings
from collectors.host.children import start_group
from collectors.schedulers.base import Finished, RunCommand

_MOST_OUTPUT_BYTES = 32 * 1024 * 1024
_IDLE_CONNECTION_S = 90  # how long one outlives us, if we are killed
# A jump host's sshd drops connections once ten are logging in (MaxStartups).
_LOGINS_AT_ONCE, _LOGIN_S = 6, 1.0
_NOT_FOUND, _SSH_FAILED = 127, 255
_LAST_WORDS_S = 0.5
_LOCAL_TIMEOUT_S = 5.0
_SHORT_PLAIN_PATH = re.compile(r"[\w/.-]{1,50}", re.ASCII)  # a socket's path has about 100 bytes
_NO_PROMPTS_OR_EXTRAS = (
    *("-T", "-x", "-o", "BatchMode=yes"),
    *("-o", "ClearAllForwardings=yes", "-o", "PermitLocalCommand=no"),
)
_NO_REMOTE_COMMAND = ("-o", "RemoteCommand=none")


class SshError(OSError):
    """The script did not run to its end. The message is ssh's reason, on one line."""


class Ssh:
    """Keeps one connection to each host while it is entered."""

    def __init__(self, settings: SshSettings) -> None:
        self.timeout_s = settings.timeout
        self._options = tuple(settings.options)
        self._fixed: tuple[str, ...] = _NO_PROMPTS_OR_EXTRAS
        self._calls = asyncio.Semaphore(settings.parallel)
        # Dead hosts are slow to fail, and must leave room for the others.
        self._retries = asyncio.Semaphore(max(1, settings.parallel // 2))
        self._logins = asyncio.Semaphore(_LOGINS_AT_ONCE)
        self._failing: set[str] = set()
        self._folder: Path | None = None
        self._socket_names: dict[str, str] = {}

    async def __aenter__(self) -> Self:
        with suppress(OSError):  # each call reports a missing ssh
            # Before OpenSSH 7.6 the option is unknown, and an error.
            if (await _ssh([*_NO_REMOTE_COMMAND, "-V"], b"", _LOCAL_TIMEOUT_S)).status == 0:
                self._fixed += _NO_REMOTE_COMMAND
        return self

    async def __aexit__(self, *_: object) -> None:
        async def close(socket: Path) -> None:
            arguments = ["-F", os.devnull, "-S", str(socket), "-O", "exit", "unused"]
            async with self._calls:
                with suppress(OSError):
                    await _ssh(arguments, b"", _LOCAL_TIMEOUT_S)

        if self._folder:
            try:
                await asyncio.gather(*map(close, self._folder.glob("*")))
            finally:
                shutil.rmtree(self._folder, ignore_errors=True)

    def command_on(self, host: str) -> RunCommand:
        async def run(argv: Sequence[str], env: Mapping[str, str], timeout_s: float) -> Finished:
            command = shlex.join(
                ["env", "LC_ALL=C", *(f"{name}={env[name]}" for name in env), *argv]
            )
            # Hanging up does not end it there, and frozen commands would pile up.
            limit = f"timeout -s KILL {math.ceil(timeout_s) + 1}"
            script = f'limit=; command -v timeout >/dev/null && limit="{limit}"\n$limit {command}'
            finished = await self.run(host, script, timeout_s)
            if finished.status == _NOT_FOUND:  # as when a local command cannot be started
                raise FileNotFoundError(f"on {host}: {_last_line(finished.errors)}")
            return finished

        return run

    async def run(self, host: str, script: str, timeout_s: float | None = None) -> Finished:
        """Run a script for `sh`. Raises TimeoutError or SshError.

        It travels as input, so the login shell, which may be csh or fish, never parses it.
        """
        timeout_s, mark = timeout_s or self.timeout_s, uuid.uuid4().hex
        framed = (
            f"printf {mark}; printf {mark} >&2; (\n{script}\n) </dev/null; "
            f"printf '{mark}%s{mark}' $?; printf {mark} >&2; exit\n"
        )
        async with self._turn(host):
            self._failing.add(host)
            arguments = self._arguments(host, timeout_s)
            finished = await _ssh(arguments, os.fsencode(framed), timeout_s)
        # Banners and the login shell's own output lie outside the marks.
        output, errors = finished.output.split(mark), finished.errors.split(mark)
        if len(output) != 4 or not output[2].isdecimal():
            raise SshError(_reason(host, finished, mark))
        self._failing.discard(host)
        return Finished(int(output[2]), output[1], errors[1] if len(errors) > 1 else "")

    @asynccontextmanager
    async def _turn(self, host: str) -> AsyncIterator[None]:
        async with AsyncExitStack() as held:
            if host in self._failing:
                await held.enter_async_context(self._retries)
            await held.enter_async_context(self._calls)
            if not self._socket(host).exists():
                await self._logins.acquire()
                login = AsyncExitStack()
                login.callback(self._logins.release)
                await held.enter_async_context(login)
                held.callback(asyncio.create_task(_close_after(login, _LOGIN_S)).cancel)
            yield

    def _socket(self, host: str) -> Path:
        if self._folder is None or not self._folder.exists():  # old temporary files get swept
            usual = tempfile.gettempdir()
            parent = usual if _SHORT_PLAIN_PATH.fullmatch(usual) else "/tmp"
            self._folder = Path(tempfile.mkdtemp(prefix="gpuward-ssh-", dir=parent))
        return self._folder / self._socket_names.setdefault(host, str(len(self._socket_names)))

    def _arguments(self, host: str, timeout_s: float) -> list[str]:
        """An option's first value counts, so the site's come after those that must hold."""
        patience_s = max(1, round(timeout_s / 2))
        return [
            *self._fixed,
            *("-o", "ControlMaster=auto", "-o", f"ControlPath={self._socket(host)}"),
            *("-o", f"ControlPersist={_IDLE_CONNECTION_S}"),
            *self._options,
            *("-o", f"ConnectTimeout={patience_s}", "-o", f"ServerAliveInterval={patience_s}"),
            *("-o", "Compression=yes", "-o", "ForwardAgent=no"),
            *("--", host, "exec /bin/sh -s"),
        ]


async def _close_after(stack: AsyncExitStack, seconds: float) -> None:
    await asyncio.sleep(seconds)
    await stack.aclose()


class _Capture(asyncio.SubprocessProtocol):
    """Unlike `communicate`, it is bounded, and does not wait for pipes that a proxy inherited."""

    def __init__(self) -> None:
        self.streams = {1: bytearray(), 2: bytearray()}
        self.overflowed = False
        self.over, self.drained = asyncio.Event(), asyncio.Event()
        self._open = {1, 2}

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if len(self.streams[fd]) + len(data) <= _MOST_OUTPUT_BYTES:
            self.streams[fd] += data
        else:
            self.overflowed = True
            self.over.set()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._open.discard(fd)
        if not self._open:
            self.drained.set()

    def process_exited(self) -> None:
        self.over.set()


async def _ssh(arguments: Sequence[str], given: bytes, timeout_s: float) -> Finished:
    # BatchMode does not reach a jump host's ssh. With no terminal or askpass, it cannot ask.
    env = {name: value for name, value in os.environ.items() if name != "DISPLAY"}
    env["SSH_ASKPASS_REQUIRE"] = "never"
    try:
        argv = ["ssh", *arguments]
        transport, capture = await start_group(_Capture, argv, env, asyncio.subprocess.PIPE)
    except FileNotFoundError:
        raise SshError("there is no ssh on PATH; install the OpenSSH client") from None
    try:
        stdin = transport.get_pipe_transport(0)
        assert isinstance(stdin, asyncio.WriteTransport)
        stdin.write(given)
        stdin.write_eof()
        try:
            await asyncio.wait_for(capture.over.wait(), timeout_s)
        except TimeoutError:
            raise TimeoutError(f"no answer within {timeout_s:g}s") from None
        with suppress(TimeoutError):
            await asyncio.wait_for(capture.drained.wait(), _LAST_WORDS_S)
        if capture.overflowed:
            raise SshError(f"it printed more than {_MOST_OUTPUT_BYTES >> 20} MiB")
        output, errors = (each.decode(errors="replace") for each in capture.streams.values())
        return Finished(transport.get_returncode() or 0, output, errors)
    finally:
        try:
            if transport.get_returncode() is None:
                with suppress(ProcessLookupError, TimeoutError):
                    os.killpg(transport.get_pid(), signal.SIGKILL)  # with its jump host's ssh
                    capture.over.clear()
                    await asyncio.wait_for(capture.over.wait(), _LAST_WORDS_S)
        finally:
            transport.close()


def _reason(host: str, finished: Finished, mark: str) -> str:
    said = _last_line(finished.errors.replace(mark, ""))
    if finished.status != _SSH_FAILED:
        said = _last_line(finished.output.partition(mark)[0]) or said
        return f"its shell ended early, with status {finished.status}: {said or 'no message'}"
    if "UNKNOWN port 65535" in said:
        # While connections are shared, ssh discards what a proxy says.
        return f"its jump host did not get through; `ssh {host}` shows why"
    if "Host key verification failed" in said:
        fault = "has changed" if "IDENTIFICATION HAS CHANGED" in finished.errors else "is unknown"
        return f"{said} Its key {fault}; check it with `ssh {host}`"
    return said or "the connection was lost"


def _last_line(text: str) -> str:
    line = text.strip().rpartition("\n")[2]
    return "".join(filter(str.isprintable, line[:300]))
