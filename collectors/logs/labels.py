"""Decides from the words before a number whether it is a step, an epoch, a loss or a time.

The vocabulary for those labels is in this module.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


EVALUATION = _set(
    "val valid validation validating validate eval evaluation evaluating evaluate test testing "
    "evaluated validated tested vali vld tst "
    "vloss inference predict predicting prediction sanity holdout heldout"
)
_HEADINGS = EVALUATION | _set("dev val_iter test_iter val_epoch test_epoch")
TRAINING = _set("train training trained trn tr")
STEPS = _set("step iter iteration it itr update upd batch minibatch")
MANY_STEPS = _set("steps iters iterations updates batches")
EPOCHS = _set("epoch ep epo epch")
_GLOBAL = _set("global globalstep gstep")  # `global_step`
# Words that do not change what a counter is: `current_epoch`, `optimizer_step`, `batch_idx`.
_CURRENT = TRAINING | _set("current cur curr trainer optimizer optim opt")
_INDEX = _set("i idx id num no number index")
_PREPOSITIONS = _set("at after for in on")
_LINKS = _set("is was so far now")  # between a name and its value: `the loss so far is 0.2`
# Before a counter's name, these words make it a setting or a mention, and not the current position:
# `warmup step 500`, `best epoch 3`, `from step 500`.
_NOT_POSITION = _set(
    "per max maximum min warmup micro every each total best save log logging num number last "
    "episode skipped accumulation from since until to of the next initial decay job slurm size"
)
_TOTALS = _set("steps iter iters iterations")  # after `total` or `max`
_EPOCH_BOUNDARIES = _set("start_of beginning_of end_of")  # exceptions, as in `end of epoch 2`
# A name made only of these words is the loss itself: `loss`, `train/loss`, `total_loss`.
_PLAIN_LOSS = TRAINING | _set("loss losses total tot step batch iter is metrics charts all")
# With these words it is an average (`avg_loss`). Any other word makes it a component (`box_loss`).
_MEAN_LOSS = _PLAIN_LOSS | _set(
    "avg avr average mean running reduced smooth smoothed ema epoch lm cur current global"
)
# Before a separate `loss`, any word but these makes it a component: `KL loss`, `Generator loss`.
_NOT_A_COMPONENT = (_MEAN_LOSS | STEPS | MANY_STEPS) | _set(
    "info debug main root the and with s ms sec samples complete completed done finished"
)
# With any of these words it is no loss at all: `loss_scale`, `best_loss`, `loss_weight`.
_NOT_LOSS = _set(
    "scale scaler scaling weight weights coef coeff coefficient factor best min lowest max ppl "
    "threshold lambda type std time ratio delta target patience vs improved from to by"
)
_TIME = _set("time took takes taken duration elapsed runtime seconds secs sec wall walltime cost")
# A name made only of these words can be an epoch's duration: `epoch_time`, `train_time`.
_EPOCH_TIME = _TIME | EPOCHS | TRAINING | _set("total per in s for this used consumed spent")
# These words show that something else was timed: `data time`, `val time`, `remaining time`.
_NOT_EPOCH_TIME = (EVALUATION | STEPS) | _set(
    "data load loading remaining left eta estimated avg average mean save ms cpu minutes hours"
)
# Seconds per unit, for a unit in the label: `time (min): 2.5`.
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
# Words for speeds and settings, which are no results: `eval_runtime`, `eval_interval`.
_NOT_METRICS = (STEPS | MANY_STEPS | EPOCHS | _NOT_LOSS) | _set(
    "runtime second sec samples examples mem memory lr interval every freq frequency size split "
    "delay only"
)

# Splits `trainLoss`, `train_loss`, `trainloss` and `Train-Loss` alike.
_WORD = re.compile(r"(?!vloss)[A-Za-z][a-z]*?(?=loss)|[A-Z]?[a-z]+\d*|[A-Z]+(?![a-z])\d*|\d+")
_NAME = re.compile(r"[^\W\d][\w/.@-]*")  # `loss`, `train/loss`, `Acc@1`
# Words that only prose has, as in `So the loss is 20.50`.
_SENTENCE = re.compile(r"(?<!\S)(?:(?i:the|an|is|are|was|were|we|you|so|then|has|have|be)|a) ")
# The type around a printed value: `loss tensor(2.3)`, `loss np.float32(2.3)`.
_WRAPPER = re.compile(r"(?:tensor|Tensor|[Aa]rray|(?:np\.)?(?:float|int)\d\d)\(\[?$")
_PARENTHESIS = re.compile(r"\([A-Za-z /.]{1,20}\)")  # the `(ms)` in `time (ms): 771`
_TRAILING_PARENTHESES = re.compile(rf"(?:{_PARENTHESIS.pattern} ?)+$")
# What separates one labelled number from the next: `lr 0.1 | loss 2.5`.
_DELIMITER = re.compile(r"[|,;:=\t{}\[\]()]|  | - ")
# What can stand between a name and its value: `'loss': '2.5'`, `Epoch #6`, `Step [5/600]`.
_BEFORE_VALUE = " \t'\"`:=#[({<*.~>："


class Role(Enum):
    """The kind of quantity that a label names."""

    NONE = auto()  # there is no label
    OTHER = auto()  # the label names none of the below, as with `lr` or `accuracy`
    STEP = auto()
    TOTAL_STEPS = auto()
    EPOCH = auto()
    LOSS = auto()
    TIME = auto()

    __hash__ = object.__hash__  # several times faster than Enum's, and every line needs it


@dataclass(frozen=True)
class Label:
    """The meaning of the text before a number."""

    role: Role
    name: str = ""  # in snake case
    rank: int = 0  # its priority: among a line's labels with one role, the highest wins
    words: frozenset[str] = frozenset()  # all the words since the previous number
    evaluation: bool = False  # this number is an evaluation's, as in `val_acc`
    training: bool = False  # this number is training's, as in `train_loss`
    # Whether the rest of the line is an evaluation's: true after `Test:`, false after `Train:`.
    # None leaves that as it was.
    opens_evaluation: bool | None = None
    assigned: bool = False  # written with `:`, `=` or a row of dots, as settings also are
    needs_loss: bool = False  # as in `at step 5` or `steps: 5`: a position only beside a loss
    metric: bool = False  # it names a result, such as a loss or an accuracy
    in_sentence: bool = False  # the text is prose
    # Seconds per unit: 60 for `time (min)`. None if the parenthesis rules out an epoch's duration,
    # as in `time (data)`.
    unit_s: float | None = 1
    qualified: bool = False  # it may be a component of the loss, as in `KL loss`
    qualifier: str = ""  # the word that makes it so


# Priorities of counters, for `batch`, `step` or `iter`, `global_step` and `total_timesteps`.
BATCH, STEP, GLOBAL_STEP, TIMESTEPS = 1, 2, 3, 4
# Priorities of losses, for `box_loss`, `avg_loss`, `loss` and `total_loss`.
PART_LOSS, MEAN_LOSS, PLAIN_LOSS, TOTAL_LOSS = 1, 2, 3, 4


def words_of(text: str) -> list[str]:
    """Split text into lower-case words, at punctuation and at changes of case."""
    return [word.lower() for word in _WORD.findall(text)]


@lru_cache(maxsize=2048)
def read_label(before: str) -> Label:
    """Interpret `before`, the text between a number and the previous number."""
    text = _WRAPPER.sub("", before)
    bare = _PARENTHESIS.sub("", text).rstrip(_BEFORE_VALUE)
    names = _NAME.findall(_DELIMITER.split(bare)[-1])
    if names and not bare.endswith(names[-1]):
        names = []
    linked = len(names) > 1 and names[-1] in _LINKS
    while len(names) > 1 and names[-1] in _LINKS:
        names.pop()
    # For `| best val_loss: `, `last` is val, loss and `phrase` is best, val, loss.
    last = words_of(names[-1]) if names else []
    phrase = [word for name in names[-4:] for word in words_of(name)]
    role, rank = _role(last, phrase) if last else (Role.NONE, 0)
    near = {*last, *(words_of(names[-2]) if len(names) > 1 else ())}
    # A word on its own, as in `Test: loss` or `Val Acc`, is a heading for the rest of the line. A
    # word inside a name, as in `val_acc`, applies to that number alone.
    whole_names = [name.lower().rstrip(".-") for name in _NAME.findall(text)]
    headings = [name in _HEADINGS for name in whole_names if name in _HEADINGS or name in TRAINING]
    evaluation = bool(near & EVALUATION) or "dev" in near
    qualified = last == ["loss"] and len(phrase) > 1 and phrase[-2] not in _NOT_A_COMPONENT
    # `at epoch 3` only mentions the epoch, but `Training at epoch 3` is a heading.
    mention = len(phrase) > 1 and phrase[-2] in _PREPOSITIONS
    mention &= not (role is Role.EPOCH and phrase[-3:-2] == ["training"] and "will" not in text)
    return Label(
        role=role,
        name="_".join(phrase[-len(last) - 1 :] if evaluation and len(last) == 1 else last),
        rank=rank,
        words=frozenset(words_of(text)),
        evaluation=evaluation,
        training=bool(near & TRAINING) and not evaluation,
        opens_evaluation=headings[-1] if headings else None,
        assigned=linked
        or any(mark in text[len(text.rstrip(_BEFORE_VALUE)) :] for mark in (":", "=", "..")),
        needs_loss=bool(MANY_STEPS.intersection(last) and rank < GLOBAL_STEP)
        or last == ["epochs"]
        or mention,
        metric=bool(_METRICS.intersection(last) or (evaluation and len(last) > 1))
        and role in (Role.LOSS, Role.OTHER)
        and not _NOT_METRICS.intersection(last),
        in_sentence=bool(_SENTENCE.search(text)),
        unit_s=_unit_s(_TRAILING_PARENTHESES.search(text.rstrip(_BEFORE_VALUE)))
        if role is Role.TIME
        else 1,
        qualified=qualified,
        qualifier=phrase[-2] if qualified else "",
    )


def _unit_s(parenthesis: re.Match[str] | None) -> float | None:
    """Return the seconds per unit for a time's parenthesis, such as `(min)`. See `Label.unit_s`."""
    words = words_of(parenthesis[0]) if parenthesis else []
    units = [_UNITS_S[word] for word in words if word in _UNITS_S]
    if len(units) > 1 or (_NOT_EPOCH_TIME - _UNITS_S.keys()).intersection(words):
        return None
    return units[0] if units else 1


def _role(last: list[str], phrase: list[str]) -> tuple[Role, int]:
    """Return a label's role and priority.

    `last` holds the words of the name next to the number. `phrase` includes a few words before it.
    """
    if len(last) == 1 and phrase[-2:-1] == ["loss"] and last[0] not in STEPS | EPOCHS:
        last = phrase[-2:]  # `loss scale`, `loss value`
    if len(last) == 1 and last[0] in _INDEX:
        last = phrase[-2:]  # `batch idx`
    name, previous = set(last), "".join(phrase[-len(last) - 1 : -len(last)])
    if name & {"loss", "losses"}:
        if name & _NOT_LOSS or {"best", "min", "lowest"}.intersection(phrase):
            return Role.OTHER, 0
        if name <= _PLAIN_LOSS or last == ["loss", "value"]:
            return Role.LOSS, TOTAL_LOSS if "total" in (*name, previous) else PLAIN_LOSS
        return Role.LOSS, MEAN_LOSS if name - EVALUATION <= _MEAN_LOSS else PART_LOSS
    if len(last) == 2 and last[0] in ("total", "max") and last[1] in _TOTALS:
        return Role.TOTAL_STEPS, 0
    if name - {"total", "time", "num"} == {"timesteps"}:
        return Role.STEP, TIMESTEPS  # Stable-Baselines3's `total_timesteps`
    # fairseq's `num_updates` and LLaMA-Factory's `current_steps`.
    if last in (["num", "updates"], ["nupdates"], ["current", "steps"]):
        return Role.STEP, GLOBAL_STEP
    if last[-1] in _TIME | {"in", "s"} or phrase[-3:] == ["time", "per", "epoch"]:
        timed = name <= _EPOCH_TIME and not _NOT_EPOCH_TIME.intersection(phrase[-3:])
        if not timed:
            return Role.OTHER, 0
        return Role.TIME, 1 if EPOCHS.intersection(phrase) else 0  # `epoch time` beats `time`
    if phrase == ["of", "epoch"]:  # `batch 230 of epoch 1`
        return Role.EPOCH, 0
    if previous in _NOT_POSITION and "_".join(phrase[-3:-1]) not in _EPOCH_BOUNDARIES:
        return Role.OTHER, 0
    core = name - _CURRENT - _GLOBAL - ({last[-1]} & _INDEX)
    if (len(core) == 1 and core <= EPOCHS) or last == ["epochs"]:
        return Role.EPOCH, 0
    if (len(core) == 1 and core <= STEPS | MANY_STEPS) or name & (_GLOBAL - {"global"}):
        if name & _GLOBAL or previous == "global":
            # A `global batch` is a size and not a counter.
            return (Role.OTHER, 0) if "batch" in core else (Role.STEP, GLOBAL_STEP)
        return Role.STEP, BATCH if core & {"batch", "minibatch", "batches"} else STEP
    return Role.OTHER, 0
