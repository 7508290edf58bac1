"""Adapts each notice to its readers: whom it mentions, who gets a copy, and who hears later.

A reader's way is decided when a message first concerns them, and is stored. An edit then reaches
the same copies and keeps the same mentions, whatever the time and the settings are by then.
"""

from collections.abc import Iterator
from dataclasses import replace

from bot.alerts.board import Board
from bot.alerts.personal import Missed, Preferences, Route, Way
from bot.people import quiet_hours
from bot.people.readers import Readers, Reason
from bot.people.roster import Roster, member_of
from bot.text.cards import ENDINGS, Notice, shorten
from collectors.common.units import DAY

# A message whose route has been forgotten is routed afresh. Its copies have the same keys as
# before, so they are still edited and not posted again.
_MAX_ROUTES = 1000
_KEEP_ROUTES_S = 7 * DAY
_MAX_RECENT = 500
_MAX_MISSED_CHARS = 200
_DEFAULTS = Preferences()


class Routing:
    """Turns a notice into the notices that are stored and sent."""

    def __init__(self, board: Board, roster: Roster, readers: Readers) -> None:
        self._board, self._roster, self._readers = board, roster, readers
        # The latest notices, by key. A reply nearly always comes just after an edit of its parent,
        # so these need not survive a restart.
        self._recent: dict[str, Notice] = {}

    def route(self, notice: Notice, now: float) -> Iterator[Notice | Board]:
        """Yield the notice, its copies, and the board if it has changed."""
        board, before = self._board, self._recent.pop(notice.key, None)
        self._recent[notice.key] = notice
        if len(self._recent) > _MAX_RECENT:
            del self._recent[next(iter(self._recent))]
        if not (board.preferences or board.followers or board.routes):
            yield notice
            return
        parent = self._recent.get(notice.thread or "")
        if notice.thread:
            notice = self._readers.with_topic(notice, parent)
        readers = self._readers.of(notice, now)
        ways = self._ways(notice.key)
        is_routed = bool(ways or self._ways(notice.thread))
        if not is_routed and not self._has_choices(notice, readers):
            yield self._recent[notice.key]
            return
        missed = {reader: dict(board.missed.get(reader, {})) for reader in (*readers, *ways)}
        is_edit = bool(before or ways)
        for reader, reason in readers.items():
            # An ending's message is edited for each further run that ends, which is news each time.
            is_news = ways.get(reader) == "withheld" and notice.topic == ENDINGS
            if reader in ways and not is_news:
                continue
            if not notice.if_posted:
                ways[reader] = self._decide(reader, reason, notice, now, is_edit=is_edit)
            elif reason == "named":  # it can only edit, which disturbs nobody
                ways[reader] = "direct" if notice.audience == "direct" else "mention"
        if notice.thread:
            yield from self._open_threads(notice, parent, ways, now)
            for reader in self._in_thread(notice, parent, now) - ways.keys():
                ways[reader] = "direct" if self._hears(reader, notice, now) else "withheld"
        else:
            self._update_missed(notice, ways)
        yield from self._notices(notice, ways)
        is_same = all(board.missed.get(reader, {}) == kept for reader, kept in missed.items())
        if self._store(notice.key, ways, now) or not is_same:
            yield board

    def prune(self, now: float) -> Iterator[Board]:
        """Forget the routes that have not changed for a long time."""
        routes = self._board.routes
        while routes and now - routes[oldest := next(iter(routes))].changed_at > _KEEP_ROUTES_S:
            del routes[oldest]
            yield self._board

    # Deciding

    def _has_choices(self, notice: Notice, readers: dict[str, Reason]) -> bool:
        """Whether the notice concerns a follower, or anyone who has settings."""
        everyone = (*readers, self._readers.addressee(notice))
        has_follower = any(reason != "named" for reason in readers.values())
        return has_follower or any(each in self._board.preferences for each in everyone)

    def _decide(
        self, reader: str, reason: Reason, notice: Notice, now: float, *, is_edit: bool
    ) -> Way:
        has_asked = notice.asked_by is not None and reader == self._roster.canonical(
            notice.asked_by
        )
        if has_asked and reason != "named" and notice.thread is None:
            return "withheld"  # the reply to their click has told them
        # A notice with no topic that is addressed to a member answers a request, such as `notify`.
        is_answer = has_asked or (notice.person is not None and not notice.topic)
        must_hear = is_answer or (notice.urgent and reason != "watcher")
        if not must_hear and not self._hears(reader, notice, now):
            return "withheld"
        # A mention that an edit adds notifies nobody. For the people that it names, the notice's
        # author posts a reply; followers get a copy.
        is_late = is_edit and reason != "named"
        wants_direct = self._board.preferences.get(reader, _DEFAULTS).direct
        return "direct" if notice.audience == "direct" or wants_direct or is_late else "mention"

    def _hears(self, reader: str, notice: Notice, now: float) -> bool:
        """Whether the reader's settings let the notice through. If it must wait, it is recorded."""
        preferences = self._board.preferences.get(reader, _DEFAULTS)
        if notice.topic in preferences.off:
            return False
        if not quiet_hours.is_quiet(preferences, now):
            return True
        title, is_trouble = _brief(notice), notice.card.tone == "trouble"
        key, entry = notice.key, Missed(now, title, is_trouble)
        if parent := self._recent.get(notice.thread or ""):
            is_trouble = is_trouble or parent.card.tone == "trouble"
            key, entry = parent.key, Missed(now, _brief(parent), is_trouble, reply=title)
        quiet_hours.keep(self._board.missed.setdefault(reader, {}), key, entry)
        return False

    def _update_missed(self, notice: Notice, ways: dict[str, Way]) -> None:
        """Keep summaries up to date with an edit, so that they show an alert as resolved."""
        for reader in ways:
            missed = self._board.missed.get(reader, {})
            if (entry := missed.get(notice.key)) and entry.title != _brief(notice):
                missed[notice.key] = Missed(entry.at, _brief(notice), notice.card.tone == "trouble")

    # Threads

    def _in_thread(self, reply: Notice, parent: Notice | None, now: float) -> set[str]:
        """The readers who have the reply's parent as a direct message, and still follow it."""
        if reply.card.mention and reply.thread in self._board.storms:
            return set()  # it only tells further owners that the storm affects them
        readers = {*self._readers.of(parent, now)} if parent else set()
        readers.update(filter(None, [self._readers.addressee(reply)]))
        return {each for each in readers if self._has_parent(each, reply)}

    def _has_parent(self, reader: str, reply: Notice) -> bool:
        usual = "direct" if reader == self._readers.addressee(reply) else None
        return self._ways(reply.thread).get(reader, usual) == "direct"

    def _open_threads(
        self, reply: Notice, parent: Notice | None, ways: dict[str, Way], now: float
    ) -> Iterator[Notice]:
        """Send the parent to those who get the reply directly, since it makes no sense alone."""
        direct = (reader for reader, way in ways.items() if way == "direct")
        lacking = [reader for reader in direct if not self._has_parent(reader, reply)]
        if parent is None or not lacking:
            return
        self._store(parent.key, self._ways(parent.key) | dict.fromkeys(lacking, "direct"), now)
        for reader in lacking:
            is_original = reader == self._readers.addressee(parent)
            yield parent if is_original else self._copy(parent, reader)

    # The resulting notices

    def _notices(self, notice: Notice, ways: dict[str, Way]) -> Iterator[Notice]:
        addressee = self._readers.addressee(notice)
        if addressee is None:
            yield self._with_mentions(notice, ways)
        elif ways.get(addressee) == "direct":
            yield notice if self._has_parent(addressee, notice) else replace(notice, thread=None)
        elif notice.thread is None:
            # It may have been posted before its reader chose their settings.
            yield replace(notice, if_posted=True)
        for reader, way in ways.items():
            if way == "direct" and reader != addressee:
                yield self._copy(notice, reader)

    def _with_mentions(self, notice: Notice, ways: dict[str, Way]) -> Notice:
        mentioned = [reader for reader, way in ways.items() if way == "mention"]
        accounts = [each for each in notice.card.mention if self._roster.reader(each) in mentioned]
        named = set(map(self._roster.reader, accounts))
        others = [reader for reader in mentioned if reader not in named]
        accounts += [reader for reader in others if member_of(reader) is None]
        card = replace(notice.card, mention=tuple(accounts))
        return replace(notice, card=card, members=tuple(filter(None, map(member_of, others))))

    def _copy(self, notice: Notice, reader: str) -> Notice:
        member = member_of(reader)
        has_parent = notice.thread and self._has_parent(reader, notice)
        # The reader is mentioned in case the chat refuses the copy, which then goes to the channel.
        card = replace(notice.card, mention=() if member else (reader,), calls_oncall=False)
        if parent := self._recent.get(notice.thread or ""):
            # Each direct message notifies, and reaches a phone without the message above it.
            card = replace(card, summary=card.summary or parent.card.title)
        return replace(
            notice,
            key=f"{notice.key} for {reader}",
            card=card,
            audience="direct",
            thread=f"{notice.thread} for {reader}" if has_parent else None,
            to=None if member else reader,
            person=member,
            members=(member,) if member else (),
            copy_of=notice.key,
        )

    # Stored routes

    def _ways(self, key: str | None) -> dict[str, Way]:
        route = self._board.routes.get(key or "")
        return dict(route.ways) if route else {}

    def _store(self, key: str, ways: dict[str, Way], now: float) -> bool:
        """Record a message's ways, and return whether they have changed."""
        routes = self._board.routes
        if ways == self._ways(key):
            return False
        routes.pop(key, None)  # so that the oldest change stays first
        routes[key] = Route(now, ways)
        if len(routes) > _MAX_ROUTES:
            del routes[next(iter(routes))]
        return True


def _brief(notice: Notice) -> str:
    return shorten(notice.card.title, _MAX_MISSED_CHARS)
