"""Tracks how long a run has gone without progress or GPU work, and what is usual for that run.

A *silence* is a period without progress. A *pause*, or quiet period, is a period without GPU work.
A *boundary* is the end of an epoch or an evaluation, where both are expected to be longer.
A *wait* is a period in which GPUs spin in a collective, and a *rest* one in which all are idle.
A *sign of life* is not progress, but shows that a pause or a wait is being put to use.

Every duration is in watched time, so a period in which the node's events did not arrive adds
nothing. Every moment is a reading of the run's own `watched_s`.
"""

from dataclasses import dataclass, field

from bot.state.load import RunLoad, Wait
from collectors.common.units import DAY, MINUTE

# A pause that starts this soon after an epoch's end or a save is attributed to it.
_BOUNDARY_S = 20.0
_GAP_MEMORY = 10  # the number of recent gaps that `usual_gap_s` roughly averages
# An application works in bursts and mostly waits. In a training, GPU work soon exceeds GPU
# inactivity by this much.
_SUSTAINED_S = 10 * MINUTE
_MIN_REST_S = 30.0  # shorter idle periods are the gaps between batches
_RESTING_SHARE = 0.3  # a run that rests repeatedly, for this share of its time, does so by design
# If every GPU has spun for this long, the run was hung, even if a timeout and a restart then got it
# going. Such a wait must not be learnt as usual.
_HUNG_S = 5 * MINUTE
_CPU_MEMORY_S = 5 * MINUTE  # a process that waits for remote work uses its CPU only now and then


@dataclass(slots=True)
class RollingMax:
    """The longest duration of the last one or two watched days, so that an outlier expires."""

    today_s: float = 0.0
    yesterday_s: float = 0.0
    day: int = 0  # whole days of watched time

    @property
    def seconds(self) -> float:
        return max(self.today_s, self.yesterday_s)

    def note(self, seconds: float, watched_s: float) -> None:
        """Record a duration that ended at `watched_s`."""
        if (day := int(watched_s // DAY)) != self.day:
            self.day, self.yesterday_s, self.today_s = day, self.today_s, 0.0
        self.today_s = max(self.today_s, seconds)


@dataclass(slots=True)
class WaitTimer:
    """How long one kind of wait has lasted with no sign of life, and the longest that has ended."""

    seconds: float = 0.0
    longest: RollingMax = field(default_factory=RollingMax)


@dataclass(slots=True)
class ActivityStats:
    """A run's activity timers and learnt norms. They are stored as `Run.rhythm`."""

    watched_s: float = 0.0  # the run's watched time, which stops while the run is suspended
    silence_s: float = 0.0  # since the last progress, checkpoint write or evaluation output
    quiet_s: float = 0.0  # the current pause; progress or GPU work resets it
    busy_s: float = 0.0  # the latest period of GPU work that was certainly this run's
    worked_s: float = 0.0  # the total of all those periods
    surplus_s: float = 0.0  # GPU work minus GPU inactivity; frozen once `sustained`
    since_output_s: float | None = None  # None until the run prints anything
    aside_s: float = 0.0  # spent saving or evaluating since the last step
    load: RunLoad | None = None

    has_progressed: bool = False  # includes progress made before the run was first watched
    has_worked: bool = False  # its GPUs have worked for more than a brief burst
    advances: int = 0  # how many times progress was seen
    advanced_s: float = 0.0  # when progress was last seen
    cycles: int = 0  # how many ends of an epoch or a save were seen
    usual_gap_s: float = 0.0  # the moving average of the time between advances
    start_up_s: float = 0.0  # the longest pause before the run started training
    taught_s: float = 0.0  # the longest stall that someone has accepted as normal
    longest_silence: RollingMax = field(default_factory=RollingMax)
    longest_quiet: RollingMax = field(default_factory=RollingMax)

    saving: bool = False
    evaluating: bool = False
    landmark_s: float | None = None  # when the last epoch ended, unless a save has followed
    printed_while_busy: bool = False  # it printed during GPU work since its last progress
    pause_at_boundary: bool = False  # this pause follows an epoch or an evaluation
    saved_s: float | None = None  # when the last save ended

    lifeless_s: float = 0.0  # the part of the current pause since the last sign of life
    rest_s: float = 0.0  # the current rest
    rests: int = 0  # how many rests have ended
    rested_s: float = 0.0  # their total
    cpu_used_s: float | None = None  # when one of its processes last used some CPU
    prompt_s: float = 0.0  # how long it has waited for a person, as in a debugger

    wait: Wait | None = None
    wait_at_boundary: bool = False  # this wait follows an epoch, or GPU work that brought no step
    # Each timer also runs during the kinds of wait above it.
    all_wait: WaitTimer = field(default_factory=WaitTimer)
    barrier_wait: WaitTimer = field(default_factory=WaitTimer)
    most_wait: WaitTimer = field(default_factory=WaitTimer)

    @property
    def started(self) -> bool:
        """Whether start-up is over: the run has made progress or done GPU work."""
        return self.has_progressed or self.has_worked

    @property
    def gpus_inactive(self) -> bool:
        """Whether the run's GPUs are known to be doing no work."""
        return self.load not in ("work", None)

    @property
    def sustained(self) -> bool:
        """Whether the run has kept its GPUs working for longer than serving a request would."""
        return self.surplus_s >= _SUSTAINED_S

    @property
    def often_rests(self) -> bool:
        """Whether idle GPUs are part of the run's routine, as with rollouts."""
        return self.rests > 1 and self.rested_s > _RESTING_SHARE * (self.rested_s + self.worked_s)

    @property
    def uses_cpu(self) -> bool:
        """Whether one of the run's processes has used some CPU lately."""
        return self._within(self.cpu_used_s, _CPU_MEMORY_S)

    @property
    def overdue(self) -> bool:
        """Whether the run's next step is late."""
        return self._is_late(self.watched_s - self.advanced_s)

    def pass_time_at_prompt(self, seconds: float) -> None:
        """Advance the clock while the run waits for a person. No pause grows or is learnt."""
        self.watched_s += seconds
        self.prompt_s += seconds
        self.aside_s += seconds

    def pass_time(self, seconds: float, *, files_seen: bool, own_work: bool) -> None:
        """Advance the timers. Silence counts only if the run's files are readable."""
        inactive = self.gpus_inactive
        self.watched_s += seconds
        self.prompt_s = 0.0
        if files_seen:
            self.silence_s += seconds
        if self.since_output_s is not None:
            self.since_output_s += seconds
        inactive_s = seconds if inactive else 0.0
        work_s = seconds if self.load == "work" and own_work else 0.0
        self.quiet_s += inactive_s
        self.lifeless_s += inactive_s
        if self.load == "idle":
            self.rest_s += seconds
        if self.wait:
            for timer in self._timers_of(self.wait):
                timer.seconds += seconds
        self.busy_s += work_s
        self.worked_s += work_s
        if not self.sustained:
            self.surplus_s = max(0.0, self.surplus_s + work_s - inactive_s)
        # A save made while the GPUs keep working costs the training no time.
        if self.evaluating or (self.saving and inactive):
            self.aside_s += seconds

    def note_load(self, load: RunLoad | None, *, own_work: bool) -> None:
        """Record the run's latest GPU load, which may start or end a pause."""
        if load == "work":
            self._end_pause()
            self.has_worked |= own_work and self.busy_s >= _BOUNDARY_S
        elif load and self.load in ("work", None) and not self.quiet_s:
            self.busy_s = 0.0
            self.pause_at_boundary = self._at_boundary()
        self.load = load

    def note_wait(self, wait: Wait | None) -> None:
        """Record how much of the run waits in a collective, which may start or end a wait."""
        if wait == self.wait:
            return
        if wait and not self.barrier_wait.seconds:
            self.wait_at_boundary = self._epoch_just_ended or (
                self.overdue and not self._just_saved
            )
        self.wait = wait
        self._end_waits(but=wait)

    def note_life(self) -> None:
        """Record a sign of life. It restarts the limits on pauses and waits, but not on silence."""
        self._end_lifeless()
        self._end_waits()

    def note_progress(self) -> None:
        """Record that the run has advanced, which ends any silence."""
        if self.advances:
            weight = 1 / min(self.advances, _GAP_MEMORY)
            self.usual_gap_s += (self.watched_s - self.advanced_s - self.usual_gap_s) * weight
        self._end_silence()
        self.advanced_s = self.watched_s
        self.advances += 1
        self.has_progressed = True
        self.aside_s = self.prompt_s = 0.0
        self.saving = self.evaluating = self.printed_while_busy = False
        self.pause_at_boundary = self.wait_at_boundary = self._at_boundary()

    def note_boundary(self) -> None:
        """Record that an epoch has ended."""
        self.cycles += 1
        self.landmark_s = self.watched_s
        self.pause_at_boundary = self.wait_at_boundary = True

    def note_saved(self) -> None:
        """Record that a save has ended. The next step is due, whatever came before the save."""
        self.cycles += 1
        self.saved_s, self.landmark_s = self.watched_s, None
        self.saving = self.pause_at_boundary = self.wait_at_boundary = False

    def note_saving(self) -> None:
        """Record that a checkpoint is being written, which ends any silence."""
        self._end_silence()
        self.saving, self.pause_at_boundary = True, False

    def note_output(self, *, working: bool) -> None:
        """Record log output that is not progress.

        A warning does not end a silence. `working` output, such as an evaluation's bar, does.
        """
        self.since_output_s = 0.0
        self.printed_while_busy |= self.load == "work"
        if working:
            self._end_silence()
            self.evaluating = self.pause_at_boundary = True
            self.wait_at_boundary |= self.overdue
        elif self.load == "idle" and self._within(self.cpu_used_s, MINUTE):
            # Beside spinning GPUs this would prove nothing, because a waiting rank uses a core.
            self.note_life()

    def _within(self, moment_s: float | None, seconds: float) -> bool:
        return moment_s is not None and self.watched_s - moment_s <= seconds

    @property
    def _epoch_just_ended(self) -> bool:
        return self._within(self.landmark_s, _BOUNDARY_S)

    @property
    def _just_saved(self) -> bool:
        return self._within(self.saved_s, _BOUNDARY_S)

    def _is_late(self, seconds: float) -> bool:
        return self.advances > 1 and seconds > 2 * self.usual_gap_s + _BOUNDARY_S

    def _at_boundary(self) -> bool:
        """Return whether a pause that starts now follows an epoch or an evaluation."""
        # GPU work that brought no step when a step was due is taken to be an evaluation.
        evaluated = self._is_late(self.silence_s) or self.printed_while_busy or self.evaluating
        return self._epoch_just_ended or (evaluated and not self._just_saved)

    def _timers_of(self, wait: Wait | None) -> tuple[WaitTimer, ...]:
        """Return the timers that run during a kind of wait."""
        timers = (self.all_wait, self.barrier_wait, self.most_wait)
        return timers[("all", "barrier", "most", None).index(wait) :]

    def _end_waits(self, but: Wait | None = None) -> None:
        running = self._timers_of(but)
        was_hung = but != "all" and self.all_wait.seconds > _HUNG_S
        for timer in self._timers_of("all"):
            if timer.seconds and (was_hung or not any(timer is other for other in running)):
                if self.started and not was_hung:
                    timer.longest.note(timer.seconds, self.watched_s)
                timer.seconds = 0.0

    def _end_silence(self) -> None:
        # Start-up happens only once, so the first silence counts only up to the GPU work done in
        # it. That work recurs before every later report of progress.
        silence_s = self.silence_s if self.advances else min(self.silence_s, self.worked_s)
        self.longest_silence.note(silence_s, self.watched_s)
        self._end_pause()
        self._end_waits()
        self.silence_s = 0.0

    def _end_lifeless(self) -> None:
        # Start-up happens once, so its pauses must not raise the run's stall limit.
        if self.lifeless_s and self.started:
            self.longest_quiet.note(self.lifeless_s, self.watched_s)
        self.lifeless_s = 0.0

    def _end_pause(self) -> None:
        self._end_lifeless()
        if not self.started:
            self.start_up_s = max(self.start_up_s, self.quiet_s)
        if self.rest_s >= _MIN_REST_S:
            self.rests += 1
            self.rested_s += self.rest_s
        self.quiet_s = self.rest_s = 0.0
