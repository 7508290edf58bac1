"""Turning errors into a line and an exit status."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from bot.cards import harmless
from collectors.settings import ConfigError

FAILED, BAD_USAGE = 1, 2


class UsageError(ConfigError):
    """An argument names something that cannot be used."""


@contextmanager
def plain_errors(*failures: type[Exception]) -> Iterator[None]:
    """Wrong settings exit 2, and `failures` exit 1, without a traceback."""
    expected: tuple[type[Exception], ...] = (ConfigError, *failures)
    try:
        yield
    except expected as error:
        for line in harmless(str(error), lines=True).splitlines():
            print(f"gpuward: {line}", file=sys.stderr)
        raise SystemExit(BAD_USAGE if isinstance(error, ConfigError) else FAILED) from None
