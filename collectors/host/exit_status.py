"""Defines how a process ended, and sorts signals by what they say of the cause."""

import os
import signal
from dataclasses import dataclass

# The kernel sends these to a process for a fault in its own code.
CRASH_SIGNALS = frozenset({"SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE"})
# People, launchers and schedulers send these to stop a process.
STOP_SIGNALS = frozenset({"SIGTERM", "SIGKILL", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"})


@dataclass(frozen=True)
class ExitStatus:
    """How a process ended. It has both a code and a signal if its code stands for that signal."""

    code: int | None = None
    signal: str | None = None  # such as SIGSEGV
    out_of_memory: bool = False  # the signal came from the kernel's OOM killer
    of_wrapper: bool = False  # it is the status of a shell or the like, which ran the real program

    @classmethod
    def from_wait_status(cls, status: int) -> "ExitStatus":
        """Decode a status as `wait` returns it."""
        if os.WIFSIGNALED(status):
            return cls(signal=signal_name(os.WTERMSIG(status)))
        return cls(code=os.WEXITSTATUS(status))

    @property
    def is_success(self) -> bool:
        return self.code == 0


def signal_name(number: int) -> str:
    """Return a name such as SIGSEGV, or `signal 40` for a signal that has none."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
