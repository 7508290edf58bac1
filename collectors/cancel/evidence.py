"""Decides whether a run has saved since its cancel was requested.

A layout can only show that a save is incomplete. To count, a save must also pass these checks,
which hold for any writer:

1. No process of the run holds one of its files open for writing.
2. It is new in content and step, and resembles the run's earlier saves (see `resemblance`).
3. The run has since moved on: it has logged more progress, or has exited by itself.

Where there is no earlier save to compare with, or no log to show progress, it takes longer.
"""

import re
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from collectors.cancel import resemblance
from collectors.cancel.observations import Observation, Progress, SaveObserver
from collectors.cancel.plans import Plan
from collectors.cancel.shapes import SaveShape
from collectors.checkpoints import names
from collectors.checkpoints.checkpoint import Checkpoint

# A save of an unknown shape may be the first of several files that a background thread writes.
_UNKNOWN_SHAPE_WAIT_S = 15.0
# A log that usually reports progress this often is always waited for. With a sparser log, or with
# none, a save counts once it has been unchanged for one of the next three times.
_FREQUENT_LOG_S = 60.0
_NO_LOG_WAIT_S = 1.0
_SPARSE_LOG_WAIT_S = 30.0
_NO_LOG_UNKNOWN_SHAPE_WAIT_S = 120.0
_CLOCK_SLACK_S = 5  # a file server's clock may differ from this machine's
# A save under a new name that is this many times larger shows that the earlier ones were partial.
_LARGER = 1.5
# Errors with which a trainer or its launcher exits after a signal, although its save has succeeded.
_ERROR_OF_A_STOP = re.compile("signal|sigterm|interrupt|preempt|ChildFailedError", re.IGNORECASE)

State = Literal[
    "old",  # it was there before the request
    "saved",
    "waiting",  # nothing is wrong with it, but there is not enough evidence yet
    "partial",  # it is being written, or was cut short
    "unrelated",  # it is whole, but is not a new checkpoint of this run
]


@dataclass(frozen=True)
class Verdict:
    """What the evidence shows about one checkpoint."""

    checkpoint: Checkpoint
    state: State
    reason: str = ""  # why it does not count
    is_main: bool = True  # it is a checkpoint to resume from, not a small part or a by-product
    # The reason rests on this node's own processes or log, so no other node may count the save.
    vetoes: bool = False
    unchanged_s: float | None = None  # how long it has been seen unchanged; None unless it is new


@dataclass
class _Scan:
    """The inputs that all the verdicts of one poll share."""

    plan: Plan
    new: list[Observation]
    progress: Progress
    exited: bool
    own: list[SaveShape] = field(init=False)

    def __post_init__(self) -> None:
        self.own = [each for each in self.plan.earlier if each.written >= self.plan.run_started]


def is_new(checkpoint: Checkpoint, plan: Plan) -> bool:
    """Whether the checkpoint has been written or rewritten since the plan was made."""
    if (written := plan.already_there.get(str(checkpoint.path))) is not None:
        return written != checkpoint.written
    return checkpoint.written >= plan.at - _CLOCK_SLACK_S


class SaveVerifier:
    """Weighs the evidence for one cancel, poll by poll. Call it with the run owner's rights."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._progress = Progress()
        self._observer = SaveObserver(now)
        # First saves of their series, to which the next ones are compared.
        self._learnt: dict[str, SaveShape] = {}

    def judge(
        self,
        plan: Plan,
        found: Sequence[Checkpoint],
        being_written: Collection[Path],
        progress: Progress | None,
        *,
        exited: bool,
    ) -> list[Verdict]:
        """Return a verdict for each checkpoint.

        `progress` is None if the log was not read. `exited`: all ranks have exited by themselves.
        """
        self._progress = progress or self._progress
        new = [each for each in found if is_new(each, plan)]
        observed = self._observer.observe(new, progress)
        side_files = _side_files(found)
        saves = [each for path, each in observed.items() if path not in side_files]
        scan = _Scan(plan, saves, self._progress, exited)
        main = {each.path for each in resemblance.main_saves(plan.earlier)}
        by_products = {each.path for each in plan.earlier} - main
        verdicts = []
        for checkpoint in found:
            observation = observed.get(checkpoint.path)
            is_main = str(checkpoint.path) not in by_products
            state: State = "old"
            reason, vetoes = _visibly_unfinished(checkpoint, being_written), True
            if checkpoint.path in side_files and not _is_open(checkpoint, being_written):
                reason = self._why_unsettled(observation, exited=exited)
                state = "partial" if reason else "old"
                is_main = bool(reason)
            elif reason:
                state = "partial"
            elif observation:
                state, reason, vetoes = self._judge_new(checkpoint, observation, scan)
                is_main = state != "unrelated"
                overwrites = partial(resemblance.has_fixed_number, observation.shape)
                if not plan.signalled and any(map(overwrites, plan.earlier)):
                    checkpoint = replace(checkpoint, step=None)
            unchanged_s = self._now() - observation.seen_at if observation else None
            verdicts.append(Verdict(checkpoint, state, reason or "", is_main, vetoes, unchanged_s))
        return verdicts

    def _why_unsettled(self, side_file: Observation | None, *, exited: bool) -> str | None:
        """Why the save that a side file belongs to may still be going on."""
        if side_file is None or side_file.moved_on or exited:
            return None
        if self._now() - side_file.seen_at >= _UNKNOWN_SHAPE_WAIT_S:
            return None
        return "the run has logged no later step since writing it"

    def _judge_new(
        self, checkpoint: Checkpoint, observation: Observation, scan: _Scan
    ) -> tuple[State, str | None, bool]:
        """Return the state of a new save that looks whole, the reason, and whether it vetoes."""
        plan = scan.plan
        if plan.verified.get(str(checkpoint.path)) == checkpoint.written:
            return "saved", None, False
        if reason := self._why_unrelated(observation, scan):
            return "unrelated", reason, False
        save = observation.shape
        learnt = [each for each in self._learnt.values() if _is_earlier(each, save)]
        usual = [*scan.own, *learnt]
        if reason := _lacks_ranks(checkpoint, plan) or resemblance.missing_parts(save, usual):
            return "partial", reason, True
        companions = _new_companions(save, usual, scan)
        if missing := [name for name, found in companions.items() if found is None]:
            return (
                "partial",
                f"the run's earlier saves came with {missing[0]}, and it has not",
                True,
            )
        has_log = scan.progress.position is not None and not self._observer.log_moves_with_saves
        is_familiar = bool(resemblance.in_series(save, usual))
        if not is_familiar and save.kind != "unknown" and (observation.moved_on or not has_log):
            self._learnt[save.series] = save
        parts = [observation, *filter(None, companions.values())]
        return self._weigh(parts, scan, is_familiar=is_familiar)

    def _why_unrelated(self, observation: Observation, scan: _Scan) -> str | None:
        plan, save = scan.plan, observation.shape
        known = [*scan.own, *(each.shape for each in scan.new if each is not observation)]
        final_save = plan.signalled and scan.exited
        if reason := resemblance.not_a_checkpoint(save, known, any_name=final_save):
            return reason
        if not resemblance.main_saves(scan.own):
            resumed = resemblance.resumed_from(save, plan.earlier)
            if reason := resemblance.not_a_checkpoint(save, resumed, any_name=True):
                return reason
        if reason := resemblance.old_step(save, scan.own, signalled=plan.signalled):
            return reason
        if (
            save.path not in plan.already_there
            and (save.step or plan.passed_step) < plan.passed_step
        ):
            return "its step is one that the run had already passed"
        if not save.digests:
            observation.shape = save = save.with_digests()
        # A signal can make a run save the step that it has just saved.
        earlier = [each for each in plan.earlier if not (final_save and each.path == save.path)]
        return resemblance.old_content(save, earlier)

    def _weigh(
        self, parts: list[Observation], scan: _Scan, *, is_familiar: bool
    ) -> tuple[State, str | None, bool]:
        """Decide whether a save with nothing wrong has been seen for long enough to count."""
        plan, save = scan.plan, parts[0].shape
        is_known = is_familiar or save.kind == "framework"
        if plan.signalled:
            # After a signal the run is never killed on this evidence, so it need not have moved on.
            error = scan.progress.error
            if not is_known and error and not _ERROR_OF_A_STOP.search(error):
                return "waiting", "it is the run's first save, and the run logged an error", True
            if is_known or scan.exited:
                return "saved", None, False
            return "waiting", "it is the run's first save, and the run has not exited", False
        if not is_known and (reason := _why_unrecognised(save, scan)):
            return "waiting", reason, False
        if scan.exited:
            if is_known:
                return "saved", None, False
            return "waiting", "it is the run's first save, and the run exited after it", False
        unchanged_s = self._now() - max(each.seen_at for each in parts)
        moved_on = all(each.moved_on and (is_known or not each.caught_up_to) for each in parts)
        if not moved_on and plan.killed:
            return "waiting", "the run was stopped before it had logged a later step", False
        if not moved_on:
            needed_s = self._wait_without_progress(scan.progress, is_known=is_known)
            if needed_s is None:
                return "waiting", "the run has logged no later step since writing it", True
            if unchanged_s < needed_s:
                return "waiting", "the run's log does not show whether it has moved on", False
        if not is_known and unchanged_s < _UNKNOWN_SHAPE_WAIT_S:
            return "waiting", "it is the run's first save, and more files may follow", False
        in_doubt = not moved_on or any(each.partly_rewritten for each in parts)
        if in_doubt and unchanged_s < _overwrite_span_s([each.shape for each in parts], plan):
            return "waiting", "some of its files may be left from the previous save", False
        return "saved", None, False

    def _wait_without_progress(self, progress: Progress, *, is_known: bool) -> float | None:
        """How long a save must stay unchanged if the log shows no progress. None means forever."""
        has_log = progress.position is not None and not self._observer.log_moves_with_saves
        if has_log and (progress.usual_gap_s or _FREQUENT_LOG_S) < _FREQUENT_LOG_S:
            return None
        if not is_known:
            return _NO_LOG_UNKNOWN_SHAPE_WAIT_S
        return _SPARSE_LOG_WAIT_S if has_log else _NO_LOG_WAIT_S


def _side_files(found: Sequence[Checkpoint]) -> set[Path]:
    """Files such as an `optimizer.pt` that is overwritten beside each numbered save."""
    folders = {each.path.parent for each in found if names.position_of(each.path.name)}
    return {
        each.path
        for each in found
        if each.path.parent in folders
        and each.path in each.files
        and not names.position_of(each.path.name)
        and all(names.is_extra(path.name) for path in each.files)
    }


def _is_earlier(other: SaveShape, save: SaveShape) -> bool:
    """Whether `other` is an earlier save, and not an earlier stage of writing this one."""
    if other.path != save.path:
        return other.written < save.written and (
            not save.is_numbered or other.position != save.position
        )
    return any(save.members.get(path) != member for path, member in other.members.items())


def _is_open(checkpoint: Checkpoint, being_written: Collection[Path]) -> bool:
    position = names.position_of(checkpoint.path.name)
    for path in being_written:
        if path.is_relative_to(checkpoint.path) or path in checkpoint.files:
            return True
        # safetensors writes `.tmpXXXXXX` beside the file that it is about to replace. A file that
        # is named after the same step is a part of the save, whatever its type.
        same_step = position is not None and names.position_of(path.name) == position
        if path.parent == checkpoint.path.parent and (same_step or names.is_temporary(path.name)):
            return True
    return False


def _visibly_unfinished(checkpoint: Checkpoint, being_written: Collection[Path]) -> str | None:
    if _is_open(checkpoint, being_written):
        return "the run has a file of it open for writing"
    if not checkpoint.complete and not checkpoint.settling:
        return "a file of it is missing or cut short"
    return None


def _lacks_ranks(checkpoint: Checkpoint, plan: Plan) -> str | None:
    """Ranks that stop at different steps leave their files in different folders."""
    if checkpoint.ranks and (missing := plan.rank_numbers - checkpoint.ranks):
        return f"it has no file from rank {min(missing)}"
    return None


def _new_companions(
    save: SaveShape, usual: Sequence[SaveShape], scan: _Scan
) -> dict[str, Observation | None]:
    """By name: the new saves that should come with this one. None marks one that has not come."""
    found: dict[str, Observation | None] = {}
    for series, before in resemblance.companions(save, usual).items():
        same = (each for each in scan.new if each.shape.series == series)
        matching = (e for e in same if not save.is_numbered or e.shape.position == save.position)
        found[resemblance.name_of(before.path)] = next(matching, None)
    return found


def _why_unrecognised(save: SaveShape, scan: _Scan) -> str | None:
    """Why the first save of its series cannot count, however long it stays unchanged."""
    if save.kind == "unknown":
        return "nothing shows that it is a checkpoint, and the run has made no save to compare with"
    main = resemblance.main_saves(scan.own)
    if main and save.size_bytes < _LARGER * max(each.size_bytes for each in main):
        return f"it is not named like the run's checkpoint {resemblance.name_of(main[-1].path)}"
    return None


def _overwrite_span_s(saves: Sequence[SaveShape], plan: Plan) -> float:
    """The time between the first and the last file of a save that is overwritten in place.

    Files of two different saves span almost a whole interval between saves, and stay that way only
    briefly. A save that stays unchanged for longer than its span is therefore one save.
    """
    if saves[0].is_numbered or saves[0].kind == "framework":
        return 0
    written = (member.written for save in saves for member in save.members.values())
    times = [at for at in written if at >= plan.at - _CLOCK_SLACK_S]
    return max(times) - min(times) if times else 0
