"""Hides secrets in command lines and log excerpts before they leave the node.

A secret is found by its name (`_secret_names`), by its shape (`_secret_shapes`) or by its place in
a URL (`_secret_urls`). This module finds the names and their values in text. The text is untrusted,
so every search takes linear time.
"""

import re
import shlex
from collections.abc import Sequence

from collectors.host import _secret_shapes as shapes
from collectors.host._secret_names import Secrecy, is_secret, secrecy
from collectors.host._secret_urls import mask_urls

MASK = shapes.MASK

# A name, and what separates it from its value.
_NAME = re.compile(
    r"""(?<![\w.-])(?:
        (?P<flag>-[\w.-]++) (?:\\?["'],)? \s++ (?!\\?["']?--|-\w?(?:\s|$)|[=:]\s)  # also in a list
      | (?P<name>[\w.-]++) (?:\\?["']\]?)?
        (?: [ ]*+=(?!=)(?:[ ]++(?!-))? | [ ]*+:(?!//|:)[ \t]*+
          | [ ]\.{3,}+[ ] )  # Megatron prints its options as `name ...... value`
      # These are weaker signs of a value: `password is …`, `('x-api-key', …)` and `<password>…`.
      | (?P<loose>[\w.-]++) (?: [ ](?:is|provided):?[ ] | ["'],[ ]?(?=["']) | >(?=\w) )
    )""",
    re.VERBOSE | re.ASCII,
)
# A truncated line may lack its closing quote.
_VALUE = re.compile(
    r"""(?:(?i:Bearer|Basic|Token|Key|ApiKey|Bot)[ ]++(?!-))?(?:
        '"'"'(?P<in_shell>[^'\n]*+)(?:'"'"')?  # single quotes within single quotes
      | \\"(?P<in_json>(?:[^"\\\n]|\\(?!"))*+)(?:\\")?  # JSON within JSON
      | b?"(?P<double>(?![\s,}\]])(?:[^"\\\n]|\\.)*+)"?
      | b?'(?P<single>(?![\s,}\]])[^'\n]*+)'?
      | \[(?P<list>[^\]\n]*+)\]?
      # Punctuation is part of the value, unless it ends a word or starts the next `name=`.
      | (?P<bare>(?![{(]["'])(?:[^\s"',;&})\]\\]|\\(?!")
          | [,;&})\]]{1,8}+(?![\s"']|$|[\w.-]{1,40}+=)|["'](?=\w))++)
    )""",
    re.VERBOSE,
)
_COOKIES = re.compile(r"""(?P<bare>[^\s"'=]++=[^\s"';]*+(?:; ?[^\s"';]++)*+)""")
_PREVIOUS_WORD = re.compile(r"[A-Za-z]+[ /]\Z")
# Only this much of a value is judged, or `key=key=key=…` would take quadratic time.
_MAX_JUDGED_CHARACTERS = 160
# Secrets that are known by the words before them, which are not a name.
_AFTER_WORDS = re.compile(
    r"(Bearer (?=[\w.~+/=-]{0,20}?[0-9A-Z])(?=[\w.~+/=-]{8})"
    r"|(?:wandb|swanlab) login (?:--\w{1,12} )?(?=[\w-]{20})|sshpass -p ?|authtoken (?=\w{20})"
    r"|aws configure set \w{0,20}(?:key|token) "
    r"|(?:docker|podman|registry) login (?:\S{1,80} ){0,5}?-p |redis-cli (?:\S{1,80} ){0,6}?-a "
    r"|mysql(?:dump)? (?:\S{1,80} ){0,6}?-p"
    r"|curl (?:\S{1,200} ){0,8}?(?:-u|--user) ['\"]?[\w.@$-]{0,80}:)"
    r"""(?:'[^'\n]{1,200}'|"[^"\n]{1,200}"|[^\s"']++)"""
)
_MAX_PASSES = 4
_FLAG = re.compile(r"-[\w.-]+")
_SETTING = re.compile(r"[A-Za-z0-9]++(?:[._][A-Za-z0-9]++)++")  # as in `--opts DB.PASSWORD value`
_ASSIGNMENT = re.compile(r"([\w.+-]+)=(.+)", re.DOTALL)
_SHELL_OPTION = re.compile(r"-[a-z]{0,3}c")  # as in `sh -c` and `bash -lc`


def mask(text: str) -> str:
    """Return the text with everything that looks like a secret replaced by `MASK`."""
    # Masking a value removes its quotes, which can change how the rest is read. Repeating until
    # nothing changes means that the bot's masking does not alter what a collector has masked.
    for _ in range(_MAX_PASSES):
        before = text
        text = _AFTER_WORDS.sub(rf"\1{MASK}", mask_urls(shapes.mask_formats(text)))
        text = shapes.mask_random_strings(_mask_named_values(text))
        if text == before:
            break
    return text


def mask_command(arguments: Sequence[str]) -> str:
    """Join a command's arguments into one line, with secrets masked.

    A secret that fills an argument is masked whole, even if it contains spaces or quotes.
    """
    shown: list[str] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        named = None if _SHELL_OPTION.fullmatch(previous) else _ASSIGNMENT.fullmatch(argument)
        if _follows_secret_flag(previous, argument):
            shown.append(MASK)
        elif named and is_secret(secrecy(named[1]), named[2]):
            shown.append(f"{named[1]}={MASK}")
        elif shown and " " in argument:
            shown.append(shlex.quote(mask(argument)))
        else:
            shown.append(argument)
    return mask(" ".join(shown))


def _follows_secret_flag(previous: str, argument: str) -> bool:
    if argument.startswith("--"):
        return False
    if _SETTING.fullmatch(previous) and secrecy(previous) is Secrecy.ALWAYS:
        return not argument.startswith(("-", "=", ":", "...")) and is_secret(
            Secrecy.ALWAYS, argument
        )
    return bool(_FLAG.fullmatch(previous)) and is_secret(secrecy(previous), argument)


def _mask_named_values(text: str) -> str:
    pieces: list[str] = []
    done = 0
    for named in _NAME.finditer(text):
        if named.start() < done or (level := _secrecy_in_text(named)) is Secrecy.NEVER:
            continue
        start = named.end()
        judged_end = start + _MAX_JUDGED_CHARACTERS
        is_cookie = "cookie" in named[0].lower() and _COOKIES.match(text, start, judged_end)
        pattern = _COOKIES if is_cookie else _VALUE
        judged = pattern.match(text, start, judged_end)
        if judged and is_secret(level, judged[judged.lastgroup or 0]):
            pieces += text[done:start], MASK
            done = (pattern.match(text, start) or judged).end()
    return "".join(pieces) + text[done:]


def _secrecy_in_text(named: re.Match[str]) -> Secrecy:
    text, start, name = named.string, named.start(), named[named.lastgroup or 0]
    level = secrecy(name, in_query=text.endswith(("?", "&", "&amp;"), 0, start))
    if level is not Secrecy.NEVER and name.isalpha() and not named[0].endswith("="):
        # In prose, the previous word is part of the name: `API key: …`, `ms/token: …`.
        previous = _PREVIOUS_WORD.search(text[max(start - 16, 0) : start])
        level = secrecy(previous[0] + name) if previous else level
    if named["loose"] and level is not Secrecy.NEVER:
        return Secrecy.UNLESS_PLAIN if level is Secrecy.ALWAYS else Secrecy.IF_RANDOM
    return level
