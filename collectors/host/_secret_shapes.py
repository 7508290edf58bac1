"""Recognises a secret by its value alone: a provider's format, or a long random string."""

import re

MASK = "***"

# Each format starts with a fixed prefix and repeats possessively, so the search is linear in time.
_FORMATS = (
    r"(?:hf|api_org|gsk|r8|npm|rpa|csk|wandb_v1)_[A-Za-z0-9]{16}\w*+",
    # OpenAI, Anthropic, DeepSeek and others. A name such as `sk-learn-baseline` is not a key.
    r"sk-(?![a-z]{1,12}-[a-z]{1,12}-[a-z]{1,12}\b)[\w-]{20,}+",
    r"[sr]k_(?:live|test)_\w{16,}+",  # Stripe
    r"(?:xox\w|xapp)[.-][\w.-]{6,}+",  # Slack
    r"(?:gh[pousr]|github_pat|wandb_v1|dckr_pat|do[opr]_v1|lsv2_(?:pt|sk)|tgp_v1)_[\w-]{20,}+",
    r"gl(?:pat|dt|rt|ptt|cbt)-[\w.-]{16,}+",  # GitLab
    r"(?:nvapi|xai|pplx|tvly|pypi|GOCSPX|local|key)-(?=[\w-]{0,40}?[A-Za-z0-9]{24})[\w-]{28,}+",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}",  # AWS
    r"AIza[\w-]{30,}+|ya29\.[\w.-]{20,}+",  # Google
    r"(?:dapi|sk_|KGAT_)[0-9a-f]{32,}+",  # Databricks, ElevenLabs and Kaggle
    r"hv[sb]\.[\w-]{20,}+",  # Vault
    r"SG\.[\w-]{20,}+[\w.-]*+",  # SendGrid
    r"eyJ[\w-]{16,}+[\w.+/=-]*+",  # a JSON Web Token, or Neptune's token, which is JSON in base64
    r"(?:bot)?[0-9]{8,10}:AA[\w-]{30,}+",  # Telegram
)
_FORMAT = re.compile(rf"(?:\b|(?<=%3D)|(?<=\\n))(?:{'|'.join(_FORMATS)})", re.ASCII)
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----(?:[^-]|-(?!-))*+(?:-----END [A-Z ]+-----)?"
)
# A string that continues a path is left out, and so is a C++ symbol, which starts with `_Z`.
_LONG_STRING = re.compile(r"(?<![\w+/.~-])(?!_Z)[\w+/-]{24,}+={0,2}", re.ASCII)
_UNBROKEN = re.compile(r"[A-Za-z0-9]{16}")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
# The "words" of random base64 average 2 characters, and those of a name in camelCase 4 or more.
_MAX_RANDOM_WORD_LENGTH = 3
_MIN_RANDOM_CAPITALS = 0.18  # their share is about 0.4 in random base64


def words(name: str) -> list[str]:
    """Split a name at punctuation and camelCase, into lower-case words and numbers."""
    return [word.lower() for word in _WORD.findall(name)]


def is_random(value: str) -> bool:
    """Return whether the value looks generated. A hash does, so it is no proof of a secret."""
    if len(value) < 16 or not (parts := _WORD.findall(value)):
        return False
    if re.fullmatch(r"[0-9a-fA-F-]{20,}", value):
        return True
    mean_length = sum(map(len, parts)) / len(parts)
    return mean_length < _MAX_RANDOM_WORD_LENGTH and bool(_UNBROKEN.search(value))


def mask_formats(text: str) -> str:
    """Mask private keys, and tokens in a provider's format."""
    return _FORMAT.sub(MASK, _PRIVATE_KEY.sub(MASK, text))


def mask_random_strings(text: str) -> str:
    """Mask long random strings of both cases. Hashes and UUIDs have one case, so they stay."""
    return _LONG_STRING.sub(lambda found: MASK if _is_random_key(found[0]) else found[0], text)


def _is_random_key(text: str) -> bool:
    if text.startswith("/") and len(text) != 40:  # an AWS secret key has 40, and may start so
        return False
    fewest = _MIN_RANDOM_CAPITALS * len(text)
    return min(sum(map(str.isupper, text)), sum(map(str.islower, text))) > fewest and is_random(
        text
    )
