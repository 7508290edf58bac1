"""Turns expected errors into a message on stderr and an exit status."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from bot.text.cards import strip_control_chars
from collectors.common.settings import ConfigError

FAILED, BAD_USAGE = 1, 2  # exit statuses


class UsageError(ConfigError):
    """An error in a command's arguments. Like an error in the settings, it gives exit status 2."""


@contextmanager
def plain_errors(*failures: type[Exception]) -> Iterator[None]:
    """Print an expected error without a traceback, and exit.

    The exit status is 2 for a ConfigError, and 1 for any of the `failures`.
    """
    expected: tuple[type[Exception], ...] = (ConfigError, *failures)
    try:
        yield
    except expected as error:
        for line in strip_control_chars(str(error), lines=True).splitlines():
            print(f"gpuward: {line}", file=sys.stderr)
        raise SystemExit(BAD_USAGE if isinstance(error, ConfigError) else FAILED) from None
