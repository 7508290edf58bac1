"""Picks the checkpoint that a run is to resume from. Call it with the owner's rights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from collectors.checkpoints import names
from collectors.checkpoints.resume import resume_hint
from collectors.checkpoints.scan import Checkpoint, CheckpointScanner
from collectors.host.files import printable
from collectors.requests import RefusedError, SavedCheckpoint
from collectors.restart.records import RunRecord
from collectors.restart.resuming import Resuming
from collectors.run_files.own_saves import series_of

_CLOCK_SLACK_S = 2.0  # a file server's clock may differ from this node's
# A file with no sign of its end is cut if it is this much smaller than the saves before it.
_USUAL_SIZE, _MIN_MISSING_BYTES = 0.9, 1024
# An optimizer's state is at least as large as the weights, so an export is at most half a save.
_FULL_SIZE = 0.6
_BY_PRODUCT_WORDS = frozenset({"best", "ema", "export", "exported", "merged", "averaged", "swa"})
_LAST_WORDS = frozenset({"last", "latest", "checkpoint", "ckpt", "state", "snapshot", "resume"})


@dataclass(frozen=True)
class Saves:
    """A run's checkpoints, sorted for a resume."""

    chosen: Checkpoint | None
    unfinished: Sequence[Checkpoint]  # newer than `chosen`, so that a trainer might prefer them
    found: Sequence[Checkpoint]
    notes: Sequence[str] = ()


def scan_saves(record: RunRecord, verified: str | None = None) -> list[Checkpoint]:
    """Return the checkpoints in the run's folders, without those of other runs that it knew of."""
    return CheckpointScanner().scan(
        map(Path, record.output_dirs),
        without=map(Path, record.foreign_dirs),
        only=_ownership(record, verified),
    )


def _ownership(record: RunRecord, verified: str | None) -> Callable[[Path], bool] | None:
    if record.own_saves is None:
        return None
    own = set(map(Path, record.own_saves))
    series = set(map(series_of, own)) if record.missed_end else set()
    return lambda path: path in own or printable(path) == verified or series_of(path) in series


def choose(
    record: RunRecord,
    found: Sequence[Checkpoint],
    resuming: Resuming,
    argv: Sequence[str],
    verified: str | None = None,
) -> Saves:
    """Pick the last real save, or the `verified` one. Refuses if another run's would be taken."""
    own = [each for each in found if each.written >= record.since - _CLOCK_SLACK_S]
    whole = [each for each in found if _is_whole(each, found)]
    usable = [each for each in whole if not each.weights_only]
    candidates = [each for each in usable if each in own] or [
        each for each in usable if _began_from(each, record, resuming, argv)
    ]
    chosen = next((each for each in whole if printable(each.path) == verified), None)
    if chosen is None or chosen.weights_only or not _standing(chosen):
        chosen = _last_save(candidates)
    if chosen is None:
        lacks_state = "Its checkpoints hold only weights, without the optimizer's state."
        return Saves(None, (), found, [lacks_state] if len(usable) < len(whole) else [])
    if printable(chosen.path) != verified:
        _refuse_if_saved_since(record, chosen)
    _refuse_if_overtaken(chosen, usable, resuming)
    unfinished = [
        each
        for each in found
        if each is not chosen
        and (each not in whole or (each.weights_only and each.series == chosen.series))
        and (each.written >= chosen.written or _is_further(each, chosen))
    ]
    notes = [] if _standing(chosen) else ["It has no other checkpoint, and this one may be old."]
    return Saves(chosen, unfinished, found, notes)


def as_saved(checkpoint: Checkpoint) -> SavedCheckpoint:
    hint = resume_hint(replace(checkpoint, complete=True))
    return SavedCheckpoint(
        path=printable(checkpoint.path), step=checkpoint.step, resume=hint and printable(hint)
    )


def _is_whole(checkpoint: Checkpoint, found: Sequence[Checkpoint]) -> bool:
    """Whether nothing shows that it is cut. A stopped run cannot add to one that is settling."""
    if not (checkpoint.complete or checkpoint.settling):
        return False
    earlier = [
        each.size_bytes
        for each in found
        if each.series == checkpoint.series and each.written < checkpoint.written
    ]
    if checkpoint.layout not in ("file", "folder") or not earlier:
        return True
    usual = min(earlier)
    return checkpoint.size_bytes >= min(_USUAL_SIZE * usual, usual - _MIN_MISSING_BYTES)


def _began_from(
    checkpoint: Checkpoint, record: RunRecord, resuming: Resuming, argv: Sequence[str]
) -> bool:
    """Whether a checkpoint that is older than the run is the one that the run resumed from."""
    if any(Path(word.rpartition("=")[2]).name == checkpoint.path.name for word in argv[1:]):
        return True
    was_told_to = not resuming.options.isdisjoint(word.partition("=")[0] for word in argv)
    step = None if record.progress.within_epoch else record.progress.step
    is_behind = bool(step and checkpoint.step and step < checkpoint.step)
    return (was_told_to or not resuming.words) and not is_behind


def _last_save(candidates: Sequence[Checkpoint]) -> Checkpoint | None:
    best = max(map(_standing, candidates), default=0)
    peers = [each for each in candidates if _standing(each) == best]
    newest = {each.series: each for each in sorted(peers, key=lambda each: each.written)}
    largest = max((each.size_bytes for each in newest.values()), default=0)
    full = (each for each in newest.values() if each.size_bytes >= _FULL_SIZE * largest)
    return max(full, key=lambda each: each.written, default=None)


def _standing(checkpoint: Checkpoint) -> int:
    """Rate the name: 2 for a regular save, 0 for a by-product such as `best.pt`, or else 1."""
    name = checkpoint.path.name
    words = set(names.words(names.stem(name)))
    if words & _BY_PRODUCT_WORDS or checkpoint.path.parent.name in _BY_PRODUCT_WORDS:
        return 0
    is_numbered = checkpoint.step is not None or checkpoint.epoch is not None
    is_export = name.endswith(".safetensors") and len(checkpoint.files) == 1
    return 2 if (is_numbered or words & _LAST_WORDS) and not is_export else 1


def _is_further(one: Checkpoint, other: Checkpoint) -> bool:
    """Whether `one` is numbered as a later save of the same series."""
    positions = ((one.step, other.step), (one.epoch, other.epoch))
    later = any(a is not None and b is not None and a > b for a, b in positions)
    return later and one.series == other.series


def _refuse_if_saved_since(record: RunRecord, chosen: Checkpoint) -> None:
    if record.ended_at and chosen.written > record.ended_at + _CLOCK_SLACK_S:
        raise RefusedError(f"another run has saved {printable(chosen.path)} since this one ended")


def _refuse_if_overtaken(
    chosen: Checkpoint, usable: Sequence[Checkpoint], resuming: Resuming
) -> None:
    further = next((each for each in usable if _is_further(each, chosen)), None)
    if further and not resuming.names_the_checkpoint:
        raise RefusedError(
            f"it would resume from {printable(further.path)}, which an earlier run left in its "
            "folder. Move that away first"
        )
