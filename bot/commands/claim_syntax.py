"""Reads what people type after `claim` and `release`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches

from bot.commands.base import CommandError
from bot.commands.lists import count_and_model
from bot.commands.lookup import find_node
from bot.engine import Engine
from bot.state.availability import is_model
from bot.state.cluster import Cluster
from bot.state.node import GpuState, Node
from bot.text.cards import shorten, strip_control_chars
from collectors.common.units import parse_duration

_EXAMPLES = "`/gpus claim gpu1 0-3 8h`, or `/gpus claim 2 8h` for any two GPUs"
_MAX_NOTE_CHARACTERS = 100
_TERM = r"(\d*\.?\d+) ?([a-z]+)"  # as in "8h" or "8 hours"
_DURATION = re.compile(rf"(?<!\S)(?:for )?(?P<all>(?:{_TERM})+)[,:]?(?!\S)", re.IGNORECASE)
_NEXT_TERM = re.compile(rf" {_TERM}(?!\S)")  # lower case only, since a note may start "350M"
_INDEXES = re.compile(r"(\d{1,4})(?:-(\d{1,4}))?")
_COUNT_AND_MODEL = re.compile(r"(?<!\S)(\d{1,2})[x×](?=\w)", re.IGNORECASE)  # as in "2xA100"


@dataclass(frozen=True)
class NamedGpus:
    """Certain GPUs of one node."""

    node: Node
    gpus: list[GpuState]


@dataclass(frozen=True)
class AnyGpus:
    """A number of GPUs, all on one node."""

    count: int
    model: str  # empty for any model
    on: Node | None = None  # the only node that will do


@dataclass(frozen=True)
class ClaimRequest:
    """What someone has asked to claim."""

    wanted: NamedGpus | AnyGpus
    length_s: float
    note: str


def parse_claim(engine: Engine, words: Sequence[str], near: str = "") -> ClaimRequest:
    """Parse `NODE GPUS DURATION [NOTE]` or `[N] [MODEL] [on NODE] DURATION [NOTE]`.

    A list of GPUs with no node means the node `near`, or else the only node that has GPUs.
    """
    cluster = engine.cluster
    models = {gpu.name for node in cluster.nodes.values() for gpu in node.gpus}
    before, length_s, note = _split_at_duration(" ".join(words), models)
    subject = _COUNT_AND_MODEL.sub(r"\1 ", before).split()
    if not subject:
        raise CommandError(f"Say which GPUs you want, as in {_EXAMPLES}.")
    wanted: NamedGpus | AnyGpus
    if not _names_node(cluster, subject[0]) and _is_count_or_model(subject, models):
        if on := find_node(cluster, subject[-1]):
            subject = [word for word in subject[:-1] if word.lower() != "on"]
        wanted = AnyGpus(*count_and_model(engine, subject), on)
    else:
        node, gpus = node_and_gpus(cluster, subject, near)
        if not gpus and len(node.gpus) > 1:
            raise CommandError(
                f"Say which GPUs of {node.name} you want: `0`, `0,1`, `0-3` or `all`, as in "
                f"`/gpus claim {node.name} 0 8h`."
            )
        wanted = NamedGpus(node, gpus or _gpus_named(node, "all"))
    return ClaimRequest(wanted, length_s, shorten(strip_control_chars(note), _MAX_NOTE_CHARACTERS))


def node_and_gpus(
    cluster: Cluster, words: Sequence[str], near: str = ""
) -> tuple[Node, list[GpuState]]:
    """Parse `NODE [GPUS]`, `NODE:GPUS` or `GPUS`. The list is empty if no GPU is named."""
    name, _, attached = words[0].partition(":")
    if node := find_node(cluster, words[0]):
        rest = words[1:]
    elif node := find_node(cluster, name):
        rest = [attached, *words[1:]]
    elif re.fullmatch(r"(gpus? )?\d[\d,\-– ]*", " ".join(words), re.IGNORECASE):
        node, rest = _implied_node(cluster, words, near), words
    else:
        guesses = get_close_matches(name, list(cluster.nodes), n=1)
        hint = f" Did you mean `{guesses[0]}`?" if guesses else ""
        raise CommandError(
            f"No node or GPU model is named `{name}`, so nothing was changed.{hint} "
            "`/gpus` lists them."
        )
    text = " ".join(rest).strip()
    return node, _gpus_named(node, text) if text else []


def _split_at_duration(text: str, models: set[str]) -> tuple[str, float, str]:
    """Return the text before the first duration, its seconds, and the text after it."""
    for found in _DURATION.finditer(text):
        if any(is_model(model, found["all"]) for model in models):  # as in "4090D"
            continue
        with suppress(ValueError):
            seconds, end = parse_duration(found["all"]), found.end()
            if more := _NEXT_TERM.match(text, end):  # as in "1h 30m"
                with suppress(ValueError):
                    if (part_s := parse_duration(more[0])) < parse_duration(f"1{found[3]}"):
                        seconds, end = seconds + part_s, more.end()
            return text[: found.start()], seconds, text[end:].strip()
    raise CommandError(
        f"Say which GPUs you want and for how long (`90m`, `8h` or `2d`), as in {_EXAMPLES}."
    )


def _names_node(cluster: Cluster, word: str) -> bool:
    return bool(find_node(cluster, word) or find_node(cluster, word.partition(":")[0]))


def _is_count_or_model(words: Sequence[str], models: set[str]) -> bool:
    """Whether the words ask for any GPUs, as `2` and `a100` do, and `0`, `0,1` and `1 2` do not."""
    if len(words) > 1 and all(re.fullmatch(r"\d,?", word) for word in words):
        return False
    first = words[0].lower()
    if first == "gpu":
        return False
    is_count = re.fullmatch(r"[x×]?[1-9]\d*[x×]?", first) is not None
    return is_count or (first != "0" and any(is_model(model, first) for model in models))


def _implied_node(cluster: Cluster, words: Sequence[str], near: str) -> Node:
    nodes = {name: node for name, node in cluster.nodes.items() if node.gpus}
    if near in nodes:
        return nodes[near]
    if len(nodes) == 1:
        return next(iter(nodes.values()))
    example = f"{next(iter(nodes), 'gpu1')} {' '.join(words)}"
    raise CommandError(f"Name the node before its GPUs, as in `{example}`. Nothing was changed.")


def _gpus_named(node: Node, text: str) -> list[GpuState]:
    """Parse a list of indexes, ranges and UUIDs, such as `0-2,5`, or `all`."""
    listed = [gpu for gpu in node.gpus if not gpu.is_missing]
    if not listed:
        raise CommandError(f"{node.name} has no GPUs, so nothing was changed.")
    uuids: set[str] = set()
    for word in re.sub(r" ?[-–] ?", "-", text).replace(",", " ").lower().split():
        if word not in ("gpu", "gpus", "and"):
            uuids.update(gpu.uuid for gpu in _gpus_of_word(node, listed, word))
    return [gpu for gpu in node.gpus if gpu.uuid in uuids]


def _gpus_of_word(node: Node, listed: list[GpuState], word: str) -> list[GpuState]:
    if word == "all":
        return listed
    if by_uuid := [gpu for gpu in node.gpus if gpu.uuid.lower() == word]:
        return by_uuid
    if found := _INDEXES.fullmatch(word.removeprefix("gpu")):
        first, last = sorted((int(found[1]), int(found[2] or found[1])))
        gpus = [gpu for gpu in listed if first <= gpu.index <= last]
        if len(gpus) > last - first:
            return gpus
    indexes = ", ".join(str(gpu.index) for gpu in listed)
    raise CommandError(
        f"{node.name} has no GPU `{word}`, so nothing was changed. Its GPUs are {indexes}."
    )
