"""Decides how a part of a run ended, from its exit status and from what its files show."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from collectors.checkpoints.scan import Checkpoint
from collectors.events import Outcome, RunEndedEvent, RunError
from collectors.host.exit_status import CRASH_SIGNALS, ExitStatus
from collectors.logs.reading import Fault, Reading, Stop, StopCause
from collectors.logs.stops import is_side_effect
from collectors.run_files.outcome import ClearedError, last_with_step, outcome_of, took_last_step

_SCHEDULER_FAILURES = {"time_limit": "time_limit", "node_failure": "job_failed"}
_USUAL_SIZE = 0.99  # of an earlier save; names and counters vary in length
_OOM_KILL = RunError(kind="host_oom", text="The kernel's out-of-memory killer ended it.")


@dataclass(frozen=True)
class Evidence:
    """What a run's files and processes showed at its end."""

    reading: Reading
    error: Fault | None = None  # no progress has followed it
    cleared: ClearedError | None = None  # only the last moments' progress has followed it
    stop: Stop | None = None  # the log's request to stop, if that is recent
    message: str | None = None  # the log's last message, if that is recent
    checkpoints: Sequence[Checkpoint] = ()  # those that this run wrote, oldest first
    has_final_metrics: bool = False
    catches_sigterm: bool = False

    @property
    def was_told_to_stop(self) -> bool:
        """Whether the log, or the last checkpoint, shows that it was stopped on request."""
        last = last_with_step(self.checkpoints)
        return bool(self.stop or self.reading.interrupted or (last and last.stopped_early))

    @property
    def last_error(self) -> Fault | None:
        return self.error or (self.cleared.error if self.cleared else None)

    @property
    def own_error(self) -> Fault | None:
        """The last error, unless the end of another process would explain it."""
        error = self.last_error
        return None if error is None or is_side_effect(error.kind, error.text) else error


class Ending(NamedTuple):
    """A part's outcome, with the error that it failed of or whatever cancelled it."""

    outcome: Outcome
    error: RunError | None = None
    stopped_by: StopCause | None = None


def ended_event(
    seen: Evidence,
    status: ExitStatus | None,
    node: str,
    run: str,
    time: float,
    metrics: dict[str, float] | None = None,
) -> RunEndedEvent:
    """Return the event that reports a part's end."""
    if status and status.is_success and status.of_wrapper and seen.error:
        status = None  # a script's status is only that of its last command
    ending = judge(seen, status)
    return RunEndedEvent(
        time=time,
        node=node,
        run=run,
        outcome=ending.outcome,
        error=ending.error,
        metrics=metrics or {},
        exit_code=status.code if status else None,
        signal=status.signal if status else None,
        requeued=ending.stopped_by == "requeued",
        stopped_by=None if ending.stopped_by == "requeued" else ending.stopped_by,
    )


def is_whole(
    checkpoint: Checkpoint,
    others: Sequence[Checkpoint],
    reading: Reading,
    status: ExitStatus | None,
) -> bool:
    """Whether an ended run had written all of a checkpoint that has no marker to show it.

    It had if it exited in good order, or if the checkpoint is as large as the ones before it.
    """
    if status.is_success if status else reading.finished:
        return True
    sizes = [x.size_bytes for x in others if x.complete and x.series == checkpoint.series]
    return bool(sizes) and checkpoint.size_bytes >= _USUAL_SIZE * min(sizes)


def judge(seen: Evidence, status: ExitStatus | None) -> Ending:
    """Return how a part ended. Its status outranks its log, which only adds the cause."""
    if status and status.out_of_memory:
        return Ending("failed", _OOM_KILL)
    if seen.stop and seen.stop.by_scheduler and (ending := _by_scheduler(seen, seen.stop, status)):
        return ending
    if status is None:
        return _from_files(seen)
    if status.is_success:
        return _after_success(seen)
    if status.signal:
        return _after_signal(seen, status, status.signal)
    return _after_failure(seen, status)


def _by_scheduler(seen: Evidence, stop: Stop, status: ExitStatus | None) -> Ending | None:
    """Return the ending that the scheduler's line gives, unless the run was over by itself."""
    if seen.reading.finished and (status.is_success if status else stop.cause == "job_cancelled"):
        return None
    if stop.cause == "job_cancelled":
        # srun cancels the whole step when one of its tasks has failed.
        crashed = status and (status.signal in CRASH_SIGNALS or (status.code and seen.own_error))
        if crashed or (status is None and seen.error and seen.error.kind != "traceback"):
            return None
    if kind := _SCHEDULER_FAILURES.get(stop.cause):
        return Ending("failed", RunError(kind=kind, text=stop.text))
    return _cancelled(stop)


def _from_files(seen: Evidence) -> Ending:
    """Judge a run whose status is unknown."""
    reading, error, cleared = seen.reading, seen.error, seen.cleared
    # An error in a signal's handler is a failure, so the signal must not excuse it.
    handler_failed = seen.stop and seen.stop.cause == "signal" and error and seen.own_error
    if error and (error.uncaught or handler_failed) and seen.own_error:
        return Ending("failed", as_error(error))
    outcome = outcome_of(
        reading, as_error(error), seen.checkpoints, has_final_metrics=seen.has_final_metrics
    )
    if cleared and cleared.error and cleared.error.uncaught and outcome != "cancelled":
        # The last steps came out of a buffer after the traceback.
        return Ending("failed", as_error(cleared.error))
    if cleared and outcome == "unknown":
        reading, error = replace(reading, interrupted=cleared.interrupted), cleared.error
        outcome = outcome_of(reading, as_error(error), seen.checkpoints, has_final_metrics=False)
    if outcome == "cancelled":
        return _cancelled(seen.stop)
    return Ending(outcome, as_error(error) if outcome == "failed" else None)


def _after_success(seen: Evidence) -> Ending:
    reading = seen.reading
    if reading.finished or took_last_step(reading):
        return Ending("finished")
    if seen.was_told_to_stop:
        return _cancelled(seen.stop)
    if (last := last_with_step(seen.checkpoints)) and last.out_of_patience:
        return Ending("finished")
    # A run can save on SIGTERM and exit without a word. Lightning always catches that signal, but
    # it also always reports it.
    stopped_short = bool(reading.total_steps or reading.total_epochs)
    may_be_signalled = seen.catches_sigterm and reading.trainer != "lightning"
    in_doubt = stopped_short and may_be_signalled and not seen.has_final_metrics
    return Ending("unknown" if in_doubt else "finished")


def _after_signal(seen: Evidence, status: ExitStatus, signal: str) -> Ending:
    stop = seen.stop
    if signal == "SIGINT":
        return Ending("cancelled", stopped_by="ctrl_c")
    # A run that does not stop on Ctrl-C is often killed next.
    after_ctrl_c = stop and stop.cause == "ctrl_c" and seen.reading.interrupted
    was_handled = status.code is not None and not status.of_wrapper and seen.was_told_to_stop
    if (after_ctrl_c and signal not in CRASH_SIGNALS) or was_handled:
        return _cancelled(stop)
    # NCCL's watchdog ends its own process with SIGABRT.
    error = seen.error if seen.own_error or signal == "SIGABRT" else None
    return Ending("failed", as_error(error) or RunError(kind="signal", text=f"It got {signal}."))


def _after_failure(seen: Evidence, status: ExitStatus) -> Ending:
    after_ctrl_c = seen.stop and seen.stop.cause == "ctrl_c" and seen.reading.interrupted
    if after_ctrl_c or (seen.was_told_to_stop and not seen.own_error):
        return _cancelled(seen.stop)
    error = seen.last_error
    # An error that progress has followed may have been caught, and the run gave up later.
    if error and (seen.error or error.uncaught or not seen.message):
        return Ending("failed", as_error(error))
    said = f" Its last message: {seen.message}" if seen.message else ""
    text = f"It exited with status {status.code}.{said}"
    return Ending("failed", RunError(kind="exit_status", text=text))


def _cancelled(stop: Stop | None) -> Ending:
    return Ending("cancelled", stopped_by=stop.cause if stop else None)


def as_error(fault: Fault | None) -> RunError | None:
    """Return a log's error as events carry it."""
    return None if fault is None else RunError(kind=fault.kind, text=fault.text)
