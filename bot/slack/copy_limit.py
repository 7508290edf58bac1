"""Limits how much of Slack's time and rate limits goes to people's direct copies of messages."""

import time
from collections import deque

from bot.delivery.outbox import NotDeliveredError

# How many calls, in how many seconds. The outbox makes one call at a time, so a long row of posts
# would delay the next alert. Slack allows 50 edits a minute, and alerts need most of them.
_POSTS = (5, 1.0)
_EDITS = (8, 30.0)


class CopyLimit:
    """Counts the recent posts and edits of copies."""

    def __init__(self) -> None:
        self._posts: deque[float] = deque(maxlen=_POSTS[0])
        self._edits: deque[float] = deque(maxlen=_EDITS[0])

    def reserve(self, *, is_edit: bool) -> None:
        """Count one call, or raise a `NotDeliveredError` that holds back no other message."""
        recent, (most, window_s) = (self._edits, _EDITS) if is_edit else (self._posts, _POSTS)
        now = time.monotonic()
        if len(recent) == most and (wait_s := recent[0] + window_s - now) > 0:
            raise NotDeliveredError("Other messages go first.", wait_s)
        recent.append(now)
