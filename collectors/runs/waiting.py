"""Finds a run that waits for a person, at a prompt or in debugpy."""

import asyncio
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from collectors.host.processes import ProcessId, Stat, read_proc
from collectors.host.stacks import NoStackError, python_stack
from collectors.runs.prompts import prompt_of

# A rank that was not at a prompt is left alone for this long, however short the samples' interval.
_PROMPT_PAUSE_S = 4.0
# The pause between two checks of one rank for debugpy starts short, and doubles up to the limit.
_FIRST_PAUSE_S, _MAX_PAUSE_S = 4.0, 30.0
# Where debugpy holds a thread: at a breakpoint, and until a client attaches.
_DEBUGPY_WAITS = ("do_wait_suspend (pydevd", "block_until_configuration_done (pydevd")


@dataclass
class _DebugpyCheck:
    """Whether debugpy holds one idle rank. Only the rank's stack shows that."""

    due_at: float
    pause_s: float = _FIRST_PAUSE_S
    running: bool = False
    holds: bool = False
    # How many threads the rank had when it was found to be without debugpy. debugpy starts
    # threads, so there is no need to look again until that number changes.
    threads_without: int | None = None

    def refresh(self, rank: Stat, now: float) -> None:
        """Start a check if one is due. It runs in a thread, so a later sample gets its answer."""
        if self.running or now < self.due_at or rank.threads == self.threads_without:
            return
        self.due_at, self.pause_s = now + self.pause_s, min(2 * self.pause_s, _MAX_PAUSE_S)
        self.running = True
        threading.Thread(target=self._check, args=(rank,), daemon=True).start()

    def _check(self, rank: Stat) -> None:
        stack = ""
        try:
            with suppress(NoStackError, OSError):
                if _has_debugpy(rank.id.pid):
                    stack = asyncio.run(python_stack(rank.id.pid))
                else:
                    self.threads_without = rank.threads
        finally:
            self.holds = any(frame in stack for frame in _DEBUGPY_WAITS)
            self.running = False


def _has_debugpy(pid: int) -> bool:
    """Whether the process has loaded debugpy's compiled parts, or was started through debugpy.

    This blocks while a process that is stuck in a driver holds the lock on its memory map.
    """
    return any("debugpy" in (read_proc(pid, name) or "") for name in ("maps", "cmdline"))


@dataclass
class _IdleRank:
    """What is known of a rank since it last worked."""

    debugpy: _DebugpyCheck
    look_at: float  # when next to look for a prompt

    def waiting_in(self, rank: Stat, now: float, *, in_background: bool) -> str | None:
        if now >= self.look_at:
            if prompt := prompt_of(rank.id.pid, in_background=in_background):
                return prompt
            self.look_at = now + _PROMPT_PAUSE_S
            self.debugpy.refresh(rank, now)
        return "debugpy" if self.debugpy.holds else None


class WaitDetector:
    """Says what idle ranks are waiting for a person in. It never pauses a process."""

    def __init__(self) -> None:
        self._now = 0.0
        self._idle: dict[ProcessId, _IdleRank] = {}
        self._idle_before = self._idle

    def begin_sample(self, now: float) -> None:
        """Start a new sample. Call this once before that sample's calls to `waiting_in`."""
        self._now, self._idle_before, self._idle = now, self._idle, {}

    def waiting_in(self, idle_ranks: Sequence[Stat], launcher: Stat | None) -> str | None:
        """Return the name of the prompt or debugger in which one of a run's ranks waits."""
        now = self._now
        for rank in idle_ranks:
            if rank.suspended:
                continue
            # The first check for debugpy waits, so that a short rest between steps starts none.
            idle = self._idle[rank.id] = self._idle_before.get(rank.id) or _IdleRank(
                _DebugpyCheck(due_at=now + _FIRST_PAUSE_S), look_at=now
            )
            in_background = (launcher or rank).in_background
            if name := idle.waiting_in(rank, now, in_background=in_background):
                return name
        return None
