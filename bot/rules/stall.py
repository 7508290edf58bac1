"""`stall`: the run lives, but has stopped getting anywhere."""

import re
from dataclasses import dataclass
from typing import ClassVar

from bot.clock import time_of_day
from bot.rules.base import CLEAR, UNKNOWN, Finding, Moment, RunRule, Verdict
from bot.state import phrases
from bot.state.load import GpuUse
from bot.state.run import Run
from collectors.settings import PositiveDuration
from collectors.units import MINUTE, format_duration

# How long GPUs may do no work, before the run's own pauses raise it:
_MID_TRAINING_S = 170.0  # between two steps, where little else takes minutes
_UNSEASONED_S = 5 * MINUTE  # it has not been through an epoch's end or a save yet
_AT_BOUNDARY_S = 8 * MINUTE  # where scoring, uploading and refilling loaders happen
_CPU_BUSY_S = 20 * MINUTE  # it may be compiling, scoring or rolling out
_STARTING_S = 30 * MINUTE
# Working GPUs and a silent log are usually an evaluation or a buffer.
_SILENT_BUT_BUSY_S = 45 * MINUTE
_SILENT_S = 30 * MINUTE  # with no sight of its GPUs
_TIMES_LONGEST_PAUSE = 2.5
_SEASONED_S = 45 * MINUTE
_RECOVERED_S = MINUTE
_FEW_REPORTS = 10  # one epoch's end may bring them all
_TRAINING_WORDS = re.compile(
    r"train|fine.?tun|\b(sft|dpo|grpo|ppo|fit)\b|(\b|_)(epochs|lr|learning.rate)[ =]\d",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _Limit:
    seconds: float
    reason: str


class Stall(RunRule):
    after: PositiveDuration | None = None

    inhibited_by: ClassVar[tuple[str, ...]] = ("failed", "gpu_fault")

    def judge(self, run: Run, at: Moment) -> Finding:
        if run.interactive or run.model_server:
            return CLEAR
        if run.suspended:
            return Finding(Verdict.CLEAR, "The run is suspended.")
        rhythm, fixed_s = run.rhythm, run.stall_after_s or self.after
        quiet, silence = (
            limit and _raised(limit, rhythm.taught_s) for limit in _limits(run, fixed_s)
        )
        if silence and rhythm.silence_s >= silence.seconds:
            return _stalled(run, rhythm.silence_s, silence, at.now)
        if quiet and rhythm.resting and rhythm.quiet_s >= quiet.seconds:
            return _stalled(run, rhythm.quiet_s, quiet, at.now)
        if not at.firing:
            return CLEAR
        # A flicker of GPU load is no recovery, and neither is a limit that has grown.
        recovered_s = min(_RECOVERED_S, fixed_s or _RECOVERED_S)
        if rhythm.has_progressed and max(rhythm.silence_s, rhythm.quiet_s) < recovered_s:
            return Finding(Verdict.CLEAR, "It is making progress again.")
        if rhythm.busy_s >= recovered_s and not (fixed_s and rhythm.has_progressed):
            return Finding(Verdict.CLEAR, "Its GPUs are working again.")
        return UNKNOWN


def _limits(run: Run, fixed_s: float | None) -> tuple[_Limit | None, _Limit | None]:
    """How long it may go without GPU work, and without progress. None: for ever."""
    rhythm = run.rhythm
    if not rhythm.started:
        return _start_up_limit(run, fixed_s), None
    if fixed_s:
        fixed = _Limit(fixed_s, "as set for it" if run.stall_after_s else "as configured")
        return fixed, fixed if rhythm.has_progressed else None
    if _only_holds_memory(run):
        return None, None
    return _raised(_quiet_limit(run), rhythm.longest_quiet.seconds), _silence_limit(run)


def _only_holds_memory(run: Run) -> bool:
    """Idle, with no sign of being a training: it may be an app that waits for its user."""
    rhythm = run.rhythm
    trains = rhythm.has_progressed or rhythm.saving or rhythm.sustained
    if rhythm.load != "idle" or trains or run.training.step is not None:
        return False
    return not _TRAINING_WORDS.search(run.command)


def _silence_limit(run: Run) -> _Limit | None:
    rhythm, training = run.rhythm, run.training
    if training.logs_progress:
        reports = rhythm.advances > 1 or rhythm.load is None
    else:
        reports = training.save_times.regular
    if not reports:
        return None
    seconds = _SILENT_S if rhythm.load is None else _SILENT_BUT_BUSY_S
    # Until it is seen to report within an epoch, it may be silent for a whole one.
    epoch_s = (training.epoch_s or 0) * (rhythm.advances <= _FEW_REPORTS)
    usual = _Limit(seconds, "which allows for an evaluation")
    return _raised(usual, max(rhythm.longest_silence.seconds, epoch_s))


def _start_up_limit(run: Run, fixed_s: float | None) -> _Limit | None:
    rhythm = run.rhythm
    if _only_holds_memory(run):
        return None
    printing = rhythm.since_output_s is not None and rhythm.since_output_s < _UNSEASONED_S
    seconds = _STARTING_S * (2 if printing or run.cpu_is_busy else 1)
    return _Limit(max(seconds, fixed_s or 0), "as it is still starting up")


def _quiet_limit(run: Run) -> _Limit:
    rhythm = run.rhythm
    if run.cpu_is_busy:
        return _Limit(_CPU_BUSY_S, "as its CPUs are busy")
    if run.training.reached_total:
        return _Limit(_CPU_BUSY_S, "as it has taken its last step")
    if rhythm.pause_at_boundary:
        return _Limit(_AT_BOUNDARY_S, "as it follows an epoch, an evaluation or a save")
    if rhythm.saving and not rhythm.cycles:
        return _Limit(_AT_BOUNDARY_S, "as this is its first save")
    if not rhythm.cycles and rhythm.watched_s < _SEASONED_S:
        # What came before its first step, such as a rollout, may come before the next ones.
        like_start_up_s = 2 * rhythm.start_up_s * (not rhythm.longest_quiet.seconds)
        seconds = min(max(_UNSEASONED_S, like_start_up_s), _CPU_BUSY_S)
        return _Limit(seconds, "as its rhythm is not known yet")
    return _Limit(_MID_TRAINING_S, "as it has never paused for long")


def _raised(limit: _Limit, longest_s: float) -> _Limit:
    if _TIMES_LONGEST_PAUSE * longest_s <= limit.seconds:
        return limit
    reason = f"as its longest pause so far was {format_duration(longest_s)}"
    return _Limit(_TIMES_LONGEST_PAUSE * longest_s, reason)


def _stalled(run: Run, for_s: float, limit: _Limit, now: float) -> Finding:
    missing = "progress" if run.rhythm.has_progressed else "GPU work"
    evidence = [
        f"No {missing} for {format_duration(for_s)}, since {time_of_day(now - for_s)}. "
        f"Its limit is {format_duration(limit.seconds)}, {limit.reason}.",
        _pattern(run),
    ]
    if run.rhythm.saving and (save := run.training.unfinished_save):
        evidence.append(f"It hung while saving: {save.path} has stopped growing.")
    headline = f"{phrases.whose(run)} has stalled on {phrases.hosts(run)}"
    return Finding(Verdict.BREACHED, headline, tuple(evidence))


def _pattern(run: Run) -> str:
    uses = list(run.gpus.values())
    match run.rhythm.load:
        case "idle":
            return "Its GPUs are idle: it may be waiting for data, a lock or the file system."
        case "spin":
            return f"Its GPUs show 100% {_power(uses)}: the mark of a hung collective."
        case "barrier":
            idle = [use for use in uses if use.load == "idle"]
            return f"Suspect {_suspects(run, idle)}: idle while the other GPUs spin, waiting."
        case "work" if run.own_work:
            return "Its GPUs are still busy: it may be in an endless loop or a hung collective."
    if not run.gpus:
        return "Its GPUs are not in sight, so this goes by its files alone."
    return "The load on its GPUs is unknown, or mixed with another run's."


def _power(uses: list[GpuUse]) -> str:
    now_w = sum(use.power_w or 0 for use in uses) / len(uses)
    usual_w = sum(use.usual_power_w for use in uses) / len(uses)
    usually = f", against its usual {usual_w:.0f} W" if all(use.has_norm for use in uses) else ""
    return f"at a flat {now_w:.0f} W{usually}"


def _suspects(run: Run, idle: list[GpuUse]) -> str:
    numbers = [str(r.number) for use in idle for r in run.ranks_on(use) if r.number is not None]
    return phrases.gpus(idle) + (f" (rank {phrases.listed(numbers)})" if numbers else "")
