"""`failed`: the run printed an error and then exited, or sat there."""

from typing import ClassVar

from bot.rules.base import CLEAR, UNKNOWN, Finding, Moment, RunRule, Verdict
from bot.state import phrases
from bot.state.run import Run
from collectors.settings import Duration
from collectors.units import MINUTE, format_duration

_KINDS = {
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
    "disk_full": (
        "a full disk or quota",
        "Free some space. The checkpoint that it was writing is probably incomplete.",
    ),
}
_OTHER = ("an exception", "Its log has the traceback.")
# With its GPUs busy it has probably caught the error, and is evaluating.
_WHILE_BUSY_S = 15 * MINUTE
_TIMES_LONGEST_SILENCE = 2.5
_TIMES_LONGER_IF_PRINTING = 10


class Failed(RunRule):
    after: Duration = 60

    # A hang that ends in a timeout is one story, told in the stall's thread.
    inhibited_by: ClassVar[tuple[str, ...]] = ("stall", "gpu_fault")
    judges_endings: ClassVar[bool] = True

    def judge(self, run: Run, at: Moment) -> Finding:
        if run.ended_at is not None:
            return _failed(run, "It has exited.", 0, 0) if run.outcome == "failed" else CLEAR
        if run.error is None or run.interactive or run.model_server:
            return Finding(Verdict.CLEAR, "It is making progress again.")
        rhythm = run.rhythm
        since_s = rhythm.watched_s - run.error.at_s
        state = f"It has made no progress in the {format_duration(since_s)} since, but still runs."
        usual_s = _TIMES_LONGEST_SILENCE * rhythm.longest_silence.seconds
        silent_s = min(since_s, _or(rhythm.since_output_s, since_s))
        # At start-up, or unseen, it may be loading data after a traceback that was only a warning.
        if rhythm.resting and not run.cpu_is_busy:
            since_s, wait_s = (
                min(since_s, rhythm.quiet_s),
                self.after * (1 if rhythm.started else 2),
            )
        elif not run.gpus and run.parts[0].from_afar:
            wait_s = max(2 * self.after, usual_s)
        elif rhythm.advances > 1 and min(since_s, rhythm.silence_s) >= max(_WHILE_BUSY_S, usual_s):
            return _failed(run, state, since_s, 0)
        else:
            return UNKNOWN if at.firing else CLEAR
        return _failed(
            run, state, max(min(silent_s, since_s), since_s / _TIMES_LONGER_IF_PRINTING), wait_s
        )


def _or(seconds: float | None, otherwise: float) -> float:
    return otherwise if seconds is None else seconds


def cause(run: Run) -> tuple[str, ...]:
    """The kind of its error, the error itself, and a hint."""
    if run.error is None:
        return ("No error was seen in its log.",)
    kind, hint = _KINDS.get(run.error.kind, _OTHER)
    return f"Cause: {kind} ({run.error.kind}).", run.error.text, hint


def _failed(run: Run, state: str, held_s: float, wait_s: float) -> Finding:
    headline = f"{phrases.whose(run)} has failed on {phrases.hosts(run)}"
    return Finding(Verdict.BREACHED, headline, (*cause(run), state), held_s, wait_s)
