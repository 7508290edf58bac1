"""Telling which of a log's counters is the training's step, and whether it restarts each epoch."""

from dataclasses import dataclass, replace

from collectors.logs import labels
from collectors.logs.statement import PLAIN_BAR, USERS_PATTERN, Count

_MOST_COUNTERS = 16
# More lines than one flush of a buffered stdout brings, so only a dead counter is outlasted.
_OUTLAST = 400


@dataclass(frozen=True)
class Counter:
    count: Count
    epoch: float | None  # when the count last moved
    process: str | None
    within_epoch: bool
    restarts: bool = False  # it was seen to start again, which settles `within_epoch`
    trained: bool = False  # a training loss came with it
    stride: int = 0
    unanswered: int = 0  # its moves since the leading counter last moved

    @property
    def full(self) -> bool:
        return self.count.total is not None and self.count.done >= self.count.total

    @property
    def nearly_full(self) -> bool:
        total = self.count.total
        return total is not None and self.count.done + self.stride >= 0.9 * total


class Counters:
    """Attributes are replaced and never changed in place, so a shallow copy is independent."""

    def __init__(self) -> None:
        self._known: dict[str, Counter] = {}
        self._leader = ""
        self._last_plain_bar = ""

    @property
    def leader(self) -> Counter | None:
        return self._known.get(self._leader)

    @property
    def total(self) -> int | None:
        """The leader's total, or that of a bar which keeps pace with it."""
        if (leader := self.leader) is None:
            return None
        abreast = (
            each.count.total
            for each in self._known.values()
            if each.count.bar
            and not each.restarts
            and each.stride
            and leader.stride
            and abs(each.count.done - leader.count.done) <= 1
        )
        return leader.count.total or next(abreast, None)

    def take(self, count: Count, epoch: float | None, process: str | None, loss: bool) -> bool:
        """Say whether the count is the training's step. `epoch` is None unless it is whole."""
        old = self._known.get(count.source)
        if old is None:
            per_epoch = count.total is not None or count.rank == labels.BATCH
            within = epoch is not None and per_epoch and count.rank < labels.GLOBAL_STEP
            within &= not count.before_epoch
            new = Counter(count, epoch, process, within)
        elif process != old.process and count.done < old.count.done and epoch == old.epoch:
            return False  # another rank, a little behind
        else:
            new = _moved(old, count, epoch, process)
        if loss and not new.trained:
            new = replace(new, trained=True)
        self._last_plain_bar = count.source if count.rank == PLAIN_BAR else ""
        leader = self.leader
        believed = count.sure or (
            new.stride > 0 and old is not None and old.count.name == count.name
        )
        if count.source != self._leader and believed and (not leader or _beats(new, leader)):
            self._leader = count.source
        self._store(new)
        leads = count.source == self._leader
        if leads and new.unanswered:
            self._known = {
                key: replace(each, unanswered=0) if each.unanswered else each
                for key, each in self._known.items()
            }
        return leads

    def continues(self, count: Count) -> bool:
        """Whether a count beside an evaluation's figures is the training's own."""
        if (leader := self.leader) is None:
            return count.total is None
        return (
            (count.source, count.name) == (self._leader, leader.count.name)
            and count.total in (None, leader.count.total)
            and count.done >= leader.count.done
            and not leader.within_epoch
        )

    def is_stray(self, count: Count) -> bool:
        """Only a line as plain as training's own takes its step back. A printed sample is not."""
        if (leader := self.leader) is None or count.source != self._leader:
            return False
        own = leader.count
        vaguer = (own.sure and not count.sure) or (count.in_sentence and not own.in_sentence)
        return vaguer and count.done < own.done

    def credit_loss(self) -> None:
        """A loss on a line of its own belongs to the bar that is being drawn."""
        drawn, leader = self._known.get(self._last_plain_bar), self.leader
        if drawn and not drawn.nearly_full and (not leader or leader.count.bar):
            self._leader, leader = drawn.count.source, drawn
        if leader and not leader.trained:
            self._store(replace(leader, trained=True))

    def span_epochs(self) -> None:
        """Fractions of epochs are printed by trainers that count steps over the whole run."""
        if (leader := self.leader) and leader.within_epoch and leader.count.rank == PLAIN_BAR:
            self._store(replace(leader, within_epoch=False, restarts=False))

    def _store(self, counter: Counter) -> None:
        known = self._known | {counter.count.source: counter}
        if len(known) > _MOST_COUNTERS:
            del known[next(source for source in known if source != self._leader)]
        self._known = known


def _moved(old: Counter, count: Count, epoch: float | None, process: str | None) -> Counter:
    if count.total is None and old.count.total and count.done <= old.count.total:
        count = replace(count, total=old.count.total)
    gain = count.done - old.count.done
    if gain == 0:
        return replace(old, count=count)
    later_epoch = epoch is not None and old.epoch is not None and epoch > old.epoch
    earlier_epoch = epoch is not None and old.epoch is not None and epoch < old.epoch
    restarts, within = old.restarts, old.within_epoch
    if gain < 0 and (later_epoch or (old.nearly_full and count.bar and not earlier_epoch)):
        restarts = within = True
    elif gain > 0 and later_epoch and old.count.done > 0 and not restarts:
        within = False
    stride = gain if gain > 0 else old.stride
    return Counter(count, epoch, process, within, restarts, old.trained, stride, old.unanswered + 1)


def _beats(new: Counter, leader: Counter) -> bool:
    ours, theirs = new.count, leader.count
    if USERS_PATTERN in (ours.rank, theirs.rank):
        return ours.rank == USERS_PATTERN
    if ours.rank == PLAIN_BAR:
        # Where training and validation both have plain bars, training's is the longer.
        longer = new.restarts and (ours.total or 0) > (theirs.total or 0)
        return theirs.rank == PLAIN_BAR and (not leader.trained or (longer and leader.full))
    if new.unanswered > _OUTLAST or (leader.stride == 0 and new.unanswered > 1):
        return True
    if theirs.rank == PLAIN_BAR and (leader.full or ours.bar):
        return new.trained or not leader.trained
    if theirs.bar and not ours.bar:
        # A bar is fresher than printed lines, unless they count further than it can.
        beyond = ours.done > (theirs.total or theirs.done) or ours.rank >= labels.GLOBAL_STEP
        whole_run = leader.within_epoch and not new.within_epoch
        return new.trained and beyond and (whole_run or ours.done > theirs.done)
    if new.trained != leader.trained:
        return new.trained and (ours.rank >= theirs.rank or leader.stride == 0)
    if ours.bar and theirs.bar:
        # A new epoch may be a batch longer or shorter. Keras's evaluate() has a loss too.
        if new.epoch != leader.epoch or not leader.trained:
            return True
        return not leader.full and not leader.within_epoch and new.unanswered > 1
    if new.within_epoch != leader.within_epoch:
        return leader.within_epoch
    return ours.rank > theirs.rank or (ours.rank == theirs.rank and ours.done >= theirs.done)
