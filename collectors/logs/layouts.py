"""Numbers that common layouts leave bare, whose place in the line says what they are."""

import math
import re
from dataclasses import replace

from collectors.logs import labels
from collectors.logs.fields import Field
from collectors.logs.labels import Role

_MOST_UNNAMED_EPOCHS = 1000
_THEN_LOSS = re.compile(r"\] (?:train.)?loss")


def named_by_position(fields: list[Field]) -> list[Field]:
    named = list(fields)
    has_loss = any(each.label.role is Role.LOSS for each in fields)
    validated = any(each.label.evaluation and each.label.metric for each in fields)
    roles = {each.label.role for each in fields if each.whole}

    def name(index: int, role: Role, rank: int = 0) -> None:
        label = replace(named[index].label, role=role, rank=rank, assigned=False)
        named[index] = replace(named[index], label=label)

    for index, each in enumerate(fields):
        previous = named[index - 1] if index else None
        bare = each.label.role is Role.NONE
        joint = each.before.strip()
        if previous and bare and previous.label.role in (Role.STEP, Role.EPOCH):
            if "loss" in previous.label.words and joint in (":", "=") and not each.total:
                name(index, Role.LOSS, labels.PLAIN_LOSS)  # loss at step 200: 0.53
                continue
            if previous.label.role is Role.EPOCH and each.total and Role.STEP not in roles:
                name(index, Role.STEP, labels.BATCH)  # Epoch: [3][10/500]
                continue
        if previous and bare and _is_an_index(previous, joint):
            # loss 1: 0.65 loss 2: 0.1
            unnamed_index = replace(previous.label, role=Role.OTHER, metric=False)
            named[index - 1] = replace(previous, label=unnamed_index)
            if previous.label.role is Role.LOSS:
                part = replace(previous.label, rank=labels.PART_LOSS, metric=False)
                named[index] = replace(each, label=part)
            continue
        if (
            each.label.name == "cost"
            and not has_loss
            and each.spelled_seconds is None
            and "time" not in each.label.words
        ):
            name(index, Role.LOSS, labels.MEAN_LOSS)
        if not has_loss or not each.whole or Role.STEP in roles:
            continue
        opens = previous is not None and previous.whole and Role.EPOCH not in roles
        if (
            previous
            and opens
            and bare
            and (
                (
                    each.total
                    and joint in ("[", "][", "] [")
                    and previous.label.name in ("", "train")
                )
                or (joint == "," and previous.before.endswith("[") and each.after.startswith("]"))
            )
        ):
            name(index - 1, Role.EPOCH)  # Train: 3 [10/500], or [3/25][10/500], or [3, 2000]
            name(index, Role.STEP, labels.BATCH)
        elif each.total:
            unnamed = bare or joint.endswith("[") or each.label.name in labels.TRAINING
            # A line that reports a validation too, out of a modest total, closes an epoch.
            closes = validated and each.total <= _MOST_UNNAMED_EPOCHS and Role.EPOCH not in roles
            if unnamed and each.value <= each.total:
                name(index, Role.EPOCH if closes else Role.STEP, labels.BATCH)
        elif bare and joint.endswith("[") and each.value >= 100 and _THEN_LOSS.match(each.after):
            name(index, Role.STEP, labels.BATCH)  # [200] loss; a small number may be a rank
    return named


def _is_an_index(field: Field, joint: str) -> bool:
    """Whether the number is a part of the next one's name."""
    figure = field.label.role in (Role.LOSS, Role.TIME) or field.label.metric
    return (
        figure and field.whole and math.isfinite(field.value) and joint.lstrip("]) ") in (":", "=")
    )
