"""What the board keeps about people: their settings, the runs they follow, and what they missed.

A *reader* is whom a message is for: "@" and a member's id in the chat, or else a Unix account whose
member only the chat can look up.
"""

from dataclasses import dataclass, field
from typing import Literal

Role = Literal["watcher", "deputy"]
# How a message reaches a reader. "withheld" means that their settings keep it from them.
Way = Literal["mention", "direct", "withheld"]


@dataclass(frozen=True)
class Preferences:
    """One person's settings. The defaults change nothing."""

    off: tuple[str, ...] = ()  # the topics that they do not want to hear of
    direct: bool = False  # they get a direct message in place of a mention in a channel
    quiet: tuple[int, int] | None = None  # its start and end, in minutes after midnight
    timezone: str | None = None  # such as "Europe/Berlin"; None for that of the bot's machine
    timezone_typed: bool = False  # they chose the zone, so that of their profile is ignored


@dataclass
class Follower:
    """A watcher or a deputy of one run, or of all of one account's runs."""

    id: str
    role: Role
    reader: str
    owner: str | None
    title: str  # what they follow, as it is shown to people
    runs: list[str] | None = None  # the ids of the run's attempts, oldest first; None for all runs
    until: float | None = None  # None for as long as the run is known
    is_finished: bool = False  # the run has ended, and no further attempt is expected
    # These identify the next attempt of a run whose job has gone back to the queue.
    job: str | None = None
    command: str = ""
    requeued_at: float | None = None

    def covers(self, owner: str | None, run_id: str | None) -> bool:
        return owner == self.owner and (self.runs is None or run_id in self.runs)

    def has_expired(self, now: float) -> bool:
        return self.until is not None and now >= self.until


@dataclass
class Route:
    """How one message has reached its readers. Its edits go the same ways."""

    changed_at: float
    ways: dict[str, Way] = field(default_factory=dict)  # by reader


@dataclass(frozen=True)
class Missed:
    """A message that quiet hours have kept from someone."""

    at: float
    title: str  # that of its latest edit
    is_trouble: bool
    reply: str = ""  # the latest reply in its thread
