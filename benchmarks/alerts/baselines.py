"""What people use today to notice a hang. Each yields the times at which it would alert."""

from collections.abc import Callable, Iterator
from functools import partial

from simulate import MINUTE, Event

Baseline = Callable[[list[Event]], Iterator[float]]


def _silence(trace: list[Event], limit: float, alive: Callable[[Event], bool]) -> Iterator[float]:
    """Alert once per silence longer than `limit`, from the first event that is `alive` on."""
    last = None
    for event in trace:
        if event["type"] == "run_ended" and "guest" not in event["run"]:
            return
        if alive(event):
            last = event["time"]
        elif last is not None and event["time"] - last > limit:
            last = None
            yield event["time"]


def checkpoint_poll(trace: list[Event]) -> Iterator[float]:
    return _silence(trace, 12 * MINUTE, lambda e: e["type"] == "checkpoint" and e["complete"])


def zero_utilisation(trace: list[Event]) -> Iterator[float]:
    return _silence(trace, 15 * MINUTE, lambda e: "gpus" in e and all(g["util"] for g in e["gpus"]))


def step_timeout(trace: list[Event], minutes: float) -> Iterator[float]:
    return _silence(trace, minutes * MINUTE, lambda e: e["type"] in ("progress", "epoch"))


BASELINES: dict[str, Baseline] = {
    "no new checkpoint for 12 min": checkpoint_poll,
    "a GPU at 0% for 15 min": zero_utilisation,
    "no step for 10 min": partial(step_timeout, minutes=10),
    "no step for 30 min": partial(step_timeout, minutes=30),
}
