"""`stall`: the run's processes are alive, but it has stopped making progress.

There are three limits. The wait limit is how long the run's GPUs may spin in a collective, and the
quiet limit how long they may otherwise do no work. A sign of life restarts both. The silence limit
is how long it may report no progress, whatever its GPUs do. All grow with its own past pauses.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from bot.clock import time_of_day
from bot.rules.base import CLEAR, UNKNOWN, EvalContext, Finding, RunRule, Verdict
from bot.rules.load_evidence import describe_load
from bot.state.run import Run
from bot.text import phrases
from collectors.common.settings import PositiveDuration
from collectors.common.units import MINUTE, format_duration

# Wait limits, by how many of the run's GPUs spin:
_ALL_SPIN_S = 80.0  # twice the longest that a recorded healthy run has shown
_JOINING_S = 3 * MINUTE  # the rest are idle, and it has not taken a step or used its GPUs yet
_FIRST_BARRIER_S = 4 * MINUTE  # the rest are idle, and it has not been through an epoch or a save
_MOST_SPIN_S = 12 * MINUTE  # the rest work. PyTorch gives up on a collective after 10 by default
# Quiet limits, by what the run is doing:
_MID_TRAINING_S = 170.0  # between two steps, where little else takes minutes
_NEW_RUN_S = 5 * MINUTE  # it has not been through an epoch's end or a save yet
_AT_BOUNDARY_S = 8 * MINUTE  # after an epoch or an evaluation, when runs score and refill loaders
_CPU_BUSY_S = 20 * MINUTE  # it may be compiling, scoring or generating rollouts
_ROLLOUT_S = 40 * MINUTE  # it often rests, or its helpers are busy; rollouts have taken 26 minutes
_STARTING_S = 30 * MINUTE  # it has not taken a step or used its GPUs yet
# Silence limits:
_SILENT_BUT_BUSY_S = 45 * MINUTE  # busy GPUs and a silent log usually mean evaluation or buffering
_SILENT_S = 30 * MINUTE  # its GPUs cannot be seen
# Each limit is at least this multiple of the run's longest pause so far.
_PAUSE_FACTOR = 2.5
_NO_LONGER_NEW_S = 45 * MINUTE  # after this much watched time, `_NEW_RUN_S` stops applying
_RECOVERED_S = MINUTE  # how long a run must work again before its alert resolves
_FIRST_SIGNS_S = 20.0  # a pause, a wait or a late step of this length may be the start of a stall
# A run may print this many progress lines at once at an epoch's end, and nothing in between.
_FEW_REPORTS = 10
# A command line with one of these words is a training, such as `python finetune.py --lr 1e-4`.
_TRAINING_WORDS = re.compile(
    r"train|fine.?tun|\b(sft|dpo|grpo|ppo|fit)\b|(\b|_)(epochs|lr|learning.rate)[ =]\d",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _Limit:
    """A time limit, and the clause with which an alert explains it."""

    seconds: float
    reason: str


class Stall(RunRule):
    """Fires when a run passes a limit. `after` replaces the learnt limits with a fixed one."""

    after: PositiveDuration | None = None

    inhibited_by: ClassVar[tuple[str, ...]] = ("failed", "gpu_fault")
    storm_title: ClassVar[str] = "{} runs have stalled"
    has_chart: ClassVar[bool] = True
    compares_ranks: ClassVar[bool] = True
    means_halted: ClassVar[bool] = True
    offers_restart: ClassVar[bool] = True
    asks_feedback: ClassVar[bool] = True

    def judge(self, run: Run, at: EvalContext) -> Finding:
        if run.interactive or run.model_server:
            return CLEAR
        if run.suspended:
            return Finding(Verdict.CLEAR, "The run is suspended.")
        if run.waiting_in:
            return Finding(Verdict.CLEAR, f"It is waiting for its owner in {run.waiting_in}.")
        activity, fixed_s = run.rhythm, run.stall_after_s or self.after
        if passed := _passed_limit(run, fixed_s):
            return _stalled(run, *passed, at.now)
        if not at.firing:
            return CLEAR
        # Being within the limits is not a recovery: a limit may have grown, or the load flickered.
        recovered_s = min(_RECOVERED_S, fixed_s or _RECOVERED_S)
        if activity.has_progressed and max(activity.silence_s, activity.quiet_s) < recovered_s:
            return Finding(Verdict.CLEAR, "It is making progress again.")
        working = activity.busy_s >= recovered_s and not activity.wait
        if working and not (fixed_s and activity.has_progressed):
            return Finding(Verdict.CLEAR, "Its GPUs are working again.")
        return UNKNOWN

    def stalled_for_s(self, run: Run) -> float:
        """How long ago the run's stall began, or 0 if the run is within its limits."""
        fixed_s = run.stall_after_s or self.after
        if _is_within_all_limits(run, fixed_s):
            return 0.0
        if run.interactive or run.model_server or run.suspended or run.waiting_in:
            return 0.0
        passed = _passed_limit(run, fixed_s)
        return passed[0] if passed else 0.0

    def shows_signs(self, run: Run) -> bool:
        activity = run.rhythm
        late_s = activity.silence_s - 2 * activity.usual_gap_s if activity.has_progressed else 0.0
        if max(late_s, activity.quiet_s, activity.most_wait.seconds) < _FIRST_SIGNS_S:
            return False
        if run.interactive or run.model_server or run.suspended or run.waiting_in:
            return False
        return any(_timers(run, run.stall_after_s or self.after))

    def accept_as_normal(self, run: Run) -> str:
        activity = run.rhythm
        paused_s = max(activity.quiet_s, activity.most_wait.seconds)
        if activity.has_progressed:
            paused_s = max(paused_s, activity.silence_s)
        activity.taught_s = max(activity.taught_s, paused_s)
        return f"Pauses of {format_duration(paused_s)} are now allowed for, with a margin."


def _is_within_all_limits(run: Run, fixed_s: float | None) -> bool:
    """Whether no timer has reached the shortest limit. This is the usual case, and is quick."""
    activity, shortest_s = run.rhythm, fixed_s or _ALL_SPIN_S
    return (
        activity.silence_s < shortest_s
        and activity.quiet_s < shortest_s
        and activity.most_wait.seconds < shortest_s
    )


def _passed_limit(run: Run, fixed_s: float | None) -> tuple[float, _Limit] | None:
    """If the run has passed a limit, return how long its stall has lasted, and that limit."""
    if _is_within_all_limits(run, fixed_s):
        return None
    for elapsed_s, usual_limit in _timers(run, fixed_s):
        limit = _allow_for(usual_limit, run.rhythm.taught_s)
        if elapsed_s >= limit.seconds:
            # The limit may have counted from a later sign of life.
            return max(elapsed_s, run.rhythm.quiet_s), limit
    return None


def _timers(run: Run, fixed_s: float | None) -> Iterator[tuple[float, _Limit]]:
    """Yield each limit that applies to the run now, with the time that counts towards it."""
    activity = run.rhythm
    quiet_limit, silence_limit = _limits(run, fixed_s)
    if silence_limit:
        yield activity.silence_s, silence_limit
    if activity.wait and not fixed_s:
        yield from _wait_timers(run)
    elif quiet_limit and activity.gpus_inactive:
        # These two limits are long or chosen by a person, so a sign of life does not extend them.
        whole_pause = fixed_s or not activity.started
        yield activity.quiet_s if whole_pause else activity.lifeless_s, quiet_limit


def _wait_timers(run: Run) -> Iterator[tuple[float, _Limit]]:
    activity = run.rhythm
    if activity.wait == "all":
        timer, limit = activity.all_wait, _Limit(_ALL_SPIN_S, "as every GPU is waiting")
        yield timer.seconds, _allow_for(limit, timer.longest.seconds)
    if activity.wait == "most":
        timer = activity.most_wait
        limit = _Limit(_MOST_SPIN_S, "which allows for an evaluation on one rank")
    else:
        timer, limit = activity.barrier_wait, _barrier_limit(run)
    yield timer.seconds, _allow_for(limit, timer.longest.seconds)


def _barrier_limit(run: Run) -> _Limit:
    """The limit while ranks wait for an idle one. A waiting rank uses a core, so CPU is ignored."""
    activity = run.rhythm
    if run.training.reached_total:
        return _Limit(_CPU_BUSY_S, "as it has taken its last step")
    if activity.wait_at_boundary:
        return _Limit(_AT_BOUNDARY_S, "as it follows an epoch or an evaluation")
    if activity.saving and not activity.cycles:
        return _Limit(_AT_BOUNDARY_S, "as this is its first save")
    # A hung run can print warnings and keep its workers polling, so these only raise the limit.
    since_output_s = activity.since_output_s
    printing = since_output_s is not None and since_output_s < activity.barrier_wait.seconds
    if printing or run.helpers_are_busy:
        return _Limit(_AT_BOUNDARY_S, "as one rank may still be at work")
    if not activity.started:
        return _Limit(_JOINING_S, "as its ranks are waiting for each other to start")
    seconds = _MID_TRAINING_S if activity.cycles else _FIRST_BARRIER_S
    return _Limit(seconds, "as its ranks are waiting, and nothing is being written")


def _limits(run: Run, fixed_s: float | None) -> tuple[_Limit | None, _Limit | None]:
    """The run's quiet limit and silence limit. None means no limit."""
    activity = run.rhythm
    if not activity.started:
        return _start_up_limit(run, fixed_s), None
    if fixed_s:
        fixed = _Limit(fixed_s, "as set for it" if run.stall_after_s else "as configured")
        return fixed, fixed if activity.has_progressed else None
    if _only_holds_memory(run):
        return None, None
    return _allow_for(_quiet_limit(run), activity.longest_quiet.seconds), _silence_limit(run)


def _only_holds_memory(run: Run) -> bool:
    """Whether the run is idle with no sign of training, like an app that waits for its user."""
    activity = run.rhythm
    trains = activity.has_progressed or activity.saving or activity.sustained
    if activity.load != "idle" or trains or run.training.step is not None:
        return False
    return not _TRAINING_WORDS.search(run.command)


def _silence_limit(run: Run) -> _Limit | None:
    activity, training = run.rhythm, run.training
    if training.logs_progress:
        reports_regularly = activity.advances > 1 or activity.load is None
    else:
        reports_regularly = training.save_times.regular
    if not reports_regularly:
        return None
    longest_s = activity.longest_silence.seconds
    if activity.advances <= _FEW_REPORTS:
        # The run has not been seen to report within an epoch, so it may be silent for a whole one.
        longest_s = max(longest_s, training.epoch_s or 0)
    seconds = _SILENT_S if activity.load is None else _SILENT_BUT_BUSY_S
    return _allow_for(_Limit(seconds, "which allows for an evaluation"), longest_s)


def _start_up_limit(run: Run, fixed_s: float | None) -> _Limit | None:
    if _only_holds_memory(run):
        return None
    since_output_s = run.rhythm.since_output_s
    printing = since_output_s is not None and since_output_s < _NEW_RUN_S
    busy = run.cpu_is_busy or run.helpers_are_busy
    seconds = 2 * _STARTING_S if printing or busy else _STARTING_S
    return _Limit(max(seconds, fixed_s or 0), "as it is still starting up")


def _quiet_limit(run: Run) -> _Limit:
    activity = run.rhythm
    if activity.load == "idle":
        if run.helpers_are_busy:
            return _Limit(_ROLLOUT_S, "as its worker processes are busy")
        # Once a run has taken some steps, its longest rest is known and sets its limit.
        if activity.often_rests and (activity.uses_cpu or activity.advances <= _FEW_REPORTS):
            return _Limit(_ROLLOUT_S, "as its GPUs often rest")
    if run.cpu_is_busy:
        return _Limit(_CPU_BUSY_S, "as its CPUs are busy")
    if run.training.reached_total:
        return _Limit(_CPU_BUSY_S, "as it has taken its last step")
    if activity.pause_at_boundary:
        return _Limit(_AT_BOUNDARY_S, "as it follows an epoch or an evaluation")
    if activity.saving and not activity.cycles:
        return _Limit(_AT_BOUNDARY_S, "as this is its first save")
    if not activity.cycles and activity.watched_s < _NO_LONGER_NEW_S:
        seconds: float = _NEW_RUN_S
        if not activity.longest_quiet.seconds:
            # Whatever preceded the first step, such as a rollout, may precede the next steps too.
            seconds = min(max(seconds, 2 * activity.start_up_s), _CPU_BUSY_S)
        return _Limit(seconds, "as its usual pauses are not known yet")
    return _Limit(_MID_TRAINING_S, "as it has never paused for long")


def _allow_for(limit: _Limit, pause_s: float) -> _Limit:
    """The limit, raised if needed so that a pause of this length stays well within it."""
    if _PAUSE_FACTOR * pause_s <= limit.seconds:
        return limit
    reason = f"as its longest pause so far was {format_duration(pause_s)}"
    return _Limit(_PAUSE_FACTOR * pause_s, reason)


def _stalled(run: Run, for_s: float, limit: _Limit, now: float) -> Finding:
    activity = run.rhythm
    missing = "progress" if activity.has_progressed or activity.wait == "most" else "GPU work"
    evidence = [
        f"No {missing} for {format_duration(for_s)}, since {time_of_day(now - for_s)}. "
        f"Its limit is {format_duration(limit.seconds)}, {limit.reason}.",
        describe_load(run),
    ]
    if run.rhythm.saving and (save := run.training.unfinished_save):
        evidence.append(f"It hung while saving: {save.path} has stopped growing.")
    headline = f"{phrases.whose(run)} has stalled on {phrases.hosts(run)}"
    return Finding(Verdict.BREACHED, headline, tuple(evidence))
