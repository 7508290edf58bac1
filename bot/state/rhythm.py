"""How long a run has gone without progress and without GPU work, and how long it usually does.

All of it counts watched time only, so a spell in which the node or the bot was blind adds nothing.
"""

from dataclasses import dataclass, field

from bot.state.load import RunLoad
from collectors.units import DAY, MINUTE

# A pause that starts this soon after an epoch's end or a save belongs to it.
_BOUNDARY_S = 20.0
_GAP_MEMORY = 10
# An app works in bursts and mostly waits. A training soon works this much more than it rests.
_SUSTAINED_S = 10 * MINUTE


@dataclass(slots=True)
class Longest:
    """The longest pause of the last day or two, so that one bad night is forgotten."""

    today_s: float = 0.0
    yesterday_s: float = 0.0
    day: int = 0

    @property
    def seconds(self) -> float:
        return max(self.today_s, self.yesterday_s)

    def note(self, seconds: float, watched_s: float) -> None:
        if (day := int(watched_s // DAY)) != self.day:
            self.day, self.yesterday_s, self.today_s = day, self.today_s, 0.0
        self.today_s = max(self.today_s, seconds)


@dataclass(slots=True)
class Rhythm:
    watched_s: float = 0.0
    silence_s: float = 0.0  # since it last made progress or its checkpoint grew
    quiet_s: float = 0.0  # of that, the latest stretch in which its GPUs did no work
    busy_s: float = 0.0  # the latest stretch in which they did, on its own account
    worked_s: float = 0.0  # all such stretches together
    surplus_s: float = 0.0  # of work over rest, until it counts as sustained
    since_output_s: float | None = None
    aside_s: float = 0.0  # spent saving or evaluating since the last step
    load: RunLoad | None = None

    has_progressed: bool = False  # before we attached, too
    has_worked: bool = False
    advances: int = 0  # the times it was seen to move on
    advanced_s: float = 0.0  # the last of them
    cycles: int = 0  # the epoch ends and saves that it was seen to come through
    usual_gap_s: float = 0.0
    start_up_s: float = 0.0  # the longest that its GPUs rested before it began
    taught_s: float = 0.0  # a pause that its owner has called normal
    longest_silence: Longest = field(default_factory=Longest)
    longest_quiet: Longest = field(default_factory=Longest)

    saving: bool = False
    evaluating: bool = False
    landmark_s: float | None = None  # when an epoch or a save last ended
    printed_while_busy: bool = False
    pause_at_boundary: bool = False  # this pause follows an epoch, a save or an evaluation

    @property
    def started(self) -> bool:
        return self.has_progressed or self.has_worked

    @property
    def resting(self) -> bool:
        """Its GPUs are known to be doing no work."""
        return self.load not in ("work", None)

    @property
    def sustained(self) -> bool:
        """It has kept its GPUs working for longer than a request would."""
        return self.surplus_s >= _SUSTAINED_S

    def pass_time(self, seconds: float, *, files_seen: bool, own_work: bool) -> None:
        self.watched_s += seconds
        self.silence_s += seconds * files_seen
        if self.since_output_s is not None:
            self.since_output_s += seconds
        self.quiet_s += seconds * self.resting
        work_s = seconds * (self.load == "work" and own_work)
        self.busy_s += work_s
        self.worked_s += work_s
        if not self.sustained:
            self.surplus_s = max(0.0, self.surplus_s + work_s - seconds * self.resting)
        # A save that runs beside the training costs it no time.
        self.aside_s += seconds * (self.evaluating or (self.saving and self.resting))

    def note_load(self, load: RunLoad | None, *, own_work: bool) -> None:
        if load == "work":
            self._end_pause()
            self.has_worked |= own_work and self.busy_s >= _BOUNDARY_S
        elif load and self.load in ("work", None) and not self.quiet_s:
            self.busy_s = 0.0
            self.pause_at_boundary = self._at_boundary()
        self.load = load

    def note_progress(self) -> None:
        if self.advances:
            weight = 1 / min(self.advances, _GAP_MEMORY)
            self.usual_gap_s += (self.watched_s - self.advanced_s - self.usual_gap_s) * weight
        self._end_silence()
        self.advanced_s = self.watched_s
        self.advances += 1
        self.has_progressed = True
        self.aside_s = 0.0
        self.saving = self.evaluating = self.printed_while_busy = False
        self.pause_at_boundary = self._at_boundary()

    def note_landmark(self) -> None:
        """An epoch has ended, or a save."""
        self.cycles += 1
        self.landmark_s, self.pause_at_boundary = self.watched_s, True

    def note_saving(self) -> None:
        self._end_silence()
        self.saving, self.pause_at_boundary = True, False

    def note_output(self, *, working: bool) -> None:
        """Warnings are not progress, but an evaluation's bar moving on is a sign of life."""
        self.since_output_s = 0.0
        self.printed_while_busy |= self.load == "work"
        if working:
            self._end_silence()
            self.evaluating = self.pause_at_boundary = True

    def _at_boundary(self) -> bool:
        just_ended = self.landmark_s is not None and self.watched_s - self.landmark_s <= _BOUNDARY_S
        # GPU work that brought no step when one was due is an evaluation.
        overdue = self.advances > 1 and self.silence_s > 2 * self.usual_gap_s + _BOUNDARY_S
        return just_ended or overdue or self.printed_while_busy or self.evaluating

    def _end_silence(self) -> None:
        # Start-up happens once, but the GPU work that led to its first report will come again.
        silence_s = self.silence_s if self.advances else min(self.silence_s, self.worked_s)
        self.longest_silence.note(silence_s, self.watched_s)
        self._end_pause()
        self.silence_s = 0.0

    def _end_pause(self) -> None:
        # Start-up happens once, so it must not raise the limit for good.
        if self.quiet_s and self.started:
            self.longest_quiet.note(self.quiet_s, self.watched_s)
        elif not self.started:
            self.start_up_s = max(self.start_up_s, self.quiet_s)
        self.quiet_s = 0.0
