"""What a number's label means. All the vocabulary of training logs is here."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


EVALUATION = _set(
    "val valid validation validating validate eval evaluation evaluating evaluate test testing "
    "vloss inference predict predicting prediction sanity holdout heldout"
)
TRAINING = _set("train training trn tr")
STEPS = _set("step iter iteration it itr update upd batch minibatch")
MANY_STEPS = _set("steps iters iterations updates batches")
EPOCHS = _set("epoch ep epo")
_GLOBAL = _set("global globalstep gstep")
_CURRENT = TRAINING | _set("current cur curr trainer optimizer optim opt")
_INDEX = _set("idx id num no number index")
# Before a counter's name, these make it a setting or a mention instead of a position.
_NOT_POSITION = _set(
    "per max maximum min warmup micro every each total best save log logging num number last "
    "skipped accumulation from since until to of the next initial decay job slurm size"
)
_EDGES = _set("start_of beginning_of end_of")
_PLAIN_LOSS = TRAINING | _set("loss losses total tot step batch iter is metrics charts all")
_MEAN_LOSS = _PLAIN_LOSS | _set(
    "avg avr average mean running reduced smooth smoothed ema epoch lm cur current global"
)
_NOT_LOSS = _set(
    "scale scaler scaling weight weights coef coeff coefficient factor best min lowest max ppl "
    "threshold lambda type std time ratio delta target patience vs improved from to by"
)
_TIME = _set("time took takes taken duration elapsed runtime seconds secs sec wall walltime cost")
_EPOCH_TIME = _TIME | EPOCHS | TRAINING | _set("total per in s for this used consumed spent")
_NOT_EPOCH_TIME = (EVALUATION | STEPS) | _set(
    "data load loading remaining left eta estimated avg average mean save ms cpu minutes hours"
)
_UNITS_S = {
    word: seconds
    for seconds, words in (
        (1e-9, "ns"),
        (1e-6, "us microseconds"),
        (1e-3, "ms msec msecs millis milliseconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    )
    for word in words.split()
}
_METRICS = _set(
    "loss acc accuracy top1 top5 f1 ppl perplexity bleu rouge wer cer map miou iou auc mae mse "
    "rmse error reward precision recall dice psnr ssim fid score"
)
_NOT_METRICS = (STEPS | MANY_STEPS | EPOCHS | _NOT_LOSS) | _set(
    "runtime second sec samples examples mem memory lr interval every freq frequency size split "
    "delay only"
)

_WORD = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+(?![a-z])\d*|\d+")
_NAME = re.compile(r"[^\W\d][\w/.@-]*")
_SENTENCE = re.compile(r"(?<!\S)(?:(?i:the|an|is|are|was|were|we|you|so|then|has|have|be)|a) ")
_WRAPPER = re.compile(r"(?:tensor|Tensor|[Aa]rray|(?:np\.)?(?:float|int)\d\d)\(\[?$")
_ASIDE = re.compile(r"\([A-Za-z /.]{1,20}\)")
_LAST_ASIDES = re.compile(rf"(?:{_ASIDE.pattern} ?)+$")
_DELIMITER = re.compile(r"[|,;:=\t{}\[\]()]|  | - ")
_BEFORE_VALUE = " \t'\"`:=#[(*.~>："


class Role(Enum):
    NONE = auto()  # there is no label
    OTHER = auto()
    STEP = auto()
    TOTAL_STEPS = auto()
    EPOCH = auto()
    LOSS = auto()
    TIME = auto()


@dataclass(frozen=True)
class Label:
    role: Role
    name: str = ""  # in snake case
    rank: int = 0  # the highest of a role wins
    words: frozenset[str] = frozenset()  # all those since the number before
    evaluation: bool = False  # of this number alone
    training: bool = False
    opens_evaluation: bool | None = None  # for the rest of the line; None leaves it as it was
    assigned: bool = False  # with `:` or `=`, as settings are too
    needs_loss: bool = False  # a position only if there is a loss beside it
    metric: bool = False
    in_sentence: bool = False
    unit_s: float | None = 1  # as in `time (min)`; None if that is not an epoch's time


# Counters' ranks
BATCH, STEP, GLOBAL_STEP, TIMESTEPS = 1, 2, 3, 4
# Losses' ranks
PART_LOSS, MEAN_LOSS, PLAIN_LOSS, TOTAL_LOSS = 1, 2, 3, 4


def words_of(text: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(text)]


@lru_cache(maxsize=2048)
def read_label(before: str) -> Label:
    """`before` is the text between a number and the number before it."""
    text = _WRAPPER.sub("", before)
    bare = _ASIDE.sub("", text).rstrip(_BEFORE_VALUE)
    names = _NAME.findall(_DELIMITER.split(bare)[-1])
    if names and not bare.endswith(names[-1]):
        names = []
    last = words_of(names[-1]) if names else []
    phrase = [word for name in names[-4:] for word in words_of(name)]
    role, rank = _role(last, phrase) if last else (Role.NONE, 0)
    near = {*last, *(words_of(names[-2]) if len(names) > 1 else ())}
    # `Test: loss` and `Val Acc` set the scene for what follows. `val_acc` speaks for itself alone.
    free = [name.lower().rstrip(".-") for name in _NAME.findall(text)]
    scenes = [name in EVALUATION for name in free if name in EVALUATION or name in TRAINING]
    evaluation = bool(near & EVALUATION) or "dev" in near
    return Label(
        role=role,
        name="_".join(phrase[-len(last) - 1 :] if evaluation and len(last) == 1 else last),
        rank=rank,
        words=frozenset(words_of(text)),
        evaluation=evaluation,
        training=bool(near & TRAINING) and not evaluation,
        opens_evaluation=scenes[-1] if scenes else None,
        assigned=any(mark in text[len(text.rstrip(_BEFORE_VALUE)) :] for mark in (":", "=", "..")),
        needs_loss=bool(MANY_STEPS.intersection(last) and rank < GLOBAL_STEP)
        or bool({"at", "after", "for", "in", "on"}.intersection(phrase[-2:-1])),
        metric=bool(_METRICS.intersection(last) or (evaluation and len(last) > 1))
        and role in (Role.LOSS, Role.OTHER)
        and not _NOT_METRICS.intersection(last),
        in_sentence=bool(_SENTENCE.search(text)),
        unit_s=_unit_s(_LAST_ASIDES.search(text.rstrip(_BEFORE_VALUE))) if role is Role.TIME else 1,
    )


def _unit_s(aside: re.Match[str] | None) -> float | None:
    words = words_of(aside[0]) if aside else []
    units = [_UNITS_S[word] for word in words if word in _UNITS_S]
    if len(units) > 1 or (_NOT_EPOCH_TIME - _UNITS_S.keys()).intersection(words):
        return None
    return units[0] if units else 1


def _role(last: list[str], phrase: list[str]) -> tuple[Role, int]:
    """`last` is the name next to the number, and `phrase` includes a few words before it."""
    if len(last) == 1 and phrase[-2:-1] == ["loss"] and last[0] not in STEPS | EPOCHS:
        last = phrase[-2:]  # loss scale, loss value
    if len(last) == 1 and last[0] in _INDEX:
        last = phrase[-2:]
    name, previous = set(last), "".join(phrase[-len(last) - 1 : -len(last)])
    if name & {"loss", "losses"}:
        if name & _NOT_LOSS or {"best", "min", "lowest"}.intersection(phrase):
            return Role.OTHER, 0
        if name <= _PLAIN_LOSS or last == ["loss", "value"]:
            return Role.LOSS, TOTAL_LOSS if "total" in (*name, previous) else PLAIN_LOSS
        return Role.LOSS, MEAN_LOSS if name - EVALUATION <= _MEAN_LOSS else PART_LOSS
    if last in (["total", "steps"], ["max", "steps"], ["max", "iter"], ["max", "iters"]):
        return Role.TOTAL_STEPS, 0
    if name - {"total", "time", "num"} == {"timesteps"}:
        return Role.STEP, TIMESTEPS
    if last in (["num", "updates"], ["current", "steps"]):
        return Role.STEP, GLOBAL_STEP
    if last[-1] in _TIME | {"in", "s"} or phrase[-3:] == ["time", "per", "epoch"]:
        timed = name <= _EPOCH_TIME and not _NOT_EPOCH_TIME.intersection(phrase[-3:])
        return (Role.TIME, int(bool(EPOCHS.intersection(phrase)))) if timed else (Role.OTHER, 0)
    if previous in _NOT_POSITION and "_".join(phrase[-3:-1]) not in _EDGES:
        return Role.OTHER, 0
    core = name - _CURRENT - _GLOBAL - ({last[-1]} & _INDEX)
    if len(core) == 1 and core <= EPOCHS:
        return Role.EPOCH, 0
    if (len(core) == 1 and core <= STEPS | MANY_STEPS) or name & (_GLOBAL - {"global"}):
        if name & _GLOBAL or previous == "global":
            return (Role.OTHER, 0) if "batch" in core else (Role.STEP, GLOBAL_STEP)
        return Role.STEP, BATCH if core & {"batch", "minibatch", "batches"} else STEP
    return Role.OTHER, 0
