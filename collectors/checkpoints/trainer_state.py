"""Reading Hugging Face's trainer_state.json."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from collectors.host.files import open_regular
from collectors.units import MIB

_MOST_BYTES = 64 * MIB


@dataclass(frozen=True)
class TrainerState:
    step: int | None = None
    total_steps: int | None = None
    loss: float | None = None
    stopped_early: bool = False
    by_hook: bool = False  # gpuward's own, for home-made loops


def read_trainer_state(path: Path) -> TrainerState | None:
    """None unless it parses."""
    with open_regular(path) as file:
        if file.seek(0, 2) > _MOST_BYTES:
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
    stopping: object = state
    for key in ("stateful_callbacks", "TrainerControl", "args", "should_training_stop"):
        stopping = stopping.get(key) if isinstance(stopping, dict) else None
    by_hook = state.get("written_by") == "gpuward-hook"
    early = stopping is True and (
        by_hook or (step is not None and total is not None and step < total)
    )
    return TrainerState(step, total, _last_loss(state.get("log_history")), early, by_hook)


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**63 else None


def _last_loss(history: object) -> float | None:
    for entry in reversed(history if isinstance(history, list) else []):
        loss = entry.get("loss") if isinstance(entry, dict) else None
        if isinstance(loss, float) or _count(loss) is not None:
            norm = entry.get("grad_norm")
            # The Trainer records a NaN loss as 0.
            hidden_nan = loss == 0 and isinstance(norm, float) and math.isnan(norm)
            return math.nan if hidden_nan else float(entry["loss"])
    return None
