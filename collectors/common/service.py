"""Runs a long-lived process: sets up its logging, and stops it on a signal."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from collectors.common.clock import log_clock_steps

T = TypeVar("T")

_SHUTDOWN_TIMEOUT_S = 4.5  # the time allowed for a clean shutdown after a signal


def run_until_signalled(
    main: Callable[[asyncio.Event], Awaitable[T]],
    new_loop: Callable[[], asyncio.AbstractEventLoop] | None = None,
    extra_shutdown_s: Callable[[], float] = lambda: 0.0,
) -> T:
    """Run `main` in a new event loop and return its result.

    `main` receives an event that Ctrl-C, SIGTERM or SIGHUP sets, and should then return. If the
    process is still alive a few seconds after the signal, it exits with status 0.
    `extra_shutdown_s` is called at the signal, and returns how much longer it may take.
    """
    logging.basicConfig(level=logging.INFO, format="[%(asctime)s] %(message)s", datefmt="%H:%M:%S")
    # These libraries log every retry, with a traceback. gpuward logs each problem once instead.
    for library in ("slack_bolt", "slack_sdk"):
        logging.getLogger(library).setLevel(logging.CRITICAL)

    async def supervised() -> T:
        stop = asyncio.Event()

        def on_signal() -> None:
            stop.set()
            _exit_within(_SHUTDOWN_TIMEOUT_S + extra_shutdown_s())

        stop_signals = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup sets it to be ignored
            stop_signals.append(signal.SIGHUP)
        for number in stop_signals:
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
        clock_monitor = asyncio.create_task(log_clock_steps())
        try:
            return await main(stop)
        finally:
            clock_monitor.cancel()

    with asyncio.Runner(loop_factory=new_loop) as runner:
        return runner.run(supervised())


@contextmanager
def first_error() -> Iterator[None]:
    """Re-raise the first error of a task group on its own, so that a plain `except` catches it."""
    try:
        yield
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def _exit_within(seconds: float) -> None:
    """Force the process to exit after this many seconds.

    At exit Python waits for any DNS lookup in progress, which can hang for minutes.
    """
    timer = threading.Timer(seconds, os._exit, [0])
    timer.daemon = True
    timer.start()
