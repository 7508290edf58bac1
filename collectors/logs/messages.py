"""Picks out the lines in which a program may say why it exits, as `sys.exit("no data")` does."""

import re
from collections.abc import Sequence

from collectors.host.masking import mask

MAX_TEXT_CHARS = 300

# A message is often printed onto the end of a bar, such as `… [00:08<42:41, 6.37it/s]`.
_BAR_END = re.compile(r"(?:it/s|s/it|[a-z]/s)[^\]]{0,200}\]")
_LOSS = re.compile(r"loss['\"]?\s?[:= ]\s?['\"]?-?\d")
# Bars, source code, warnings, and what libraries, launchers and schedulers print at an exit.
_NOISE = re.compile(
    r"^\s|^\W*$|%\||[━█]|warning|^\[?[wie]\d{3,4} |^\[w |^wandb:|^exception ignored "
    r"|^(?:srun|slurmstepd)|^traceback |^(?:failures|root cause|\[\d+\]).{0,40}:$| failed$"
    r"|childfailederror|calledprocesserror|processexitedexception"
)
_COMPLAINT = re.compile(
    r"\b(?:no|not|cannot|error|fail\w*|fatal|missing|invalid|abort\w*|diverg\w*|unable|empty"
    r"|exiting|stopping|giving up|too|must|bad|is nan)\b|n't\b"
)


def after_bar(line: str) -> str:
    """Return what follows the last progress bar on the line, or the whole line if it has none."""
    return _BAR_END.split(line)[-1] if "]" in line else line


def message_in(line: str, *, is_progress: bool) -> str | None:
    """Return the line's text if it could be a program's reason to exit, or else None."""
    # Nearly every line is a bar or gives a loss, so those are ruled out first and cheaply.
    if line.endswith("]") and "%|" in line:
        return None
    text = after_bar(line) if "/s" in line or "s/it" in line else line
    if _LOSS.search(lower := text.lower()) or _NOISE.search(lower):
        return None
    return None if is_progress and text == line and not is_complaint(text) else text


def is_complaint(message: str) -> bool:
    """Whether the message has a word that reports trouble."""
    return bool(_COMPLAINT.search(message.lower()))


def last_message(messages: Sequence[str]) -> str | None:
    """Return the message that most likely explains an exit, with secrets masked.

    It need not be the last. A buffered stdout is flushed after the message has gone to stderr.
    """
    chosen = [*filter(is_complaint, messages)] or messages
    return mask(chosen[-1].strip())[:MAX_TEXT_CHARS] if chosen else None
