"""Recognises a shell's prompt among a pane's lines. What follows a prompt is not a run's output."""

import re
from collections.abc import Sequence

_COMMON = re.compile(
    r"(?:\(\S{1,80}\) ){0,2}(?:"
    # `ana@box:~/work$ `, `(env) [ana@box work]$ `, or fish's `ana@box ~/work (main) [1]> `
    r"(?:\[?[\w.-]{1,40}@[\w.-]{1,80}(?:[: ][^$#%]{0,200})?(?:[$#%]|(?<![-= ])>)"
    # `bash-5.2# `, `$ ` or `➜  work`
    r"|-?\w{0,4}sh-[\d.]{1,8}[$#]|[$\u276f\u279c]|[#%]$)(?: |$)"
    # The first line of a prompt that is drawn in a frame. A table's frame has a longer rule.
    r"|[╭┌]─{1,2}[^─])"
)
_MARK = r"(?:[$#%»λ\u276f\u279c]|(?<![-=])>)"  # the character with which a prompt ends
_UP_TO_MARK = re.compile(rf".{{0,200}}?{_MARK}(?= )")
_ENDS_IN_MARK = re.compile(rf"(?!.*(?:Error|Exception)).{{0,200}}{_MARK}")
_NUMBERS = re.compile(r"\d+")


def is_common_prompt(line: str) -> bool:
    """Whether the line begins like one of the usual shells' default prompts."""
    return bool(_COMMON.match(line))


class Prompt:
    """One pane's prompt, learned from the line on which `command` was typed, if there is one."""

    def __init__(self, lines: Sequence[str] = (), command: str = "") -> None:
        self._text: str | None = None
        self._first_word_above: list[str] = []
        for index in reversed(range(len(lines))):
            before, found, _ = lines[index].rpartition(command)
            if found and (prompt := _UP_TO_MARK.match(before)):
                self._text = _without_numbers(prompt[0])
                # Such a prompt, as starship draws it, has the folder on the line above.
                if index and not prompt[0].isascii() and len(prompt[0]) == 1:
                    self._first_word_above = lines[index - 1].split()[:1]
                return

    def find(self, lines: Sequence[str]) -> int | None:
        """Return where the first prompt begins, in the lines printed since a run was last alive."""
        for index, line in enumerate(map(str.rstrip, lines)):
            is_learned = self._text and _without_numbers(f"{line} ").startswith(f"{self._text} ")
            is_waiting = index == len(lines) - 1 and _ENDS_IN_MARK.fullmatch(line)
            if is_learned or is_waiting or is_common_prompt(line):
                above = lines[index - 1].split()[:1] if index else None
                return index - 1 if above and above == self._first_word_above else index
        return None


def _without_numbers(text: str) -> str:
    """A prompt may show the time, or count its commands."""
    return _NUMBERS.sub("0", text)
