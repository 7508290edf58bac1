"""Hiding secrets in command lines and log excerpts before they leave the node."""

import re
import shlex
from collections.abc import Sequence

MASK = "***"

# A language model's tokens are no secret.
_MODEL_TOKENS = ("eos", "bos", "pad", "unk", "sep", "cls", "mask", "max")
_TOKEN = "".join(rf"(?<!{word}[_ -])" for word in _MODEL_TOKENS) + "token"
# The name must end with the word, so that --max_tokens and --tokenizer keep their values.
_SECRET_NAME = (
    rf"(?:(?=token)(?<![_ -]per[_ -])(?<!s/){_TOKEN}"
    r"|secret|passw(?:or)?d|passphrase|credentials?|authorization|(?-i:_KEY|_PASS)"
    r"|(?:api|access|secret|private|auth|license|wandb|account)[_.-]?key(?:[_-]id)?)"
)
# A cut line may lack its closing quote, and JSON within JSON has its quotes escaped.
_VALUE = r"""(?:(?:Bearer|Basic|Token)\s+)?(?:\\?"[^"\n]*"?|'[^'\n]*'?|[^\s,;&"'}]+)"""
_NAMED = re.compile(rf"""({_SECRET_NAME}(?:\\?["'])?(?: *= *|:\s*)){_VALUE}""", re.IGNORECASE)
_FLAG = rf"""(?<![^\s"'])--?[\w.-]{{0,60}}{_SECRET_NAME}"""
# Tracebacks show a command as a list: ['--hf_token', '…'].
_AFTER_FLAG = re.compile(rf"""({_FLAG}(?:["'],)?\s+)(?!["']?-){_VALUE}""", re.IGNORECASE)
_WHOLE_ARGUMENT = re.compile(rf"([\w.+-]{{0,60}}{_SECRET_NAME}=).+", re.IGNORECASE | re.DOTALL)
_IN_URL = re.compile(r"(://[^\s/:]{0,200}:)[^\s/]+(?=@)")
_BY_SHAPE = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{16,}|sk-[\w-]{20,}|(?:xox\w|xapp)-[\w-]{6,}|gh[pousr]_\w{20,}"
    r"|github_pat_\w{20,}|glpat-[\w-]{16,}|wandb_v1_\w{20,}|(?:AKIA|ASIA)[A-Z0-9]{16})"
    r"|(?<=Bearer )[\w.~+/=-]{8,}|(?<=wandb login )[\w-]{40,}"
)


def mask(text: str) -> str:
    for pattern in (_IN_URL, _NAMED, _AFTER_FLAG):
        text = pattern.sub(rf"\1{MASK}", text)
    return _BY_SHAPE.sub(MASK, text)


def mask_command(arguments: Sequence[str]) -> str:
    """One line for a command. A secret that is a whole argument is hidden whatever it holds."""
    shown: list[str] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if re.fullmatch(_FLAG, previous, re.IGNORECASE) and not argument.startswith("--"):
            shown.append(MASK)
        elif named := _WHOLE_ARGUMENT.fullmatch(argument):
            shown.append(named[1] + MASK)
        else:
            masked = mask(argument)
            shown.append(shlex.quote(masked) if shown and " " in masked else masked)
    return " ".join(shown)
