"""Applies people's choices to the notices that are about to be sent."""

from collections.abc import Iterable, Iterator

from bot.alerts.board import Board
from bot.alerts.lifecycle import Lifecycle
from bot.alerts.personal import Preferences
from bot.config import Config
from bot.people import quiet_hours
from bot.people.followers import Followers
from bot.people.readers import Readers
from bot.people.roster import Roster, member_of, reader_for
from bot.people.routing import Routing
from bot.state.cluster import Cluster
from bot.text.cards import Notice

_TICK_S = 1.0


class PeopleManager:
    """Changes and applies personal settings. Its methods return the changes to store."""

    def __init__(self, config: Config, cluster: Cluster, board: Board, alerts: Lifecycle) -> None:
        self._board = board
        self.roster = Roster(config, board)
        self.followers = Followers(cluster, board, self.roster)
        self._routing = Routing(board, self.roster, Readers(cluster, board, alerts, self.roster))
        # The terminal, and the admin in shadow mode, get each notice once and as it is.
        self._reaches_people = bool(config.slack.bot_token) and not config.alerts.shadow
        self._tick_at = 0.0

    def preferences(self, member: str) -> Preferences:
        return self._board.preferences.get(reader_for(member), Preferences())

    def set_preferences(
        self, member: str, accounts: Iterable[str], preferences: Preferences
    ) -> list[Board]:
        """Store the settings of the member who has these Unix accounts."""
        stored, reader = self._board.preferences, reader_for(member)
        if preferences == Preferences():
            return [self._board] if stored.pop(reader, None) else []
        has_changed = self.roster.learn(member, accounts) or stored.get(reader) != preferences
        stored[reader] = preferences
        return [self._board] if has_changed else []

    def route(self, notice: Notice, now: float) -> Iterator[Notice | Board]:
        """Yield what is stored and sent in place of the notice."""
        if self._reaches_people:
            yield from self._routing.route(notice, now)
        else:
            yield notice

    def tick(self, now: float) -> Iterator[Notice | Board]:
        """End handovers, and tell those whose quiet hours are over what they have missed."""
        if now < self._tick_at:
            return
        self._tick_at = now + _TICK_S
        yield from self.followers.tick(now)
        yield from self._routing.prune(now)
        for reader in list(self._board.missed):
            preferences = self._board.preferences.get(reader, Preferences())
            if (member := member_of(reader)) and not quiet_hours.is_quiet(preferences, now):
                card = quiet_hours.summary(self._board.missed.pop(reader), preferences)
                key = f"missed-{member}-{now:.0f}"
                yield Notice(key, card, "direct", person=member, members=(member,))
                yield self._board
