"""Runs a scheduler's commands, and turns their failures into `SchedulerError`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

from collectors.common.units import MIB
from collectors.host.children import CommandResult, OutputTooLargeError, capture_output
from collectors.host.files import printable
from collectors.schedulers.base import RunCommand, SchedulerError

# Slurm's commands give up after 10 s and print why. A longer timeout lets that message through.
TIMEOUT_S = 20.0
# Over 5 kB for each of 100,000 jobs. For one job, squeue prints about 0.5 kB and
# `scontrol show job` about 1.3 kB.
MAX_OUTPUT_BYTES = 512 * MIB
_STATUS_NOT_FOUND = 127


class AskCommand(Protocol):
    """`ask`, with one client's `RunCommand`, variables and timeout filled in."""

    async def __call__(self, *argv: str, harmless: str | None = None) -> str | None: ...


async def local_command(
    argv: Sequence[str], env: Mapping[str, str], timeout: float
) -> CommandResult:
    """Run a command on this machine, in the C locale. This is the local `RunCommand`."""
    variables = {**os.environ, "LC_ALL": "C", **env}
    return await capture_output(
        argv, variables, timeout_s=timeout, max_bytes=MAX_OUTPUT_BYTES, has_paths=True
    )


def with_site(run: RunCommand, path: str | None, env: Mapping[str, str]) -> RunCommand:
    """Wrap `run` so that it searches the folder `path` first and adds the variables `env`."""
    # A shell extends PATH, because the command may run on a host whose PATH is unknown here.
    prefix = ["sh", "-c", 'PATH="$1:$PATH"; shift; exec "$@"', "sh", path] if path else []

    async def run_at_site(
        argv: Sequence[str], command_env: Mapping[str, str], timeout: float
    ) -> CommandResult:
        return await run([*prefix, *argv], {**env, **command_env}, timeout)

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
    """Run a command and return its output. Raises `SchedulerError` if the command fails.

    Returns None if the command fails with a message that contains `harmless`. The variables named
    in `without` are unset for the command.
    """
    prefix = ["env"] if without else []
    for name in without:
        prefix += ["-u", name]
    try:
        result = await run([*prefix, *argv], env, timeout)
    except TimeoutError:
        raise SchedulerError(f"{argv[0]} did not answer within {timeout:g} s") from None
    except OutputTooLargeError as error:
        raise SchedulerError(f"{argv[0]} {error}, so its answer was discarded") from None
    except FileNotFoundError as error:
        result = CommandResult(_STATUS_NOT_FOUND, "", str(error))
    except OSError as error:
        raise SchedulerError(f"{argv[0]} could not be run: {error}") from error
    if result.status == 0:
        return result.output
    message = " ".join((result.errors.strip() or printable(result.output)).split())
    if harmless and harmless in message:
        return None
    if result.status == _STATUS_NOT_FOUND:
        raise SchedulerError(
            f"{argv[0]} was not found ({message[:200]}). "
            "Set collector.scheduler_path to its folder."
        )
    raise SchedulerError(f"{argv[0]} failed with status {result.status}: {message[:300]}")


@contextmanager
def parsing(command: str) -> Iterator[None]:
    """Turn an error in parsing the output of `command` into `SchedulerError`.

    Unreadable output then leaves the jobs unknown, exactly as no answer does.
    """
    try:
        yield
    except (ValueError, OverflowError) as error:
        cause = " ".join(printable(str(error)).split())[:200]
        raise SchedulerError(f"{command} gave an answer that cannot be read: {cause}") from error
