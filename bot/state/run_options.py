"""Reads from a run's command line and paths the values that could tell it from similar runs.

A path, or a long value, is split into pieces, so that a name shows only the piece that differs.
"""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from bot.state.run import Run
from collectors.host.masking import MASK, mask


class Key(NamedTuple):
    """One piece of one option."""

    option: str  # a number for a positional argument
    piece: int  # counted from the end of the value
    # It says where the run works or writes, which usually repeats what its other options say.
    is_place: bool


Options = dict[Key, str]  # a flag without a value has an empty one

_MAX_WORDS = 200
_MAX_PIECES = 8
_MAX_NAME_CHARACTERS = 20
_MAX_VALUE_CHARACTERS = 32

_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")
_FLAG = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_ASSIGNMENT = re.compile(r"[+~]{0,2}([A-Za-z_][\w./@-]*)=(.*)", re.DOTALL)
_SETTING = re.compile(r"[A-Z_]+(?:\.[A-Z_0-9]+)+")  # as in Detectron's `SOLVER.BASE_LR 0.1`
_STARTS_A_SCRIPT = re.compile(r"(?:.*/)?(?:python|pypy|torchrun|accelerate|deepspeed|mpi|srun|uv)")
# These differ between runs without saying anything about the training.
_NOISE = re.compile(
    r"(?:.*[._])?(?:port|addr|address|host|hostname|endpoint|uuid|pid|timestamp|resume)"
    r"|(?:.*\.)?(?:(?:local|node|machine|global)_rank|(?:gpu|cuda|device)(?:_ids?)?"
    r"|(?:cuda_)?visible_devices|(?:rdzv|resume)_.*|dist_url|init_method)"
    r"|.*(?:run|job|wandb)[._]id",
    re.IGNORECASE,
)
_PLACE = re.compile(
    r"(?:.*[._])?(?:(?:out|output|save|log|logging|work|run|exp|root|results?|cache|tb|sweep"
    r"|ckpt|checkpoints?)[._]?(?:dir|path|folder|file|root)|out|output|ckpt|checkpoint|gpus|devices)"
    r"|o|log|save|load|(?:run|exp|experiment|wandb|job)[._]name",
    re.IGNORECASE,
)
# What tools add to the names of folders and files, so that it differs on every start.
_GENERATED = re.compile(
    r"run-20\d{6}_\d{6}-\w{8}|[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12,}|\btmp\w{8}\b"
    r"|20\d\d[-_.]?\d\d[-_.]?\d\d(?:[-_T]?\d{4,6})?|\d\d[-:_]\d\d[-:_]\d\d|\d{10,}|\bversion_\d+"
)
_EXTENSION = re.compile(r"\.(?:ya?ml|json|toml|gin|py|cfg|ini|txt|log|out)$")
_LONG_FRACTION = re.compile(r"-?\d+\.\d{7,}(?:e[-+]?\d+)?")
_BETWEEN_WORDS = re.compile(r"[_,]|-(?=[A-Za-z])")
# A name is typed back in commands, so it holds no spaces, quotes or markup.
_UNTYPABLE = re.compile(r"[^\w.,:=+%-]+")


def options_of(run: Run) -> Options:
    """Return the run's options in the order of its command, and then its paths. None is secret."""
    values: dict[str, str] = {}
    script, arguments = _script_and_arguments(run.command)
    folder, _, values["0"] = script.rpartition("/")
    for name, value in _named(arguments):
        values[name] = f"{values[name]},{value}" if values.get(name) else value
    options: Options = {}
    for name, value in values.items():
        options |= _pieces(name, value)
    part = run.parts[0]
    # A job's log is named after the job, whose id is shown anyway.
    log = None if run.job else next((log for log in part.logs if log.startswith("/")), None)
    output_dir = next(iter(part.output_dirs), None)
    for name, path in {"dir": run.workdir, "code": folder, "out": output_dir, "log": log}.items():
        if path and Key(name, 0, is_place=True) not in options:
            options |= _pieces(name, path, is_place=True)
    return options


def describe(options: Options) -> str:
    """Write options for a name, as in "lr=3e-4 seed=2"."""
    by_option: dict[str, list[str]] = {}
    for key, value in options.items():
        by_option.setdefault(key.option, []).insert(0, value)
    words = []
    for option, pieces in by_option.items():
        name = "" if option.isdecimal() else _short_name(option)
        words.append("=".join(filter(None, (name, "/".join(filter(None, pieces))))))
    return " ".join(filter(None, words))


def _script_and_arguments(command: str) -> tuple[str, list[str]]:
    """Return the script or module, and its arguments without those of Python or a launcher."""
    words = [word.replace("'", "").replace('"', "") for word in _WORD.findall(command)[:_MAX_WORDS]]
    if command.endswith("…"):  # the collector has cut the command, at a place that varies
        options = (n for n, word in enumerate(words) if word.startswith("-") or "=" in word)
        del words[max(options, default=len(words) - 1) :]
    start = next((n for n, word in enumerate(words) if not _ASSIGNMENT.fullmatch(word)), 0)
    variables, words = words[:start], words[start:]
    if not words or not _STARTS_A_SCRIPT.match(words[0]):
        return "", [*words[1:], *variables]
    for index, word in enumerate(words[1:], start=1):
        if word.endswith(".py") or words[index - 1] == "-m":
            return word, [*words[index + 1 :], *variables]
        if words[index - 1] == "-c":
            return "", [*words[index + 1 :], *variables]
    return "", [*words[1:], *variables]


def _named(arguments: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each value with the name of its option. The words after a flag are its values."""
    flag, position = None, 0
    for word in arguments:
        if named := _FLAG.fullmatch(word) or _ASSIGNMENT.fullmatch(word):
            name = named[1].replace("-", "_")
            flag = name if named[2] is None else None
            yield name, named[2] or ""
        elif _SETTING.fullmatch(word):
            flag = word
        elif flag:
            yield flag, word
        else:
            position += 1
            yield str(position), word


@lru_cache(maxsize=2048)  # most options are the same for every run of a sweep
def _pieces(option: str, value: str, *, is_place: bool = False) -> Mapping[Key, str]:
    """Return the pieces of one option, the last first. Noise and secrets have none."""
    # Incoming commands are masked already, but an earlier release may have stored this one.
    if _NOISE.fullmatch(option) or MASK in mask(f"{option}={value}"):
        return {}
    is_place = is_place or bool(_PLACE.fullmatch(option))
    if is_place:
        value = _GENERATED.sub("", value)
    pieces: list[str] = []
    for segment in _EXTENSION.sub("", value).split("/")[-_MAX_PIECES:]:
        if _LONG_FRACTION.fullmatch(segment):
            pieces.append(f"{float(segment):.4g}")
        elif len(text := _UNTYPABLE.sub("_", segment).strip("_")) > _MAX_VALUE_CHARACTERS:
            pieces += _BETWEEN_WORDS.split(text)
        else:
            pieces.append(text.strip("-.") if is_place else text)
    kept = [_short_value(piece) for piece in reversed(pieces) if piece]
    if not kept and not is_place:
        kept = [""]
    return {Key(option, n, is_place): piece for n, piece in enumerate(kept[: 2 * _MAX_PIECES])}


def _short_name(option: str) -> str:
    """Drop leading words, since the last say the most: `per_device_train_batch_size`."""
    name = option.partition("@")[0]
    while (
        len(name) > _MAX_NAME_CHARACTERS and len(rest := re.split(r"[._/]", name, maxsplit=1)) > 1
    ):
        name = rest[1]
    return name[:_MAX_NAME_CHARACTERS]


def _short_value(value: str) -> str:
    if len(value) <= _MAX_VALUE_CHARACTERS:
        return value
    half = _MAX_VALUE_CHARACTERS // 2
    return f"{value[: half - 1]}…{value[-half:]}"
