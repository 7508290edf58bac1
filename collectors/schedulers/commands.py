"""Running a scheduler's commands."""

import asyncio
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import cast

from collectors.host.children import start_group
from collectors.schedulers.base import Finished, RunCommand, SchedulerError

# Longer than the 10 s after which Slurm's own commands give up and say why.
TIMEOUT_S = 20.0
_REAP_S = 1.0


class _Capture(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.streams = {1: bytearray(), 2: bytearray()}
        self.done = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        self.streams[fd] += cast(bytes, data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.done.set()


async def local_command(argv: Sequence[str], env: Mapping[str, str], timeout: float) -> Finished:
    """A `RunCommand` for this machine."""
    variables = {**os.environ, "LC_ALL": "C", **env}
    transport, capture = await start_group(_Capture, argv, variables, asyncio.subprocess.DEVNULL)
    try:
        await asyncio.wait_for(capture.done.wait(), timeout)
    finally:
        if not capture.done.is_set():
            # The whole group: sites wrap these commands in scripts.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(transport.get_pid(), signal.SIGKILL)
        try:
            with suppress(TimeoutError):  # a process stuck on a file server outlives SIGKILL
                await asyncio.wait_for(capture.done.wait(), _REAP_S)
        finally:
            transport.close()
    output, errors = (capture.streams[fd].decode(errors="replace") for fd in (1, 2))
    return Finished(transport.get_returncode() or 0, output, errors)


def with_site(run: RunCommand, path: str | None, env: Mapping[str, str]) -> RunCommand:
    """`run`, looking for commands in `path` first, and with the site's variables."""
    # A shell extends PATH, because it may be another host's.
    prefix = ["sh", "-c", 'PATH="$1:$PATH"; shift; exec "$@"', "sh", path] if path else []

    async def run_at_site(argv: Sequence[str], own: Mapping[str, str], timeout: float) -> Finished:
        return await run([*prefix, *argv], {**env, **own}, timeout)

    return run_at_site


async def ask(
    run: RunCommand,
    argv: Sequence[str],
    env: Mapping[str, str],
    timeout: float,
    *,
    without: Sequence[str] = (),
    harmless: str | None = None,
) -> str | None:
    """The command's output; None if it fails with the `harmless` words. `without` is unset."""
    prefix = ["env", *(word for name in without for word in ("-u", name))] if without else []
    try:
        finished = await run([*prefix, *argv], env, timeout)
    except TimeoutError:
        raise SchedulerError(f"{argv[0]} did not answer within {timeout:g} s") from None
    except FileNotFoundError as error:
        finished = Finished(127, "", str(error))
    except OSError as error:
        raise SchedulerError(f"{argv[0]} could not be run: {error}") from error
    if finished.status == 0:
        return finished.output
    said = " ".join((finished.errors.strip() or finished.output).split())
    if harmless and harmless in said:
        return None
    if finished.status == 127:
        raise SchedulerError(
            f"{argv[0]} was not found ({said[:200]}). Set collector.scheduler_path to its folder."
        )
    raise SchedulerError(f"{argv[0]} failed with status {finished.status}: {said[:300]}")


@contextmanager
def reading(command: str) -> Iterator[None]:
    """Output that cannot be understood leaves the jobs unknown, as silence does."""
    try:
        yield
    except (ValueError, OverflowError) as error:
        cause = " ".join(str(error).split())[:200]
        raise SchedulerError(f"{command} gave an answer that cannot be read: {cause}") from error
