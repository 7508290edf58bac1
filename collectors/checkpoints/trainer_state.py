"""Reads the trainer_state.json that Hugging Face's Trainer writes into each checkpoint."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from collectors.common.units import MIB
from collectors.host.files import open_regular

_MAX_BYTES = 64 * MIB


@dataclass(frozen=True)
class TrainerState:
    """The values that gpuward uses from a trainer_state.json."""

    step: int | None = None
    total_steps: int | None = None
    loss: float | None = None
    stopped_early: bool = False  # training was asked to stop before its last step
    by_hook: bool = False  # gpuward's hook wrote the file, for a hand-written training loop
    out_of_patience: bool = False  # early stopping has ended the training as planned


def read_trainer_state(path: Path) -> TrainerState | None:
    """Return the state, or None if the file is too large or is not a whole JSON object."""
    with open_regular(path) as file:
        if file.seek(0, 2) > _MAX_BYTES:
            return None
        size = file.tell()
        file.seek(0)
        content = file.read(size)
    try:
        state = json.loads(content)
    except (ValueError, RecursionError):
        return None
    if not isinstance(state, dict):
        return None
    step, total = _count(state.get("global_step")), _count(state.get("max_steps")) or None
    stopping = _callback_value(state, "TrainerControl", "args", "should_training_stop")
    by_hook = state.get("written_by") == "gpuward-hook"
    early = stopping is True and (
        by_hook or (step is not None and total is not None and step < total)
    )
    loss, planned = _last_loss(state.get("log_history")), _ran_out_of_patience(state)
    return TrainerState(step, total, loss, early and not planned, by_hook, planned)


def _callback_value(state: object, *keys: str) -> object:
    for key in ("stateful_callbacks", *keys):
        state = state.get(key) if isinstance(state, dict) else None
    return state


def _ran_out_of_patience(state: object) -> bool:
    """Whether `EarlyStoppingCallback` ended the training, which has then finished as planned."""
    name = "EarlyStoppingCallback"
    waited = _count(_callback_value(state, name, "attributes", "early_stopping_patience_counter"))
    patience = _count(_callback_value(state, name, "args", "early_stopping_patience"))
    return bool(waited and patience is not None and waited >= patience)


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**63 else None


def _last_loss(history: object) -> float | None:
    """Return the last training loss in the state's `log_history`."""
    for entry in reversed(history if isinstance(history, list) else []):
        loss = entry.get("loss") if isinstance(entry, dict) else None
        if isinstance(loss, float) or _count(loss) is not None:
            norm = entry.get("grad_norm")
            # The Trainer records a NaN loss as 0, but the gradient norm beside it stays NaN.
            hidden_nan = loss == 0 and isinstance(norm, float) and math.isnan(norm)
            return math.nan if hidden_nan else float(entry["loss"])
    return None
