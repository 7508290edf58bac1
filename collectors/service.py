"""Running as a long-lived process: its log, and how it is told to stop."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from collectors.clock import report_steps

T = TypeVar("T")

_EXIT_S = 4.5


def run_until_signalled(
    main: Callable[[asyncio.Event], Awaitable[T]],
    new_loop: Callable[[], asyncio.AbstractEventLoop] | None = None,
) -> T:
    """Run `main` with an event that Ctrl-C, SIGTERM or a closed terminal sets."""
    logging.basicConfig(level=logging.INFO, format="[%(asctime)s] %(message)s", datefmt="%H:%M:%S")
    # These log each retry with a traceback. We say once what is wrong.
    for library in ("apscheduler.scheduler", "slack_bolt", "slack_sdk"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    logging.getLogger("apscheduler").setLevel(logging.ERROR)
    logging.getLogger("apscheduler.executors.default").addFilter(_is_no_cancellation)

    async def supervised() -> T:
        stop = asyncio.Event()

        def on_signal() -> None:
            stop.set()
            _exit_within(_EXIT_S)

        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        for number in (signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (not under_nohup)):
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
        watching = asyncio.create_task(report_steps())
        try:
            return await main(stop)
        finally:
            watching.cancel()

    with asyncio.Runner(loop_factory=new_loop) as runner:
        return runner.run(supervised())


@contextmanager
def first_error() -> Iterator[None]:
    """A task group wraps what was raised in it, and callers catch the error itself."""
    try:
        yield
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """APScheduler logs a poll that was cut short by our stopping as though it had failed."""
    return not (record.exc_info and record.exc_info[0] is asyncio.CancelledError)


def _exit_within(seconds: float) -> None:
    """Python waits at exit for a name lookup, which can hang for minutes."""
    timer = threading.Timer(seconds, os._exit, [0])
    timer.daemon = True
    timer.start()
