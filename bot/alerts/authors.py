"""The names under which actions are recorded, as in a mute's `by` and an audit entry's `who`.

Such a name is a Unix account, a member of the chat with their id, the bot, or a policy.
"""

from collections.abc import Collection

_BOT = "gpuward"  # the author of every cancel's outcome


def with_member_id(name: str, person: str) -> str:
    """Return the name of a member of the chat who does not act as a Unix account."""
    return f"{name} (Slack {person})"


def is_named_by(author: str, accounts: Collection[str], person: str | None) -> bool:
    """Whether a recorded name stands for the person who has these accounts and this id.

    The bot's name stands for nobody, even where a Unix account has that name too.
    """
    if person and author.endswith(with_member_id("", person)):
        return True
    return author in accounts and author != _BOT
