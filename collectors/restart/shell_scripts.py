"""Reads a shell script far enough to say whether it does anything once a command has ended.

This is no shell parser. Whatever it does not understand counts as doing something.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import PurePath

from collectors.runs import commands

_TOKEN = re.compile(
    r"""(?P<comment>\#[^\n]*+)
      | (?P<redirection>[0-9&]?+(?:>>|>&|<&|>\||<<<|<<-?|[<>]))
      | (?P<operator>&&|\|\||[;&|()\n])
      | (?P<word>(?:'[^']*+'|"(?:[^"\\]|\\.)*+"|\\.|\$\([^()]*+\)|`[^`]*+`|[^\s;&|()<>])++)""",
    re.VERBOSE | re.DOTALL,
)
_ASSIGNMENT = re.compile(r"\w+=")
_UNKNOWN = re.compile(r"[$`*?~]")  # the shell replaces a word that has one of these
_SUBSTITUTION = re.compile(r"(?:\$\(|`)(?!\s*(?:date|hostname)\b)")
_PROMPT = re.compile(r"(exec )?((\S*/)?(ba|z)sh|\$SHELL)( -[il]+)?")  # keeps a tmux pane open
_KEYWORDS = frozenset({"if", "then", "elif", "else", "fi", "esac", "do", "{", "}", "!", "time"})
_HARMLESS = frozenset(
    {"echo", "printf", "date", "exit", "true", "false", ":", "wait", "sleep", "tail", "disown"}
    | {"[", "[[", "test", "deactivate", "nvidia-smi", "read"}
)
_SETUP = frozenset({"cd", "export", "unset", "set", "source", ".", "module", "mkdir", "ulimit"})


@dataclass(frozen=True)
class _Statement:
    """One simple command, without its variables, redirections and leading keywords."""

    words: list[str]
    in_background: bool
    is_harmless: bool  # it only prints, waits or exits

    @property
    def name(self) -> str:
        return self.words[0] if self.words else ""


def goes_on_after(script: str, argv: Sequence[str]) -> bool:
    """Whether the script may do more than print and exit, once the command `argv` has ended."""
    statements = list(_statements(script))
    if any(each.name == "trap" and {"EXIT", "ERR", "0"} & {*each.words} for each in statements):
        return True
    doing = [index for index, each in enumerate(statements) if not each.is_harmless]
    # A command that has executed another program, as a wrapper does, cannot be found by its words.
    places = [index for index in doing if _may_be(statements[index], argv)] or [
        index for index in doing if statements[index].name not in _SETUP
    ]
    return not places or any(_acts_after(statements, index) for index in places)


def _acts_after(statements: list[_Statement], index: int) -> bool:
    later = statements[index + 1 :]
    if statements[index].in_background and all(each.name != "wait" for each in statements[:index]):
        # Until it waits, the script starts its other commands whether or not this one has ended.
        later = list(dropwhile(_only_starts_more, later))
    return not all(each.is_harmless for each in later)


def _only_starts_more(statement: _Statement) -> bool:
    is_quick = statement.is_harmless or statement.name in ("done", *_SETUP)
    return statement.name != "wait" and (statement.in_background or is_quick)


def _may_be(statement: _Statement, argv: Sequence[str]) -> bool:
    """Whether the statement may be the one that started the process."""
    words, program = statement.words, commands.program(argv)
    names = [PurePath(word).name.removesuffix(".py") for word in words]
    given = {PurePath(word).name for word in argv}
    if program in names:
        words = words[names.index(program) :]
    elif not any(map(_UNKNOWN.search, words[:2])):
        return False
    return all(PurePath(word).name in given for word in words if not _UNKNOWN.search(word))


def _statements(script: str) -> Iterator[_Statement]:
    words: list[str] = []
    redirection, writes_a_file = "", False
    for token in _TOKEN.finditer(script.replace("\\\n", " ") + "\n"):
        if token["redirection"]:
            redirection = token[0]
        elif token["word"] and redirection:
            writes_a_file |= redirection.lstrip("012&") in (">", ">|") and token[0] != "/dev/null"
            redirection = ""
        elif token["word"]:
            words.append(token[0])
        elif token["operator"] and words:
            yield _statement(words, in_background=token[0] == "&", writes_a_file=writes_a_file)
            words, redirection, writes_a_file = [], "", False


def _statement(raw: list[str], *, in_background: bool, writes_a_file: bool) -> _Statement:
    proper = dropwhile(lambda word: word in _KEYWORDS or _ASSIGNMENT.match(word), raw)
    words = [re.sub(r"""["'\\]""", "", word) for word in proper]
    # A new file may be another program's sign that the training is over, unless it is a note of
    # the exit status or of the process's id.
    leaves_a_sign = writes_a_file and not any("$?" in word or "$!" in word for word in words)
    opens_a_prompt = bool(_PROMPT.fullmatch(" ".join(words)))
    is_harmless = (
        (not words or words[0] in _HARMLESS or opens_a_prompt)
        and not leaves_a_sign
        and not any(map(_SUBSTITUTION.search, raw))
    )
    return _Statement(words, in_background, is_harmless)
