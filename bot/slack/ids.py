"""Recognises the kinds of Slack id by their form."""

import re

_CHANNEL_ID = re.compile(r"[CGD][A-Z0-9]+")


def is_channel_id(channel: str) -> bool:
    """Return whether `channel` is an id, such as C024BE91L, and not a name, such as #alerts."""
    return _CHANNEL_ID.fullmatch(channel) is not None


def is_direct_channel(channel: str) -> bool:
    """Return whether `channel` is the id of a direct-message conversation."""
    return channel.startswith("D")


def is_group_id(entry: str) -> bool:
    """Return whether `entry` is a user group's id, and not a member's id or an email."""
    return entry.startswith("S") and "@" not in entry
