"""A claim: one person's word that they will use some of a node's GPUs until a set time."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Holder:
    """The person who made a claim. They may lack a Unix account, or an id in the chat."""

    name: str  # as it is shown in messages
    accounts: tuple[str, ...] = ()
    person: str | None = None  # their id in the chat

    @property
    def account(self) -> str | None:
        """The Unix account that stands for them."""
        return self.name if self.name in self.accounts else next(iter(self.accounts), None)

    def is_same_as(self, other: "Holder") -> bool:
        """Whether the two are one person, who may have used both the chat and a terminal."""
        if self.person and other.person:
            return self.person == other.person
        if self.accounts and other.accounts:
            return not set(self.accounts).isdisjoint(other.accounts)
        return self == other


@dataclass(slots=True)
class Claim:
    """A claim on GPUs of one node. It is stored with that node."""

    number: int  # unique on its node
    holder: Holder
    uuids: list[str]  # of its GPUs, whose indexes can change
    until: float
    length_s: float  # the duration that the holder asked for
    since_s: float  # when it was made or last extended, on its node's sampled clock
    note: str = ""
    reminded: bool = False
    # The accounts whose use of its GPUs has been reported, each with the moment at which it was
    # last seen there, on the node's sampled clock.
    reported_s: dict[str, float] = field(default_factory=dict)
