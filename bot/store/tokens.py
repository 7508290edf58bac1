"""Generates and keeps the bot's access tokens, when the configuration sets none."""

import os
import secrets
from pathlib import Path

from bot.store.database import StateError


def stored_token(state_dir: Path, name: str) -> str:
    """Return the named token. It is generated on first use, in a file private to this user."""
    path = state_dir / name
    try:
        if not path.exists() or not path.read_text().strip():
            handle = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            with os.fdopen(handle, "w") as file:
                print(secrets.token_urlsafe(32), file=file)
        return path.read_text().strip()
    except OSError as error:
        raise StateError(
            f"Cannot keep a token in {path}: {error.strerror}. Fix that, or set server.{name}."
        ) from None
