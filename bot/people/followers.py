"""The watchers and deputies of runs: adds them, carries them over restarts, and removes them."""

import uuid
from collections.abc import Collection, Iterator
from dataclasses import replace

from bot.alerts.board import Board
from bot.alerts.personal import Follower, Role
from bot.people.roster import Roster, member_of
from bot.state.cluster import Cluster
from bot.state.run import Run
from bot.text import phrases
from bot.text.cards import Card, Notice
from collectors.common.units import DAY, MINUTE

_TOPIC = "following"  # of the notices that tell people of their role
_LAST_MESSAGES_S = 5 * MINUTE  # how long a finished run keeps its followers, who hear of its end
_REQUEUE_WAIT_S = 7 * DAY  # how long a run's followers wait for its job to start again


def new(role: Role, reader: str, target: Run | str, until: float | None) -> Follower:
    """A follower of one run, or of all of an account's runs, including those that start later."""
    key = uuid.uuid4().hex
    if isinstance(target, Run):
        return Follower(key, role, reader, target.user, phrases.whose(target), [target.id], until)
    return Follower(key, role, reader, target, f"all of {target}'s runs", until=until)


class Followers:
    """Changes the board's followers. Its methods return the changes to store."""

    def __init__(self, cluster: Cluster, board: Board, roster: Roster) -> None:
        self._cluster, self._board, self._roster = cluster, board, roster

    def __iter__(self) -> Iterator[Follower]:
        return iter(list(self._board.followers))

    def is_deputy(
        self, readers: Collection[str], owner: str | None, run_id: str | None, now: float
    ) -> bool:
        """Whether one of `readers` looks after this run; without a run, after all the owner's."""
        return any(
            each.role == "deputy"
            and each.reader in readers
            and each.covers(owner, run_id)
            and not each.has_expired(now)
            for each in self._board.followers
        )

    def add(self, follower: Follower) -> list[Board]:
        self._board.followers.append(follower)
        return [self._board]

    def remove(self, follower: Follower) -> list[Board]:
        self._board.followers.remove(follower)
        return [self._board]

    def tell(self, about: Follower, reader: str | None, event: str, card: Card) -> Iterator[Notice]:
        """Yield a direct message about a follower, unless its reader is not in the chat."""
        key = f"follower-{about.id}-{event}-{reader}"
        notice = Notice(key, card, "direct", topic=_TOPIC)
        if reader and (member := member_of(reader)):
            yield replace(notice, person=member, members=(member,))
        elif reader and self._roster.entry(reader):
            yield replace(notice, to=reader)

    def note_restarted(self, old_id: str, run: Run) -> Iterator[Board]:
        """Let the followers of a run follow the run that has replaced it."""
        for each in self._board.followers:
            if each.runs and each.covers(run.user, old_id) and run.id not in each.runs:
                self._move_on(each, run)
                yield self._board

    def tick(self, now: float) -> Iterator[Notice | Board]:
        """Follow requeued jobs, and remove the followers whose time or whose run is over."""
        for each in self:
            if each.runs:
                yield from self._follow_requeue(each, each.runs[-1])
            if each.has_expired(now):
                yield from self.remove(each)
                yield from self._report_expiry(each)
            elif each.runs and self._is_over(each, each.runs[-1], now):
                yield from self.remove(each)

    def _follow_requeue(self, follower: Follower, run_id: str) -> Iterator[Board]:
        if follower.requeued_at is None:
            run = self._cluster.runs.get(run_id)
            if not (run and run.job and (run.requeued or run.stopped_by == "restart")):
                return
            follower.job, follower.command = run.job, run.command
            follower.requeued_at = run.ended_at
            yield self._board
        for run in self._cluster.in_job(follower.owner, follower.job):
            if run.command == follower.command and run.started >= (follower.requeued_at or 0):
                self._move_on(follower, run)
                yield self._board
                return

    def _move_on(self, follower: Follower, run: Run) -> None:
        # Earlier attempts stay while they are known, since a restart reports under the old id.
        earlier = (key for key in follower.runs or () if key != run.id)
        follower.runs = [*(key for key in earlier if key in self._cluster.runs), run.id]
        follower.title, follower.requeued_at, follower.is_finished = phrases.whose(run), None, False

    def _is_over(self, follower: Follower, run_id: str, now: float) -> bool:
        if follower.requeued_at is not None:
            return now - follower.requeued_at > _REQUEUE_WAIT_S
        if (run := self._cluster.runs.get(run_id)) is None:
            return True
        if run.ended_at is None:
            return follower.is_finished  # a publisher has used the id again, for another run
        follower.is_finished = run.concluded and not (run.ended_early or run.requeued)
        return follower.is_finished and now - run.ended_at > _LAST_MESSAGES_S

    def _report_expiry(self, follower: Follower) -> Iterator[Notice]:
        if follower.role == "deputy":
            name = self._roster.name(follower.reader)
            card = Card(f"The handover of {follower.title} to {name} has ended")
            yield from self.tell(follower, follower.reader, "end", card)
            yield from self.tell(follower, follower.owner, "end", card)
