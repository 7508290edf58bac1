"""Interprets the names of files and folders: what they hold, and their step, epoch or rank."""

import re
from collections.abc import Iterable

# Marks a save in progress. gpuward's hook writes it, and so does Hugging Face's Trainer when it
# saves in response to a signal.
SENTINEL = "checkpoint-is-incomplete.txt"
TRAINER_STATE = "trainer_state.json"
ORBAX_TEMPORARY = ".orbax-checkpoint-tmp"
ORBAX_MARKERS = frozenset({"_CHECKPOINT_METADATA", "commit_success.txt"})
RANDOM_STATES = re.compile(r"random_states_\d{1,6}\.pkl")  # accelerate writes one for each rank
# accelerate and the Trainer under FSDP: a file, or a folder of shards.
FSDP_MODEL = re.compile(r"pytorch_model_fsdp(_\d+)?(_rank\d+)?(\.bin)?")
COMPOSER = re.compile(r"(?:ep\d+-)?(?<![a-z\d])ba(\d{1,18})(?=-rank\d|\.pt|$)")  # `ep0-ba100`
WEIGHTS = re.compile(r"(adapter_|(diffusion_)?pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
TENSORFLOW_DATA = re.compile(r"(.+)\.data-\d{5}-of-\d{5}")  # beside `PREFIX.index`
DEEPSPEED_ENDINGS = ("_model_states.pt", "_optim_states.pt")

_ACCELERATE_ENTRY = re.compile(
    r"(pytorch_model(_fsdp)?|model|optimizer|scheduler|sampler|dl_state_dict|scaler|random_states"
    r"|custom_checkpoint)(_\d+)?(_rank\d+)?\.(bin|safetensors|pkl)|scaler\.pt"
    r"|(pytorch_model(_fsdp)?|optimizer)(_\d+)?|latest"
)
_TENSOR_EXTENSIONS = r"pth\.tar|pt|pth|ckpt|safetensors|cpt|chk|keras|h5|hdf5|pkl|bin"
# Files of these types are rarely checkpoints, so they count only under a clear name.
_RARE_EXTENSIONS = ("tar", "zip", "npz", "pickle", "joblib", "msgpack", "pdparams", "eqx")
_EXTENSION = re.compile(rf"\.({_TENSOR_EXTENSIONS}|{'|'.join(_RARE_EXTENSIONS)})$")
# Names used during a write: `tmp-checkpoint-500`, `model.tmp.pt`, `model.pt.part`, `model.pt.tmp`.
_TEMPORARY = re.compile(
    r"^\.?te?mp[-_.]|^\.tmp|[._-](?:te?mp|partial|incomplete)(?=\.[a-z]|$)|\.part$|\.te?mp[-._]?\w*$"
)
# A step as names write it: `10_000`, `1.5k`, `1e6` or `000500`.
_COUNT = (
    r"[1-9]\d{0,2}(?:[_,]\d{3}){1,5}(?![a-z\d]|\.\d)"
    r"|\d{1,9}(?:\.\d{1,3})?(?:[kmb]|e\+?\d{1,2})(?![a-z\d])|\d{1,18}(?!\d)"
)
# `global_step500`, `step=36`, `iter_0002000` or `500_steps`.
_STEP = re.compile(
    rf"(?<![a-z])(?:(?:global)?steps?|iter|iteration|updates?)[-_=]?({_COUNT})"
    rf"|(?<![\d.])({_COUNT})[-_]?(?:steps|iters)(?![a-z])"
)
_SCALES = {"k": 1e3, "m": 1e6}
_EPOCH = re.compile(r"(?<![a-z])(?:epoch|ep)[-_=]?(\d{1,9})(?!\d)")  # `epoch=2`, `ep03`
# An unlabelled step of four to seven digits: `model_5000`. A shorter number is as likely to be an
# epoch, and a longer one is a date.
_LIKELY_STEP = re.compile(r"(?:model|ckpt|checkpoint|state|weights)[-_.]?0*([1-9]\d{3,6})$")
_FOLDER_STEP = re.compile(r"(?:checkpoint-)?(\d{1,18})")  # `checkpoint-20`, or Orbax's `20`
# `rank_3`, `rng_state_3` or `random_states_3`. Parallelism indexes such as `mp_rank_00` are not
# process ranks.
_RANK = re.compile(r"(?:(?<![mpt]p_)(?<![a-z])rank[-_=]?|rng_state_|random_states_)(\d{1,6})(?!\d)")
# After these words, "N of M" does not number shards: in `epoch_3_of_10` the other nine are other
# saves. After any other word, it does.
_NOT_SHARDED = (
    "epoch epochs ep step steps iter iteration update batch episode fold kfold cv split stage "
    "phase round cycle trial run seed repeat task member"
)
# `model-00001-of-00003`
_SHARD = re.compile(
    r"(?=\d)"
    + "".join(rf"(?<!(?<![a-z]){x})(?<!(?<![a-z]){x}[-_= ])" for x in _NOT_SHARDED.split())
    + r"(?<!\d)(\d{1,6})[-_]of[-_](\d{1,6})"
)
_RANK_OR_SHARD = re.compile(
    rf"{_RANK.pattern}|{_SHARD.pattern}|shard[-_]?\d+"
    r"|(?<![a-z])(?:part|chunk|piece|slice|worker|host|proc|process)[-_]?\d+"
)
# `checkpoint-500`, `global_step500`, `epoch_2_step_900`, `last.ckpt`, or NeMo's
# `NAME--step=700-consumed_samples=44800.0-last`.
_SAVE_FOLDER = re.compile(
    r"(?:model[-_])?(?:(?:checkpoint|ckpt|chkpt|global|step|iter|iteration|epoch)[-_=]?)+"
    rf"(?:{_COUNT})"
    r"(?:[-_](?:global_)?(?:step|iter|epoch)[-_=]?\d+)?|.*(?:step|epoch)=\d+.*-last|.*\.ckpt"
    r"|.*step=\d+-consumed_samples.*"
)


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# Words that by themselves mark a save: `model.pt`.
_SAVE_WORDS = _set("checkpoint checkpoints ckpt ckpts chkpt model models weights snapshot dict")
# Those, and words that are common in the names of saves: `best.pt`, `epoch_3.pt`.
_HINT_WORDS = _SAVE_WORDS | _set("epoch ep step steps iter iteration best last latest final state")
# Words for the files that accompany the weights: `optimizer.pt`, `rng_state.pth`.
_EXTRA_WORDS = _set(
    "optimizer optim opt scheduler sched scaler rng random args dataloader sampler meta extra"
)
# Words that distinguish the files within one save: `netG_100.pth` and `netD_100.pth`.
_ROLE_WORDS = (_SAVE_WORDS | _EXTRA_WORDS) | _set(
    "state states training trainer lr params ema net g d netg netd generator discriminator "
    "actor critic policy value encoder decoder"
)
# Words for tensors that are not a model: `embeddings.pt`, `predictions_3.pt`.
_DATA_WORDS = _set(
    "data dataset datasets sample samples feature features feats embedding embeddings latent "
    "latents prediction predictions preds logits activations cache cached tokens labels images "
    "stats metrics results losses history vocab tokenizer processed raw rollout rollouts"
)
_SPLITS = _set("train training val valid validation test")  # `train.pt` is a data set
# Words for folders that are likely to contain saves: `outputs`, `lightning_logs`, `version_0`.
_OUTPUT_WORDS = _HINT_WORDS | _set(
    "out output outputs run runs logs results exp experiments save saved saves work version "
    "params states pytree"
)


def words(name: str) -> list[str]:
    """Return the name's runs of letters, in lower case."""
    return re.findall(r"[a-z]+", name.lower())


def is_temporary(name: str) -> bool:
    """Return whether the name is one that is used until a write finishes."""
    return ORBAX_TEMPORARY in name or bool(_TEMPORARY.search(name))


def final_name(name: str) -> str:
    """Return the name after it is renamed into place: `model.pt` for `model.pt.tmp`."""
    return _TEMPORARY.sub("", name.partition(ORBAX_TEMPORARY)[0]).lstrip(".")


def stem(name: str) -> str:
    """Return the final name in lower case, without a checkpoint's extension."""
    return _EXTENSION.sub("", final_name(name).lower())


def extension(name: str) -> str | None:
    """Return the extension without its dot, or None if checkpoints do not use it."""
    found = _EXTENSION.search(final_name(name).lower())
    if found is None or (found[1] in _RARE_EXTENSIONS and not _is_clearly_a_save(name)):
        return None
    return found[1]


def _is_clearly_a_save(name: str) -> bool:
    """Return whether the name alone shows a save: `pytorch_model.bin`, `rl_model_500_steps.zip`."""
    name_words = set(words(stem(name)))
    if _STEP.search(stem(name)) or _EPOCH.search(stem(name)):
        is_part = name_words & (_SAVE_WORDS | {"params", "optimizer", "optim", "opt"})
        return bool(is_part) and not name_words & _DATA_WORDS
    known = _HINT_WORDS | _ROLE_WORDS | {"pytorch", "of"}
    return bool(name_words & _SAVE_WORDS) and name_words <= known


def may_be_save_file(name: str) -> bool:
    """Return whether the name fits a checkpoint's file: `best.pt` does, `features.pt` does not."""
    kind = extension(name)
    # macOS leaves a metadata file such as `._model.pt` beside each file that it copies.
    if kind is None or name.startswith("._"):
        return False
    name_words = set(words(stem(name)))
    if kind in ("pkl", "bin"):  # any data may have these extensions
        return _is_clearly_a_save(name)
    if kind in _RARE_EXTENSIONS:
        return True
    if kind == "ckpt" or name_words & _SAVE_WORDS:
        return True
    is_data = name_words & _DATA_WORDS or "log" in name_words
    return not is_data and not (name_words and name_words <= _SPLITS)


def suggests_save(name: str) -> bool:
    """Return whether the name suggests a save even among thousands of files: `epoch_3.pt`."""
    return bool(set(words(name)) & (_HINT_WORDS | _EXTRA_WORDS | {"cpt", "chk", "keras"}))


def suggests_data(folder: str) -> bool:
    """Return whether the folder's name suggests data and not output: `train_features`."""
    name_words = set(words(folder))
    return bool(name_words & _DATA_WORDS) and not name_words & _OUTPUT_WORDS


def suggests_output(folder: str) -> bool:
    """Return whether the folder's name suggests that it contains saves: `outputs`."""
    return bool(set(words(folder)) & _OUTPUT_WORDS)


def is_save_folder(name: str) -> bool:
    """Return whether the folder is named like a single save: `checkpoint-500`."""
    return ORBAX_TEMPORARY in name or bool(_SAVE_FOLDER.fullmatch(final_name(name).lower()))


def is_accelerate_entry(name: str) -> bool:
    """Return whether accelerate's `save_state` writes a file or folder of this name."""
    return bool(_ACCELERATE_ENTRY.fullmatch(name))


def is_extra(name: str) -> bool:
    """Return whether the file only accompanies the weights, as `optimizer.pt` does."""
    name_words = set(words(stem(name)))
    known = (
        name_words <= _HINT_WORDS | _ROLE_WORDS | {"rank"}
        or "optim" in name_words
        or "optimizer" in name_words
    )
    return known and bool(name_words & _EXTRA_WORDS) and not name_words & {"model", "weights"}


def step_of(name: str, *, folder: bool) -> int | None:
    """Return the step in the name, if any. For a `folder`, a bare number counts as a step."""
    text = _RANK_OR_SHARD.sub("", stem(name).removesuffix(".index")).strip("-_.")
    found = _STEP.search(text) or COMPOSER.search(text) or _LIKELY_STEP.search(text)
    if folder and not found:
        found = _FOLDER_STEP.fullmatch(text)
    return _count(found[found.lastindex or 0]) if found else None


def _count(text: str) -> int | None:
    """Parse a step such as `10_000` or `1.5k`, or return None if it is ambiguous.

    `step_100_256` may mean step 100,256, or step 100 at 256 pixels.
    """
    if scale := _SCALES.get(text[-1]):
        return round(float(text[:-1]) * scale)
    first, *groups = re.split("[_,]", text)
    unambiguous = len(groups) != 1 or groups == ["000"] or "," in text
    return int("".join([first, *groups])) if unambiguous and first.isdecimal() else None


def epoch_of(name: str) -> int | None:
    found = _EPOCH.search(name.lower())
    return int(found[1]) if found else None


def position_of(name: str) -> tuple[int | None, int | None] | None:
    """Return the step and the epoch in a save's name, or None if it has neither."""
    position = step_of(name, folder=True), epoch_of(name)
    return None if position == (None, None) else position


def ranks_of(names: Iterable[str]) -> frozenset[int]:
    """Return the ranks that appear in names such as `rng_state_1.pth`."""
    return frozenset(int(found[1]) for found in map(_RANK.search, names) if found)


def lacks_shards(names: Iterable[str]) -> bool:
    """Return whether a set of files such as `model-00001-of-00003.safetensors` has gaps."""
    seen: dict[tuple[str, int], set[int]] = {}
    for name in map(str.lower, names):
        if found := _SHARD.search(name):
            seen.setdefault((_SHARD.sub("", name), int(found[2])), set()).add(int(found[1]))
    return any(len(numbers) < total for (_, total), numbers in seen.items())


def save_key(name: str) -> str:
    """Return a key that the files of one save share: `model_100.pt` and `optimizer_100.pt`."""
    parts = re.findall(r"[a-z]+|\d+", _RANK_OR_SHARD.sub("", stem(name)))
    return " ".join(part for part in parts if part not in _ROLE_WORDS)


def role(name: str) -> str:
    """Return a key that a file shares with its counterpart in other saves.

    `model_100.pt` and `model_200.pt` have the same role. Files of different ranks do not.
    """
    return " ".join([*words(stem(name)), *map(str, ranks_of([name]))])
