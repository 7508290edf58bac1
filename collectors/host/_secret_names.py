"""Decides, from the words of a name and from its value, whether an option holds a secret.

Training code uses "token", "key" and "pass" for ordinary things. Where a name could mean either,
the value decides: `--target_key answer` stays readable, and `--target_key 9fK2…` does not.
"""

import re
from enum import Enum, auto

from collectors.host._secret_shapes import MASK, is_random, words


class Secrecy(Enum):
    """Which values of a name are masked."""

    NEVER = auto()
    IF_RANDOM = auto()
    UNLESS_PLAIN = auto()  # all but plain words, short numbers, paths and a model's special tokens
    ALWAYS = auto()


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SECRET = _set(
    "password passwords passw passwd passphrase passcode secret secrets credential credentials"
    " creds authorization cookie cookies webhook bearer jwt"
)
_AMBIGUOUS = _set("token tokens key keys auth pass pw pwd pat cred sig signature sas otp hmac psk")
# Beside one of these words, an ambiguous word means a secret.
_ACCESS = _set(
    "api access secret private auth oauth license licence account client app master admin root"
    " signing encryption session refresh security subscription service bot deploy write login user"
    " db database sql mysql pg postgres redis mongo smtp mail ftp ssh proxy registry storage"
    " hf huggingface hub wandb comet neptune mlflow clearml kaggle ngc github gh gitlab git slack"
    " openai anthropic claude gemini google azure aws gcp cohere mistral groq together deepseek"
)
# Directly before an ambiguous word, these name a part of the model or of its data.
_TRAINING = _set(
    "eos bos eod eot pad unk sep cls mask max min num n per s ms sec start end stop special image"
    " video audio prefix middle suffix class placeholder initializer instance"
    " next last first new total"
    " metric monitor loss reward score sort group label text input output target prompt cache"
    " model partition primary missing unexpected public forward backward"
)
# A name that ends with one of these describes a secret, and does not hold it.
_DESCRIPTIONS = _set(
    "file path dir folder name names env var type mode method format len length size count dim"
    " error exception warning timeout ttl expiry required enabled host port user username ids"
)
_ALIASES = _set("value val str string url uri header hex b base")  # `b` is from `b64`
# Names that are written without separators, such as PGPASSWORD and apikey.
_JOINED = re.compile(
    rf"(.*?)(password|passwd|secret)|({'|'.join(sorted(_ACCESS))})(token|key|pass|pwd|auth)"
)
# Every secret's name contains one of these. Most names do not, and are dismissed by this search.
_HINT = re.compile("|".join(sorted({*_SECRET, *_AMBIGUOUS, "code", "sessionid"})))
_SECRET_IN_QUERY = _set("key sig signature code auth pass pw pwd token hmac sas rlkey sessionid")
_MAX_NAME_CHARACTERS = 80

# A switch, a reference to a variable, or a model's special token such as `<|user|>`.
_NO_VALUE = re.compile(r"(?i:true|false|none|null)|\$\{?[A-Z_]+\}?|\$\{oc\.env:\w+\}?|<[a-z_|/]+>|")
_PLAIN_WORD = r"(?:[A-Z]?[a-z]{1,14}+|[A-Za-z]{1,4}+[0-9]{0,2}+|[0-9]{1,6}+[a-zA-Z%]{0,2}+)"
_PLAIN = re.compile(rf"[\W_]*+(?:{_PLAIN_WORD}(?:[\W_]++|$))*+")
_PATH = re.compile(r"(?:~|\.{0,2})/[\w./-]*\.[a-z]{2,5}")


def secrecy(name: str, *, in_query: bool = False) -> Secrecy:
    """Return which values of the name are masked. `in_query` means that it is in a URL's query."""
    name = name[-_MAX_NAME_CHARACTERS:]
    if not _HINT.search(name.lower()) or name in ("PWD", "OLDPWD"):
        return Secrecy.NEVER
    parts = _name_words(name)
    while len(parts) > 1 and parts[-1] in _ALIASES:
        parts.pop()
    if not parts or parts[-1] in _DESCRIPTIONS:
        return Secrecy.NEVER
    if parts[-1] in _SECRET or (in_query and parts[-1] in _SECRET_IN_QUERY):
        return Secrecy.ALWAYS
    if parts[-1] in _AMBIGUOUS:
        return _ambiguous_secrecy(parts, is_variable=name.isupper())
    if _SECRET.intersection(parts):
        return Secrecy.UNLESS_PLAIN
    if _AMBIGUOUS.intersection(parts):
        return Secrecy.UNLESS_PLAIN if _ACCESS.intersection(parts) else Secrecy.IF_RANDOM
    return Secrecy.NEVER


def _name_words(name: str) -> list[str]:
    parts: list[str] = []
    # Without its digit, `s3` would read as the `s` of "tokens per s".
    for word in words(re.sub(r"(?i)(?<![a-z])s3", "aws", name)):
        if joined := _JOINED.fullmatch(word):
            parts += filter(None, joined.groups())
        elif not word.isdigit():
            parts.append(word)
    return parts


def _ambiguous_secrecy(parts: list[str], *, is_variable: bool) -> Secrecy:
    """Return the secrecy of a name that ends with an ambiguous word."""
    *earlier, last = parts
    before = earlier[-1] if earlier else None
    if before in _TRAINING:
        return Secrecy.IF_RANDOM
    if last in ("tokens", "keys"):
        return Secrecy.UNLESS_PLAIN if before in _ACCESS else Secrecy.IF_RANDOM
    if before in _ACCESS or (is_variable and last in ("token", "key", "pass")):
        return Secrecy.ALWAYS
    return Secrecy.ALWAYS if parts in (["token"], ["pass"]) else Secrecy.UNLESS_PLAIN


def is_secret(level: Secrecy, value: str) -> bool:
    """Return whether the value, given without its quotes, is masked under such a name."""
    if level is Secrecy.NEVER or value == MASK or _NO_VALUE.fullmatch(value):
        return False
    if level is Secrecy.ALWAYS:
        return True
    if _PATH.fullmatch(value):
        return False
    if level is Secrecy.IF_RANDOM:
        return is_random(value)
    return not _PLAIN.fullmatch(value)
