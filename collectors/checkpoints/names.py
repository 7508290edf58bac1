"""What the names of files and folders say."""

import re
from collections.abc import Iterable

SENTINEL = "checkpoint-is-incomplete.txt"
TRAINER_STATE = "trainer_state.json"
ORBAX_TEMPORARY = ".orbax-checkpoint-tmp"
ORBAX_MARKERS = frozenset({"_CHECKPOINT_METADATA", "commit_success.txt"})

_EXTENSION = re.compile(r"\.(pth\.tar|pt|pth|ckpt|safetensors|cpt|chk|keras|h5|hdf5|pkl|bin)$")
_TEMPORARY = re.compile(
    r"^\.?te?mp[-_.]|^\.tmp|[._-](?:te?mp|partial|incomplete)(?=\.[a-z]|$)|\.part$|\.te?mp[-._]?\w*$"
)
_COUNT = (
    r"[1-9]\d{0,2}(?:[_,]\d{3}){1,5}(?![a-z\d]|\.\d)"
    r"|\d{1,9}(?:\.\d{1,3})?(?:[kmb]|e\+?\d{1,2})(?![a-z\d])|\d{1,18}(?!\d)"
)
_STEP = re.compile(
    rf"(?<![a-z])(?:(?:global)?steps?|iter|iteration|updates?)[-_=]?({_COUNT})"
    rf"|(?<![\d.])({_COUNT})[-_]?(?:steps|iters)(?![a-z])"
)
_SCALES = {"k": 1e3, "m": 1e6}
_EPOCH = re.compile(r"(?<![a-z])(?:epoch|ep)[-_=]?(\d{1,9})(?!\d)")
# Without a label, a small number is as likely an epoch, and a long one is a date.
_LIKELY_STEP = re.compile(r"(?:model|ckpt|checkpoint|state|weights)[-_.]?0*([1-9]\d{3,6})$")
_FOLDER_STEP = re.compile(r"(?:checkpoint-)?(\d{1,18})")
_RANK = re.compile(r"(?:(?<![mpt]p_)(?<![a-z])rank[-_=]?|rng_state_|random_states_)(\d{1,6})(?!\d)")
# In epoch_3_of_10 the other nine are other saves. After an unknown word they may be shards.
_NOT_SHARDED = (
    "epoch epochs ep step steps iter iteration update batch episode fold kfold cv split stage "
    "phase round cycle trial run seed repeat task member"
)
_SHARD = re.compile(
    r"(?=\d)"
    + "".join(rf"(?<!(?<![a-z]){x})(?<!(?<![a-z]){x}[-_= ])" for x in _NOT_SHARDED.split())
    + r"(?<!\d)(\d{1,6})[-_]of[-_](\d{1,6})"
)
_PIECE = re.compile(rf"{_RANK.pattern}|{_SHARD.pattern}|shard[-_]?\d+")
_SAVE_FOLDER = re.compile(
    r"(?:model[-_])?(?:(?:checkpoint|ckpt|chkpt|global|step|iter|iteration|epoch)[-_=]?)+"
    rf"(?:{_COUNT})"
    r"(?:[-_](?:global_)?(?:step|iter|epoch)[-_=]?\d+)?|.*(?:step|epoch)=\d+.*-last|.*\.ckpt"
    r"|.*step=\d+-consumed_samples.*"
)


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_SAVE_WORDS = _set("checkpoint checkpoints ckpt ckpts chkpt model models weights snapshot dict")
_HINT_WORDS = _SAVE_WORDS | _set("epoch ep step steps iter iteration best last latest final state")
_EXTRA_WORDS = _set(
    "optimizer optim opt scheduler sched scaler rng random args dataloader sampler meta extra"
)
_ROLE_WORDS = (_SAVE_WORDS | _EXTRA_WORDS) | _set(
    "state states training trainer lr params ema net g d netg netd generator discriminator "
    "actor critic policy value encoder decoder"
)
_DATA_WORDS = _set(
    "data dataset datasets sample samples feature features feats embedding embeddings latent "
    "latents prediction predictions preds logits activations cache cached tokens labels images "
    "stats metrics results losses history vocab tokenizer processed raw rollout rollouts"
)
_SPLITS = _set("train training val valid validation test")
_OUTPUT_WORDS = _HINT_WORDS | _set(
    "out output outputs run runs logs results exp experiments save saved saves work version "
    "params states pytree"
)


def words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", name.lower())


def is_temporary(name: str) -> bool:
    return ORBAX_TEMPORARY in name or bool(_TEMPORARY.search(name))


def final_name(name: str) -> str:
    """The name that it will have once it is renamed into place."""
    return _TEMPORARY.sub("", name.partition(ORBAX_TEMPORARY)[0]).lstrip(".")


def stem(name: str) -> str:
    return _EXTENSION.sub("", final_name(name).lower())


def extension(name: str) -> str | None:
    """Its extension, if that is one that saves have."""
    found = _EXTENSION.search(final_name(name).lower())
    return found[1] if found else None


def may_be_save_file(name: str) -> bool:
    kind = extension(name)
    if kind is None or name.startswith("._"):  # macOS leaves those beside what it copies
        return False
    said = set(words(stem(name)))
    if kind in ("pkl", "bin"):  # anything may be called so
        return bool(said & _SAVE_WORDS) and said <= _HINT_WORDS | _ROLE_WORDS | {"pytorch", "of"}
    if kind == "ckpt" or said & _SAVE_WORDS:
        return True
    return not said & _DATA_WORDS and not (said and said <= _SPLITS)


def says_save(name: str) -> bool:
    """Whether it would be a save even among thousands of its kind."""
    return bool(set(words(name)) & (_HINT_WORDS | _EXTRA_WORDS | {"cpt", "chk", "keras"}))


def says_data(folder: str) -> bool:
    said = set(words(folder))
    return bool(said & _DATA_WORDS) and not said & _OUTPUT_WORDS


def says_output(folder: str) -> bool:
    return bool(set(words(folder)) & _OUTPUT_WORDS)


def is_save_folder(name: str) -> bool:
    return ORBAX_TEMPORARY in name or bool(_SAVE_FOLDER.fullmatch(final_name(name).lower()))


def is_extra(name: str) -> bool:
    """An optimizer's state and the like, which is no save without the weights."""
    said = set(words(stem(name)))
    known = said <= _HINT_WORDS | _ROLE_WORDS | {"rank"} or "optim" in said or "optimizer" in said
    return known and bool(said & _EXTRA_WORDS) and not said & {"model", "weights"}


def step_of(name: str, *, folder: bool) -> int | None:
    text = _PIECE.sub("", stem(name)).strip("-_.")
    found = _STEP.search(text) or _LIKELY_STEP.search(text)
    if folder and not found:
        found = _FOLDER_STEP.fullmatch(text)
    return _count(found[found.lastindex or 0]) if found else None


def _count(text: str) -> int | None:
    """None where it can be read in two ways: step_100_256 may be step 100, at 256 pixels."""
    if scale := _SCALES.get(text[-1]):
        return round(float(text[:-1]) * scale)
    first, *groups = re.split("[_,]", text)
    sure = len(groups) != 1 or groups == ["000"] or "," in text
    return int("".join([first, *groups])) if sure and first.isdecimal() else None


def epoch_of(name: str) -> int | None:
    found = _EPOCH.search(name.lower())
    return int(found[1]) if found else None


def ranks_of(names: Iterable[str]) -> frozenset[int]:
    return frozenset(int(found[1]) for found in map(_RANK.search, names) if found)


def lacks_shards(names: Iterable[str]) -> bool:
    """Whether a set of files like model-00001-of-00003.safetensors has gaps."""
    seen: dict[tuple[str, int], set[int]] = {}
    for name in map(str.lower, names):
        if found := _SHARD.search(name):
            seen.setdefault((_SHARD.sub("", name), int(found[2])), set()).add(int(found[1]))
    return any(len(numbers) < total for (_, total), numbers in seen.items())


def save_key(name: str) -> str:
    """The same for the files of one save, such as model_100.pt and optimizer_100.pt."""
    parts = re.findall(r"[a-z]+|\d+", _PIECE.sub("", stem(name)))
    return " ".join(part for part in parts if part not in _ROLE_WORDS)


def role(name: str) -> str:
    """The same for a file and its counterpart in the next save."""
    return " ".join([*words(stem(name)), *map(str, ranks_of([name]))])
