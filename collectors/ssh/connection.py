"""Runs scripts on other hosts through the system's `ssh`, so that its configuration applies."""

import asyncio
import math
import os
import re
import shlex
import shutil
import tempfile
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Self

from collectors.config import SshSettings
from collectors.host.children import CommandResult, OutputTooLargeError, capture_output
from collectors.schedulers import commands as scheduler_commands
from collectors.schedulers.base import RunCommand

_MAX_OUTPUT_BYTES = 32 * 1024 * 1024
# How long an idle shared connection stays open. This also ends it if gpuward is killed.
_CONTROL_PERSIST_S = 90
# A jump host's sshd drops connections once ten are logging in (MaxStartups).
_MAX_CONCURRENT_LOGINS = 6
# The end of a login cannot be observed, so a login is assumed to take this long.
_LOGIN_S = 1.0
_STATUS_NOT_FOUND = 127
_STATUS_SSH_FAILED = 255
# A jump host's ssh inherits the pipes and may keep them open, so they are read only briefly
# after ssh exits.
_DRAIN_S = 0.5
_LOCAL_TIMEOUT_S = 5.0  # for ssh calls that do not use the network
# A Unix socket's path is limited to about 100 bytes, and ssh interprets `%` and spaces in it.
_SHORT_PLAIN_PATH = re.compile(r"[\w/.-]{1,50}", re.ASCII)
_NO_PROMPTS_OR_EXTRAS = (
    "-T",
    "-x",
    "-o", "BatchMode=yes",
    "-o", "ClearAllForwardings=yes",
    "-o", "PermitLocalCommand=no",
)  # fmt: skip
_NO_REMOTE_COMMAND = ("-o", "RemoteCommand=none")


class SshError(OSError):
    """A script did not run to its end over ssh. The message gives the reason on one line."""


class Ssh:
    """An ssh client that shares one connection (ControlMaster) among all calls to each host.

    Use it in `async with`, which closes the connections on exit.
    """

    def __init__(self, settings: SshSettings) -> None:
        self.timeout_s = settings.timeout
        self._user_options = tuple(settings.options)
        self._fixed_options: tuple[str, ...] = _NO_PROMPTS_OR_EXTRAS
        self._call_slots = asyncio.Semaphore(settings.parallel)
        # Dead hosts are slow to fail, so hosts whose last call failed get only half the slots.
        self._retry_slots = asyncio.Semaphore(max(1, settings.parallel // 2))
        self._login_slots = asyncio.Semaphore(_MAX_CONCURRENT_LOGINS)
        self._failing_hosts: set[str] = set()
        self._socket_folder: Path | None = None
        self._socket_names: dict[str, str] = {}

    async def __aenter__(self) -> Self:
        with suppress(OSError):  # if ssh is missing, every later call reports that
            # Before OpenSSH 7.6 RemoteCommand is an unknown option, which makes ssh fail.
            if (await _run_ssh([*_NO_REMOTE_COMMAND, "-V"], b"", _LOCAL_TIMEOUT_S)).status == 0:
                self._fixed_options += _NO_REMOTE_COMMAND
        return self

    async def __aexit__(self, *_: object) -> None:
        async def close(socket: Path) -> None:
            arguments = ["-F", os.devnull, "-S", str(socket), "-O", "exit", "unused"]
            async with self._call_slots:
                with suppress(OSError):
                    await _run_ssh(arguments, b"", _LOCAL_TIMEOUT_S)

        if self._socket_folder:
            try:
                await asyncio.gather(*map(close, self._socket_folder.glob("*")))
            finally:
                shutil.rmtree(self._socket_folder, ignore_errors=True)

    def command_on(self, host: str) -> RunCommand:
        """Return a `RunCommand` that runs scheduler commands on `host`."""

        async def run(
            argv: Sequence[str], env: Mapping[str, str], timeout_s: float
        ) -> CommandResult:
            command = shlex.join(
                ["env", "LC_ALL=C", *(f"{name}={env[name]}" for name in env), *argv]
            )
            # Killing the local ssh does not end the remote command, so without a remote
            # timeout hung commands would pile up on the host.
            limit = f"timeout -s KILL {math.ceil(timeout_s) + 1}"
            script = f'limit=; command -v timeout >/dev/null && limit="{limit}"\n$limit {command}'
            max_bytes = scheduler_commands.MAX_OUTPUT_BYTES
            result = await self.run(host, script, timeout_s, max_bytes=max_bytes)
            if result.status == _STATUS_NOT_FOUND:  # raise what a local command would
                raise FileNotFoundError(f"on {host}: {_last_line(result.errors)}")
            return result

        return run

    async def run(
        self,
        host: str,
        script: str,
        timeout_s: float | None = None,
        *,
        max_bytes: int = _MAX_OUTPUT_BYTES,
    ) -> CommandResult:
        """Run a `sh` script on `host`, and return the script's own status and output.

        Raises TimeoutError or SshError. The script is sent on standard input, so the login shell,
        which may be csh or fish, never parses it.
        """
        timeout_s = timeout_s or self.timeout_s
        marker = uuid.uuid4().hex
        framed = (
            f"printf {marker}; printf {marker} >&2; (\n{script}\n) </dev/null; "
            f"printf '{marker}%s{marker}' $?; printf {marker} >&2; exit\n"
        )
        async with self._call_slot(host):
            self._failing_hosts.add(host)  # until this call succeeds
            arguments = self._arguments(host, timeout_s)
            result = await _run_ssh(arguments, os.fsencode(framed), timeout_s, max_bytes)
        # The markers split stdout into: banners and login output, the script's output, its
        # status, and logout output. They split stderr likewise, without the status.
        output, errors = result.output.split(marker), result.errors.split(marker)
        if len(output) != 4 or not output[2].isdecimal():
            raise SshError(_failure_reason(host, result, marker))
        self._failing_hosts.discard(host)
        return CommandResult(int(output[2]), output[1], errors[1] if len(errors) > 1 else "")

    @asynccontextmanager
    async def _call_slot(self, host: str) -> AsyncIterator[None]:
        """Wait until the limits on calls, retries and logins allow a call to `host`."""
        async with AsyncExitStack() as slots:
            if host in self._failing_hosts:
                await slots.enter_async_context(self._retry_slots)
            await slots.enter_async_context(self._call_slots)
            if not self._socket(host).exists():
                await self._login_slots.acquire()
                # The login slot is released once: after _LOGIN_S, or when the call ends.
                login = AsyncExitStack()
                login.callback(self._login_slots.release)
                await slots.enter_async_context(login)
                slots.callback(asyncio.create_task(_close_after(login, _LOGIN_S)).cancel)
            yield

    def _socket(self, host: str) -> Path:
        """Return the path of the host's control socket, which exists once it is connected."""
        # A cleaner such as systemd-tmpfiles may have deleted the folder.
        if self._socket_folder is None or not self._socket_folder.exists():
            default = tempfile.gettempdir()
            parent = default if _SHORT_PLAIN_PATH.fullmatch(default) else "/tmp"
            self._socket_folder = Path(tempfile.mkdtemp(prefix="gpuward-ssh-", dir=parent))
        return self._socket_folder / self._socket_names.setdefault(
            host, str(len(self._socket_names))
        )

    def _arguments(self, host: str, timeout_s: float) -> list[str]:
        """Build ssh's arguments.

        ssh uses the first value given for an option. Mandatory options therefore come before
        `ssh.options`, and defaults come after.
        """
        connect_timeout_s = max(1, round(timeout_s / 2))
        return [
            *self._fixed_options,
            "-o", "ControlMaster=auto",
            "-o", f"ControlPath={self._socket(host)}",
            "-o", f"ControlPersist={_CONTROL_PERSIST_S}",
            *self._user_options,
            "-o", f"ConnectTimeout={connect_timeout_s}",
            "-o", f"ServerAliveInterval={connect_timeout_s}",
            "-o", "Compression=yes",
            "-o", "ForwardAgent=no",
            "--", host, "exec /bin/sh -s",
        ]  # fmt: skip


async def _close_after(stack: AsyncExitStack, seconds: float) -> None:
    await asyncio.sleep(seconds)
    await stack.aclose()


async def _run_ssh(
    arguments: Sequence[str], stdin: bytes, timeout_s: float, max_bytes: int = _MAX_OUTPUT_BYTES
) -> CommandResult:
    # BatchMode is not passed on to a jump host's ssh. That ssh has no terminal, so disabling
    # askpass leaves it no way to prompt for a password.
    env = {name: value for name, value in os.environ.items() if name != "DISPLAY"}
    env["SSH_ASKPASS_REQUIRE"] = "never"
    try:
        return await capture_output(
            ["ssh", *arguments],
            env,
            timeout_s=timeout_s,
            max_bytes=max_bytes,
            stdin=stdin,
            drain_s=_DRAIN_S,
        )
    except FileNotFoundError:
        raise SshError("there is no ssh on PATH; install the OpenSSH client") from None
    except TimeoutError:
        raise TimeoutError(f"no answer within {timeout_s:g}s") from None
    except OutputTooLargeError as error:
        raise SshError(f"the remote command {error}") from None


def _failure_reason(host: str, result: CommandResult, marker: str) -> str:
    """Explain on one line why a script did not run to its end."""
    message = _last_line(result.errors.replace(marker, ""))
    if result.status != _STATUS_SSH_FAILED:
        message = _last_line(result.output.partition(marker)[0]) or message
        return f"its shell ended early, with status {result.status}: {message or 'no message'}"
    if "UNKNOWN port 65535" in message:
        # While connections are shared, ssh discards the jump host's own error message.
        return f"its jump host did not get through; `ssh {host}` shows why"
    if "Host key verification failed" in message:
        key_state = "has changed" if "IDENTIFICATION HAS CHANGED" in result.errors else "is unknown"
        return f"{message} Its key {key_state}; check it with `ssh {host}`"
    return message or "the connection was lost"


def _last_line(text: str) -> str:
    line = text.strip().rpartition("\n")[2]
    return "".join(filter(str.isprintable, line[:300]))
