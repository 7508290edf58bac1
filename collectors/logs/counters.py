"""Decides which of a log's counters is the training step, and whether it restarts each epoch.

A log can have several counters: a bar, printed steps, a validation bar. The one chosen as the
training step is called the leader.
"""

from dataclasses import dataclass, replace

from collectors.common.copying import copy_with
from collectors.logs import labels
from collectors.logs.figures import PLAIN_BAR_PRIORITY, USER_PATTERN_PRIORITY, Count

_MAX_COUNTERS = 16
_MIN_EPOCH_STEPS = 10  # a count that would give earlier epochs fewer steps has started again
# A counter that moves this often while the leader stands still replaces it. One flush of a buffered
# stdout brings fewer lines than this, so a leader that is still counting is not replaced.
_MAX_MOVES_WITHOUT_LEADER = 400


@dataclass(frozen=True)
class Counter:
    """The latest value of one counter, and what its history has shown."""

    count: Count
    epoch: float | None  # the epoch in which the count last moved
    process: str | None  # the rank that wrote the line when the count last moved
    within_epoch: bool  # it counts the steps of one epoch, and not of the whole run
    restarts: bool = False  # it was seen to start again, which proves `within_epoch`
    trained: bool = False  # a training loss came with it
    stride: int = 0  # the size of its last rise; 0 if it has never risen
    unanswered: int = 0  # how often it has moved since the leader last moved

    def answered(self) -> "Counter":
        """Return a copy with `unanswered` at 0."""
        return copy_with(self, unanswered=0)

    @property
    def full(self) -> bool:
        return self.count.total is not None and self.count.done >= self.count.total

    @property
    def at_last_report(self) -> bool:
        """Whether one more rise would take the count past its total."""
        total = self.count.total
        return total is not None and (self.full or self.count.done + self.stride > total)

    @property
    def nearly_full(self) -> bool:
        """Whether one more rise would bring the count to at least 90% of its total."""
        total = self.count.total
        return total is not None and self.count.done + self.stride >= 0.9 * total


class Counters:
    """All the counters of one log, and which of them is the leader.

    Attributes are replaced and never changed in place, so a shallow copy is independent.
    """

    def __init__(self) -> None:
        self._known: dict[str, Counter] = {}
        self._leader = ""  # the leader's source
        self._last_plain_bar = ""  # the source of the latest count, if that was a plain bar
        self._episode_lengths = False  # the steps beside an episode have fallen, so are no total

    @property
    def leader(self) -> Counter | None:
        """The counter that is the training step, if there is one."""
        return self._known.get(self._leader)

    @property
    def total(self) -> int | None:
        """The leader's total, or else the total of a bar that counts the same steps."""
        if (leader := self.leader) is None:
            return None
        bars = (counter for counter in self._known.values() if _same_steps(counter, leader))
        return leader.count.total or next((bar.count.total for bar in bars), None)

    def take(self, count: Count, epoch: float | None, process: str | None, loss: bool) -> bool:
        """Record a count, and return whether it is the training step.

        `epoch` is None if the log's epochs are unknown or fractional. `process` is the rank that
        wrote the line, and `loss` is whether the line had a training loss.
        """
        old = self._known.get(count.source)
        if old and self._is_next_step(old, count, epoch, loss):
            self._take_next_step(old, count, process)
            return True
        if count.of_episode:
            if old and old.count.of_episode and count.done < old.count.done:
                self._episode_lengths = True
                self.forget(count.source)
            if self._episode_lengths:
                return False
        # A bar is drawn at 0 before its loop has given it a title.
        if old is None or (old.count.rank == PLAIN_BAR_PRIORITY < count.rank and not old.stride):
            # A first guess, which `_moved` corrects: `Epoch 3 Step 100/600` counts within an epoch,
            # and `Epoch 3 global_step 1900` does not.
            per_epoch = count.total is not None or count.rank == labels.BATCH
            within = epoch is not None and per_epoch and count.rank < labels.GLOBAL_STEP
            within &= not count.before_epoch
            if epoch and not count.bar and count.rank < labels.GLOBAL_STEP:
                within |= 0 < count.done < _MIN_EPOCH_STEPS * (epoch - 1)
            new = Counter(count, epoch, process, within)
        elif process != old.process and count.done < old.count.done and epoch == old.epoch:
            return False  # another rank wrote this line, and is a little behind
        else:
            new = _moved(old, count, epoch, process)
        if loss and not new.trained:
            new = replace(new, trained=True)
        self._last_plain_bar = count.source if count.rank == PLAIN_BAR_PRIORITY else ""
        leader = self.leader
        # A count that may be a setting, such as a lone `step=500`, cannot lead until it rises.
        credible = count.sure or (
            new.stride > 0 and old is not None and old.count.name == count.name
        )
        if count.source != self._leader and credible and (not leader or _beats(new, leader)):
            self._leader = count.source
        self._store(new)
        leads = count.source == self._leader
        if leads and new.unanswered:
            self._known = {
                key: counter.answered() if counter.unanswered else counter
                for key, counter in self._known.items()
            }
        return leads

    def _is_next_step(self, old: Counter, count: Count, epoch: float | None, loss: bool) -> bool:
        """Return whether the leader has risen and nothing else has changed, as on most lines."""
        return (
            count.source == self._leader
            and count.done > old.count.done
            and (epoch, count.total, count.rank) == (old.epoch, old.count.total, old.count.rank)
            and (old.trained or not loss)
            and not count.of_episode
        )

    def _take_next_step(self, old: Counter, count: Count, process: str | None) -> None:
        known = self._known.copy()
        for key, counter in known.items():
            if counter.unanswered:
                known[key] = counter.answered()
        stride = count.done - old.count.done
        known[count.source] = copy_with(
            old, count=count, process=process, stride=stride, unanswered=0
        )
        self._known = known
        self._last_plain_bar = count.source if count.rank == PLAIN_BAR_PRIORITY else ""

    def continues(self, count: Count) -> bool:
        """Return whether a count on an evaluation's line is the training step.

        `step:125/5100 val_loss:5.26` continues `step:124/5100 train_loss:5.31`.
        """
        if (leader := self.leader) is None:
            return count.total is None
        return (
            (count.source, count.name) == (self._leader, leader.count.name)
            and count.total in (None, leader.count.total)
            and count.done >= leader.count.done
            and not leader.within_epoch
        )

    def is_stray(self, count: Count, *, lacks_epoch: bool = False) -> bool:
        """Return whether a count would move the step back, on weaker evidence than the leader's.

        After `step 300 loss 0.5`, a model's sample output `Step 1: 3 + 4 = 7` is stray. The line
        `step 1 loss 2.5` is a real restart. `lacks_epoch` means that the leader's line named its
        epoch, and this one does not.
        """
        if (leader := self.leader) is None or count.source != self._leader:
            return False
        own = leader.count
        less_certain = (own.sure and not count.sure) or (count.in_sentence and not own.in_sentence)
        return (less_certain or (lacks_epoch and not count.bar)) and count.done < own.done

    def is_second_pass(self, count: Count, epoch: float | None) -> bool:
        """Return whether a count belongs to a shorter pass after the epoch's training.

        A script often prints its validation batches just as it prints its training batches.
        """
        leader = self.leader
        if not (leader and leader.within_epoch and count.source == self._leader and count.total):
            return False
        shorter = count.total < (leader.count.total or 0)
        return shorter and leader.at_last_report and epoch is not None and epoch == leader.epoch

    def credit_loss(self) -> None:
        """Attribute a loss that was printed outside any bar to a counter.

        If a plain bar is being drawn, as by Hugging Face's Trainer, the loss makes that bar the
        leader, unless a printed step leads. The leader is then marked as `trained`.
        """
        bar, leader = self._known.get(self._last_plain_bar), self.leader
        if bar and not bar.nearly_full and (not leader or leader.count.bar):
            self._leader, leader = bar.count.source, bar
        if leader and not leader.trained:
            self._store(replace(leader, trained=True))

    def forget(self, source: str) -> None:
        """Drop a counter that has turned out not to count steps."""
        self._known = {key: counter for key, counter in self._known.items() if key != source}
        if self._leader == source:
            self._leader = ""

    def note_epoch(self) -> None:
        """Record that the log has epochs, so the batches counted before that were an epoch's."""
        leader = self.leader
        if leader and leader.epoch is None and leader.count.name == "batch":
            self._store(replace(leader, within_epoch=True))

    def span_epochs(self) -> None:
        """Record that a leading plain bar counts over the whole run.

        Trainers that print fractional epochs, such as `'epoch': 0.15`, count their steps that way.
        """
        if (
            (leader := self.leader)
            and leader.within_epoch
            and leader.count.rank == PLAIN_BAR_PRIORITY
        ):
            self._store(replace(leader, within_epoch=False, restarts=False))

    def _store(self, counter: Counter) -> None:
        known = self._known | {counter.count.source: counter}
        if len(known) > _MAX_COUNTERS:
            del known[next(source for source in known if source != self._leader)]
        self._known = known


def _same_steps(bar: Counter, leader: Counter) -> bool:
    """Return whether a counter is a bar over the steps that the leader counts."""
    if not bar.count.bar or bar.restarts:
        return False
    if bar.count.rounded:
        return not leader.within_epoch and leader.count.done <= (bar.count.total or 0)
    return bool(bar.stride and leader.stride) and abs(bar.count.done - leader.count.done) <= 1


def _moved(old: Counter, count: Count, epoch: float | None, process: str | None) -> Counter:
    """Return the counter updated with a new count from the same source."""
    if count.total is None and old.count.total and count.done <= old.count.total:
        count = copy_with(count, total=old.count.total)
    gain = count.done - old.count.done
    later_epoch = epoch is not None and old.epoch is not None and epoch > old.epoch
    if gain == 0:
        if later_epoch and count.done and not old.stride and count.rank < labels.GLOBAL_STEP:
            # The same count in every epoch is the epoch's length: `Epoch 3, Steps: 281`.
            return replace(old, count=count, epoch=epoch, within_epoch=True)
        return copy_with(old, count=count)
    earlier_epoch = epoch is not None and old.epoch is not None and epoch < old.epoch
    restarts, within = old.restarts, old.within_epoch
    if gain < 0 and (later_epoch or (old.nearly_full and count.bar and not earlier_epoch)):
        # The count fell in a new epoch, or a nearly full bar began again.
        restarts = within = True
    elif gain > 0 and later_epoch and old.count.done > 0 and not restarts:
        # The count kept rising into a new epoch, so it covers the whole run.
        within = False
    stride = gain if gain > 0 else old.stride
    return copy_with(
        old,
        count=count,
        epoch=epoch,
        process=process,
        within_epoch=within,
        restarts=restarts,
        stride=stride,
        unanswered=old.unanswered + 1,
    )


def _beats(new: Counter, leader: Counter) -> bool:
    """Return whether `new` should replace `leader` as the training step."""
    challenger, current = new.count, leader.count
    if USER_PATTERN_PRIORITY in (challenger.rank, current.rank):
        return challenger.rank == USER_PATTERN_PRIORITY
    if challenger.rank == PLAIN_BAR_PRIORITY:
        # A plain bar can only replace another plain bar. Where training and validation both have
        # plain bars, training's is the longer.
        longer = new.restarts and (challenger.total or 0) > (current.total or 0)
        shorter = leader.restarts and (challenger.total or 0) < (current.total or 0)
        return current.rank == PLAIN_BAR_PRIORITY and (
            not (leader.trained or shorter) or (longer and leader.full)
        )
    # The leader has stopped, or has never risen while the challenger keeps moving.
    if new.unanswered > _MAX_MOVES_WITHOUT_LEADER or (leader.stride == 0 and new.unanswered > 1):
        return True
    if current.rounded:
        return new.trained
    # A plain bar gives way to a labelled bar or, once it is full, to a printed step.
    if current.rank == PLAIN_BAR_PRIORITY and (leader.full or challenger.bar):
        return new.trained or not leader.trained
    if current.bar and not challenger.bar:
        # A bar is more recent than printed lines, which may be buffered. A printed step wins only
        # if it is a global step or counts further than the bar can, such as step 5000 beside a bar
        # of 600.
        bar_limit = current.total or current.done
        beyond = challenger.done > bar_limit or challenger.rank >= labels.GLOBAL_STEP
        whole_run = leader.within_epoch and not new.within_epoch
        return new.trained and beyond and (whole_run or challenger.done > current.done)
    if new.trained != leader.trained:
        return new.trained and (challenger.rank >= current.rank or leader.stride == 0)
    if challenger.bar and current.bar:
        # A bar of another length takes over in a new epoch, which may be a batch longer or shorter.
        # A loss alone is not enough, because Keras's evaluate() shows a loss too.
        if new.epoch != leader.epoch or not leader.trained:
            return True
        return not leader.full and not leader.within_epoch and new.unanswered > 1
    if not (new.trained or challenger.sure) and max(challenger.rank, current.rank) <= labels.STEP:
        # Neither has a loss, so the more frequent wins over a notice such as `Update[181]: lr 0.1`.
        return new.unanswered > 1
    # A count over the whole run beats a count within the epoch.
    if new.within_epoch != leader.within_epoch:
        return leader.within_epoch
    return (challenger.rank, challenger.done) >= (current.rank, current.done)
