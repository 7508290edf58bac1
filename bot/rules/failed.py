"""`failed`: the run crashed or was killed, or printed an error and stopped making progress."""

from dataclasses import replace
from typing import ClassVar

from bot.rules.base import CLEAR, UNKNOWN, EvalContext, Finding, RunRule, Verdict
from bot.state import xids
from bot.state.run import Run
from bot.text import phrases
from bot.text.endings import broken_save
from collectors.common.settings import Duration
from collectors.common.units import MINUTE, format_duration

# For each kind of error: how it is described, and what to try.
_ERROR_KINDS = {
    "cuda_oom": (
        "out of GPU memory",
        "Lower the batch size or sequence length, or use gradient accumulation or checkpointing.",
    ),
    "nccl": (
        "a collective timed out (NCCL)",
        "Usually one rank died or hung first. Look at the other ranks' logs and at the network.",
    ),
    "cuda_error": (
        "a CUDA error",
        "Run it with CUDA_LAUNCH_BLOCKING=1 to find the line. An index out of range is common.",
    ),
    "host_oom": (
        "out of host memory",
        "Ask for more memory, or use fewer data loader workers.",
    ),
    "job_failed": ("a non-zero exit status, or a lost node", "Look at the job's log."),
    "time_limit": (
        "the job's time limit",
        "Resume from its last checkpoint, or ask for more time.",
    ),
    "evicted": (
        "its pod was evicted",
        "Resume from its last checkpoint. `kubectl get events` says more, for an hour.",
    ),
    "start_error": ("its container cannot start", "`kubectl describe pod` says more."),
    "disk_full": (
        "a full disk or quota",
        "Free some space. The checkpoint that it was writing is probably incomplete.",
    ),
}
# For each signal: what it usually means, and what to try.
_SIGNALS = {
    "SIGSEGV": (
        "an invalid memory access in native code",
        "Run it with PYTHONFAULTHANDLER=1 to see where. Mismatched library versions are common.",
    ),
    "SIGBUS": (
        "a mapped file or shared memory that could not be accessed",
        "Check for a full /dev/shm, or a data file that changed while it was in use.",
    ),
    "SIGILL": ("an instruction that this CPU lacks", "Use libraries built for this machine."),
    "SIGFPE": ("an integer division by zero in native code", "Look for an empty batch or tensor."),
    "SIGABRT": ("native code gave up", "The last lines of its log may say why."),
    "SIGKILL": ("sent by a person or a program", "It had no chance to save."),
    "SIGTERM": ("sent by a person or a program", "gpuward did not send it."),
    "SIGQUIT": ("usually Ctrl-\\ in its terminal", "It had no chance to save."),
    "SIGHUP": (
        "its terminal, pane or SSH session was closed",
        "To leave a run going, start it with nohup, or in tmux or screen and then detach.",
    ),
    "SIGPIPE": ("the program that read its output has gone", "Send its output to a file."),
}
_OTHER_ERROR = ("an exception", "Its log has the traceback.")
# A run whose GPUs stay busy has probably caught the error and is evaluating, so it gets this long.
_WAIT_WHILE_BUSY_S = 15 * MINUTE
# A run also gets this multiple of the longest time that it has gone without progress.
_SILENCE_FACTOR = 2.5
# A run that keeps printing after its error gets this many times longer than a silent run.
_PRINTING_FACTOR = 10
# An Xid that came longer than this before a run's error or end is not taken to belong to it.
_XID_BEFORE_S = 5 * MINUTE
_MAX_XIDS = 3
_PROGRESSING = Finding(Verdict.CLEAR, "It is making progress again.")


class Failed(RunRule):
    """Fires when a run ends in failure, or makes no progress for `after` following an error."""

    after: Duration = 60

    # A hang often ends in a timeout error. That is one incident, reported in the stall's thread.
    inhibited_by: ClassVar[tuple[str, ...]] = ("stall", "gpu_fault")
    storm_title: ClassVar[str] = "{} runs have failed"
    can_snooze: ClassVar[bool] = False
    means_halted: ClassVar[bool] = True
    offers_restart: ClassVar[bool] = True
    judges_endings: ClassVar[bool] = True

    def judge(self, run: Run, at: EvalContext) -> Finding:
        if run.ended_at is not None:
            if run.outcome == "failed":
                finding = _breach(run, _exited(run), held_s=0, wait_s=0)
                return replace(finding, audience="direct") if _was_a_trial(run) else finding
            return CLEAR
        if run.waiting_in:
            # A post-mortem debugger opens after a traceback. The run fails only once it exits.
            return Finding(Verdict.CLEAR, f"It is waiting for its owner in {run.waiting_in}.")
        if run.error is None or run.interactive or run.model_server:
            return _PROGRESSING
        activity = run.rhythm
        since_s = activity.watched_s - run.error.at_s
        state = f"It has made no progress in the {format_duration(since_s)} since, but still runs."
        allowed_silence_s = _SILENCE_FACTOR * activity.longest_silence.seconds
        if activity.gpus_inactive and not run.cpu_is_busy:
            since_s = min(since_s, activity.quiet_s)
            # At start-up the traceback may have been only a warning, and the run is loading data.
            wait_s = self.after if activity.started else 2 * self.after
        elif not run.gpus and run.parts[0].from_afar:
            # A file-only run's GPUs cannot be seen, so they cannot confirm that it has stopped.
            wait_s = max(2 * self.after, allowed_silence_s)
        else:
            limit_s = max(_WAIT_WHILE_BUSY_S, allowed_silence_s)
            if activity.advances > 1 and min(since_s, activity.silence_s) >= limit_s:
                return _breach(run, state, held_s=since_s, wait_s=0)
            return UNKNOWN if at.firing else CLEAR
        silent_s = since_s
        if activity.since_output_s is not None:
            silent_s = min(since_s, activity.since_output_s)
        return _breach(run, state, held_s=max(silent_s, since_s / _PRINTING_FACTOR), wait_s=wait_s)


def headline(run: Run) -> str:
    """The title of a message about a run's failure."""
    killed = f": killed by {run.signal}" if run.signal else ""
    return f"{phrases.whose(run)} has failed on {phrases.hosts(run)}{killed}"


def cause(run: Run) -> tuple[str, ...]:
    """Lines that explain a failure: its cause, what to try, and any checkpoint left broken."""
    return *filter(None, _explanation(run)), *_xid_lines(run), *broken_save(run)


def _xid_lines(run: Run) -> list[str]:
    """Explain the Xids that came with the failure. Those that only follow another are left out."""
    failed_s = run.error.at_s if run.error else run.rhythm.watched_s
    codes = [code for code, at_s in run.xids_s.items() if at_s >= failed_s - _XID_BEFORE_S]
    causes = [code for code in codes if xids.look_up(code).need is not xids.Need.NOTHING]
    if not causes and xids.PROGRAM_STOPPED in codes:
        causes = [xids.PROGRAM_STOPPED]
    return [f"Its GPU reported {xids.explain(code)}" for code in causes[:_MAX_XIDS]]


def _explanation(run: Run) -> tuple[str, ...]:
    error = run.error
    if run.signal and not (error and error.kind in _ERROR_KINDS):
        meaning, hint = _SIGNALS.get(run.signal, ("", ""))
        logged = f"Before that, its log said: {error.text}" if error else ""
        logged = "" if error and error.kind == "signal" else logged
        return f"Cause: killed by {run.signal}{f' ({meaning})' if meaning else ''}.", logged, hint
    if error is None:
        return ("No error was seen in its log.",)
    if error.kind in ("exit_status", "signal"):
        return (f"Cause: {error.text}",)
    kind, hint = _ERROR_KINDS.get(error.kind, _OTHER_ERROR)
    return f"Cause: {kind} ({error.kind}).", error.text, hint


def _was_a_trial(run: Run) -> bool:
    """Whether an ended run was a short script on a terminal, as when its owner is debugging."""
    is_brief = (run.ended_at or 0) - run.started < MINUTE
    has_log_file = any(log.startswith("/") for part in run.parts for log in part.logs)
    was_seen_to_exit = run.exit_code is not None or run.signal is not None
    is_training = run.rhythm.has_progressed or run.job
    return is_brief and was_seen_to_exit and not (has_log_file or is_training)


def _exited(run: Run) -> str:
    """A sentence on how a failed run exited, or nothing if its cause has said it all."""
    late = "It had taken its last step." if run.training.reached_total else ""
    if run.signal or (run.error and run.error.kind == "exit_status"):
        return late
    status = "" if run.exit_code is None else f" with status {run.exit_code}"
    return f"It has exited{status}. {late}".strip()


def _breach(run: Run, state: str, *, held_s: float, wait_s: float) -> Finding:
    evidence = (*cause(run), state) if state else cause(run)
    return Finding(Verdict.BREACHED, headline(run), evidence, held_s, wait_s)
