"""A scripted site whose notices are routed to people, as the bus routes them."""

from dataclasses import dataclass

from bot.alerts.board import Board
from bot.cancel.record import Cancel
from bot.commands.base import Caller
from bot.engine import Engine, EngineState
from bot.store.codec import decode, encode
from bot.text.cards import Notice
from tests.support.scripted_site import Site

# A `Timeline` starts at 08:00 UTC on a Friday in January, which is 09:00 in Berlin.
ANA = Caller("ana", frozenset({"ana"}), person="U1", timezone="Europe/Berlin")
BO = Caller("bo", frozenset({"bo"}), person="U2", timezone="Europe/Berlin")
ADMIN = Caller("cy", admin=True, person="U3")
GUEST = Caller("di", person="U4")  # has no Unix account
USERS = {"ana": "U1", "bo": "U2"}


@dataclass
class PeopleSite(Site):
    """Records in `pings` whom each new message would notify, and how."""

    def __post_init__(self):
        slack = {"bot_token": "xoxb-test", "users": USERS} | self.settings.get("slack", {})
        self.settings = self.settings | {"slack": slack}
        self.pings, self._posted, self._board = [], set(), encode(Board())
        super().__post_init__()

    def keep(self, changes):
        changes = list(self.engine.route(list(changes)))
        super().keep(changes)
        for change in changes:
            if isinstance(change, Board):
                self._board = encode(change)
            elif isinstance(change, Notice):
                self._deliver(change)

    commit = keep

    def _deliver(self, notice):
        if notice.key in self._posted or notice.if_posted:
            return
        assert notice.thread is None or notice.thread in self._posted, "a reply has no parent"
        self._posted.add(notice.key)
        if notice.audience == "direct":
            way, people = "direct", [notice.person or USERS[notice.to]]
        else:
            way, people = "mention", [*map(USERS.get, notice.card.mention), *notice.members]
        self.pings += [(person, way, notice.card) for person in people]

    def heard(self, caller):
        """Remove and return the way and title of each message that has notified the caller."""
        theirs = [each for each in self.pings if each[0] == caller.person]
        self.pings = [each for each in self.pings if each[0] != caller.person]
        return "\n".join(f"{way}: {card.title}" for _, way, card in theirs)

    async def do(self, text, caller=ANA):
        reply = await self.type(text, caller)
        assert not reply.failed, reply.card.title
        return reply.card

    def reload(self):
        """Like `Site.reload`, with the board as it was last yielded."""
        super().reload()
        engine, board = self.engine, decode(Board, self._board)
        cancels = {c.id: c for _, c in self.changes if isinstance(c, Cancel)}.values()
        nodes, runs = engine.cluster.nodes.values(), engine.cluster.runs.values()
        state = EngineState(nodes, runs, list(engine.alerts), cancels, board)
        self.engine = Engine(self.config, self.now, state)
