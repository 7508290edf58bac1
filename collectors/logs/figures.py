"""Defines what one log line reports: a `Statement`, and the `Count`s in it."""

from dataclasses import dataclass, field

# The lowest and the highest priority of a `Count`. Those between are in `labels`.
PLAIN_BAR_PRIORITY = 0  # a bar that does not show what it counts: `33%|███| 30/90 [00:05<00:09]`
USER_PATTERN_PRIORITY = 9  # a value from a user's pattern, which beats every label
LARGEST_EPOCH = 1e12


@dataclass(frozen=True)
class Count:
    """One value of a counter, such as `step 10/100` or a bar at 30/90."""

    source: str  # identifies the counter, so that its values can be compared across lines
    rank: int  # its priority for being the training step
    done: int
    total: int | None
    name: str = ""  # its label, such as `step` or `iter`
    bar: bool = False  # it comes from a progress bar
    before_epoch: bool = False  # as in `step 900 epoch 2`, so it does not count within the epoch
    # False for a lone `step=500`, which may be a setting until it is seen to rise.
    sure: bool = True
    in_sentence: bool = False  # the line is prose, such as a sample of a model's output
    rounded: bool = False  # it has only a few digits, as in `12.3k`
    of_episode: bool = False  # as in `Episode 9, steps 200`, which may be that episode's length


@dataclass
class Statement:
    """The figures that one line reports. None means that the line does not give the value."""

    count: Count | None = None  # a candidate for the training step
    side: Count | None = None  # a counter of other work, such as `Inference done 11/500`
    epoch: float | None = None
    total_epochs: int | None = None
    epoch_sure: bool = True  # false for a lone `epoch=10`, which may be a setting
    epoch_seconds: float | None = None
    loss: float | None = None
    loss_rank: int = 0  # the loss's priority, from `labels`
    says_training: bool = False  # the loss is labelled as training's, as in `train_loss`
    evaluation: bool = False  # the line reports an evaluation and no training
    summary: bool = False  # Hugging Face's last line, whose loss is the whole run's mean
    metrics: dict[str, float] = field(default_factory=dict)
    process: str | None = None  # the rank that wrote the line
    total_steps: int | None = None  # the length of the whole run, announced apart from any step
    fraction: tuple[int, int] | None = None  # an unlabelled `3/40` that may count epochs
    final_loss: bool = False  # the loss is called final, so it may be an evaluation's or a mean
    has_result: bool = False  # the line has a loss, an accuracy or the like
    evaluation_loss: float | None = None
    nan_gradient: bool = False  # the line's gradient norm is NaN
    bare_number: int | None = None  # an unlabelled `420` before the loss, which may be the step
    loss_kind: str = ""  # the `kl` in `KL loss`
