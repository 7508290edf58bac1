"""Recognises which framework wrote a save, and checks that framework's sign of completion."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from collectors.checkpoints import accelerate, dcp, names
from collectors.checkpoints.contents import Contents
from collectors.checkpoints.disk import ReadCache, stamp_of
from collectors.checkpoints.formats import Structure, structure_of
from collectors.checkpoints.overwrite import any_created_before, is_overwritten
from collectors.checkpoints.trainer_state import TrainerState, read_trainer_state
from collectors.common.units import MIB
from collectors.host.files import open_regular

_HUGGINGFACE_FILES = frozenset({"config.json", "adapter_config.json", "training_args.bin"})
# A tracker is a small file beside the saves that names the last complete one.
_MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"
# `epoch=2-step=36.ckpt`, `last-v1.ckpt` or `hpc_ckpt_1.ckpt`.
_LIGHTNING = re.compile(r"(.*(epoch|step)=\d+.*|last(-v\d+)?|hpc_ckpt_\d+)\.ckpt")
_DEEPX_COUNTERPARTS = {"params": "states", "states": "params"}
_MAX_ORBAX_RECORD_BYTES = 1 * MIB
_SAME_SAVE_S = 2.0  # files written further apart than this may belong to different saves


class Completeness(IntEnum):
    """How far a save's files prove that it is complete. The weakest evidence decides."""

    UNFINISHED = 0
    IF_QUIET = 1  # nothing is missing, but it counts as complete only once its files stop changing
    FINISHED = 2


@dataclass(frozen=True)
class LayoutMatch:
    """The framework that wrote a save, and what its files show."""

    layout: str  # as in `Checkpoint.layout`
    proof: Completeness
    ranks: frozenset[int] = frozenset()
    state: TrainerState = field(default_factory=TrainerState)
    weights_only: bool = False


def examine(contents: Contents, earlier: Sequence[Contents], disk: ReadCache) -> LayoutMatch | None:
    """Return the save's layout and completeness, or None if it is not a checkpoint after all.

    `earlier` holds the previous saves of the same series, oldest first.
    """
    match_layout = _match_files if contents.save.files else _match_folder
    match = match_layout(contents, earlier, disk)
    if match and match.proof and _is_visibly_unfinished(contents, disk):
        return LayoutMatch(match.layout, Completeness.UNFINISHED, match.ranks, match.state)
    return match


def _only_if(condition: object, proof: Completeness = Completeness.FINISHED) -> Completeness:
    """Return `proof` if the condition holds, or else UNFINISHED."""
    return proof if condition else Completeness.UNFINISHED


def _is_visibly_unfinished(contents: Contents, disk: ReadCache) -> bool:
    """Return whether a marker, temporary name, missing shard or bad file shows a partial save.

    These signs apply to every layout.
    """
    path = contents.save.path
    entries = [*contents.file_names, *(folder.name for folder in contents.folders)]
    return (
        names.SENTINEL in entries
        or any(map(names.is_temporary, entries))
        or _has_nemo_marker(path)
        or names.lacks_shards(each.name for each in contents.payload)
        or dcp.is_unfinished(contents, disk)
        or not _structures(contents, disk) <= {Structure.WHOLE, Structure.UNKNOWN}
    )


def _structures(contents: Contents, disk: ReadCache) -> set[Structure | None]:
    """Return the structures found among the save's tensor files. None means an unreadable file."""
    # A DCP shard cannot be checked: it holds any number of archives in a row, or none.
    checked = (path for path in contents.payload if path.suffix != ".distcp")
    return {disk.read(path, contents.files[path], structure_of) for path in checked}


def _has_nemo_marker(path: Path) -> bool:
    """Return whether NeMo's `NAME-unfinished` file marks this save as in progress."""
    # A model-parallel save is in `mp_rank_00/`, and its marker is one level up.
    folder = path.parent.parent if re.match(r"[mt]p_rank_", path.parent.name) else path.parent
    bases = {path.name, path.name.removesuffix(".ckpt")}
    return any(stamp_of(folder / f"{base}-unfinished") for base in bases)


def _is_nemo(path: Path) -> bool:
    return "consumed_samples" in path.name or _has_nemo_marker(path)


def _has_weights(contents: Contents) -> bool:
    return any(not names.is_extra(path.name) for path in contents.payload)


def _has_usual_files(contents: Contents, earlier: Sequence[Contents]) -> bool:
    """Return whether the save has every kind of file that the previous two saves both had.

    A save that stops between `model.pt` and `optimizer.pt` leaves no truncated file, so only this
    comparison reveals it.
    """
    usual = [each.roles for each in earlier[-2:] if each.roles & contents.roles]
    return not usual or frozenset.intersection(*usual) <= contents.roles


def _match_files(contents: Contents, earlier: Sequence[Contents], disk: ReadCache) -> LayoutMatch:
    """Examine a save that consists of loose files, such as `model_100.pt` and `optim_100.pt`."""
    path = contents.save.path
    if path.suffix == ".index":  # TensorFlow writes the index after the data
        index = contents.files.get(path)
        whole = index and index.size and not names.lacks_shards(contents.file_names)
        return LayoutMatch("tensorflow", _only_if(whole, Completeness.IF_QUIET))
    if _is_nemo(path):
        layout = "nemo"
    elif _LIGHTNING.fullmatch(names.final_name(path.name)) or "lightning_logs" in path.parts:
        layout = "lightning"
    elif _is_composer(path):
        layout = "composer"
    else:
        layout = "keras" if path.name.endswith((".keras", ".weights.h5")) else "file"
    times = [stamp.written for stamp in contents.files.values()]
    # If the files differ in age, some may be left from the previous save under the same names.
    mixed = contents.partly_rewritten or max(times) - min(times) > _SAME_SAVE_S
    proven = _structures(contents, disk) == {Structure.WHOLE} and not mixed
    # A sentinel beside the files applies to them only if they were written after it.
    sentinel = stamp_of(path.with_name(names.SENTINEL))
    possible = (
        _has_weights(contents)
        and _has_usual_files(contents, earlier)
        and not (sentinel and sentinel.written <= contents.written)
    )
    proof = _only_if(possible, Completeness.FINISHED if proven else Completeness.IF_QUIET)
    return LayoutMatch(layout, proof, _ranks_of_files(contents, earlier))


def _ranks_of_files(contents: Contents, earlier: Sequence[Contents]) -> frozenset[int]:
    """Return the ranks in the files' names, or none if only rank 0 is expected to write."""
    path = contents.save.path
    ranks = names.ranks_of(contents.file_names)
    # Composer names its one file after rank 0, unless each rank writes into `ep0-ba100/`.
    one_file = _is_composer(path) and not names.COMPOSER.fullmatch(path.parent.name)
    return frozenset() if ranks == {0} and (one_file or contents.repeats(earlier)) else ranks


def _is_composer(path: Path) -> bool:
    name = names.final_name(path.name)
    has_link = name.endswith("-rank0.pt") and stamp_of(path.with_name("latest-rank0.pt"))
    return bool(names.COMPOSER.search(name) or has_link)


def _match_folder(
    contents: Contents, earlier: Sequence[Contents], disk: ReadCache
) -> LayoutMatch | None:
    """Examine a save that is a folder, trying each framework's layout in turn."""
    path, file_names, top_names = contents.save.path, contents.file_names, contents.top_names
    numbered = re.fullmatch(r"(tmp-)?checkpoint-\d+", path.name)
    # accelerate: any folder with `random_states_0.pkl`. diffusers names it as the Trainer would.
    if accelerate.ranks_of(contents):
        return _match_accelerate(contents, earlier)
    # Hugging Face: `checkpoint-500/`. A training loop may call `save_pretrained` on such a folder.
    by_loop = "training_args.bin" not in top_names and contents.repeats(earlier)
    configured = top_names & _HUGGINGFACE_FILES and not (by_loop and _has_weights(contents))
    if names.TRAINER_STATE in top_names or (
        numbered and (configured or contents.has_fsdp_model or numbered[1])
    ):
        return _match_huggingface(contents, disk)
    # Orbax: `500/`, which is named `500.orbax-checkpoint-tmp-0/` while it is written.
    if names.ORBAX_TEMPORARY in path.name or not names.ORBAX_MARKERS.isdisjoint(file_names):
        records = (each for each in contents.files if each.name == "_CHECKPOINT_METADATA")
        committed = all(disk.read(p, contents.files[p], _is_committed) for p in records)
        return LayoutMatch("orbax", _only_if(committed and not _lacks_deepx_counterpart(path)))
    if _is_nemo(path):
        return LayoutMatch("nemo", _only_if(contents.payload))
    # verl: `global_step_50/actor/model_world_size_8_rank_0.pt`, with Megatron-LM's tracker.
    tracker = path.parent / _MEGATRON_TRACKER
    if path.name.startswith("global_step_") and path / "actor" in contents.folders:
        return LayoutMatch("verl", _completeness_by_tracker(tracker, contents, earlier, disk))
    # Megatron-LM: `iter_0002000/mp_rank_00/model_optim_rng.pt`.
    if stamp_of(tracker) or (
        re.fullmatch(r"iter_\d{7}", path.name)
        and (not file_names or {"model_optim_rng.pt", "common.pt"} & set(file_names))
    ):
        return LayoutMatch("megatron", _completeness_by_tracker(tracker, contents, earlier, disk))
    if any(name.endswith(names.DEEPSPEED_ENDINGS) for name in file_names):
        return _match_deepspeed(contents, earlier, disk)
    if accelerate.has_begun(contents, earlier):
        return LayoutMatch("accelerate", Completeness.UNFINISHED)
    if contents.dcp_groups:
        return _match_dcp(contents, earlier)
    if not contents.payload and not numbered and names.SENTINEL not in top_names:
        return None  # a folder such as `step_500/` that holds only images or scores
    saved = _has_weights(contents) or (
        not contents.payload and contents.size_bytes and not set(file_names) <= _HUGGINGFACE_FILES
    )
    proof = _only_if(saved and _has_usual_files(contents, earlier), Completeness.IF_QUIET)
    return LayoutMatch("folder", proof, names.ranks_of(file_names))


def _ends_with(contents: Contents, name: str) -> bool:
    """Return whether the save has this last file, and it is not left from the previous save."""
    marker = contents.save.path / name
    files = contents.files
    return marker in files and not is_overwritten(files, marker, contents.resume_files)


def _match_accelerate(contents: Contents, earlier: Sequence[Contents]) -> LayoutMatch:
    deepspeed = any(name.endswith(names.DEEPSPEED_ENDINGS) for name in contents.file_names)
    finished = (
        accelerate.has_finished(contents, earlier)
        and _has_weights(contents)
        and _has_usual_files(contents, earlier)
        and (not deepspeed or _ends_with(contents, "latest"))
    )
    return LayoutMatch("accelerate", _only_if(finished), accelerate.ranks_of(contents))


def _match_deepspeed(
    contents: Contents, earlier: Sequence[Contents], disk: ReadCache
) -> LayoutMatch:
    """Examine `TAG/mp_rank_00_model_states.pt`. The tracker `latest` is written beside `TAG/`."""
    path = contents.save.path
    if path.suffix == ".ckpt":
        return LayoutMatch("lightning", _only_if(_ends_with(contents, "latest")))
    by_accelerate = path / "pytorch_model" in contents.folders
    if not by_accelerate and "latest" not in contents.top_names:  # the save is `TAG/` itself
        proof = _completeness_by_tracker(path.parent / "latest", contents, earlier, disk)
        return LayoutMatch("deepspeed", proof)
    finished = _ends_with(contents, "latest") and _has_usual_files(contents, earlier)
    if by_accelerate:  # it can be loaded already, but accelerate is about to add its own files
        return LayoutMatch("accelerate", _only_if(finished, Completeness.IF_QUIET))
    return LayoutMatch("deepspeed", _only_if(finished))


def _match_dcp(contents: Contents, earlier: Sequence[Contents]) -> LayoutMatch:
    """Examine a folder of DCP shards. `dcp.is_unfinished` checks the shards themselves."""
    path = contents.save.path
    usual = _has_usual_files(contents, earlier)
    # Lightning adds `meta.pt` after the shards, and cannot resume without it.
    named = path.suffix == ".ckpt" or "lightning_logs" in path.parts
    if named and ("meta.pt" in contents.top_names or not contents.repeats(earlier)):
        return LayoutMatch("lightning", _only_if(usual and _ends_with(contents, "meta.pt")))
    return LayoutMatch("composer" if _is_composer(path) else "dcp", _only_if(usual))


def _match_huggingface(contents: Contents, disk: ReadCache) -> LayoutMatch | None:
    """Examine a folder from Hugging Face's Trainer, or from gpuward's hook, which imitates it."""
    # The state file is written last, so it is the sign of completion. A missing sentinel proves
    # nothing: any rank may remove it, and ordinary saves never have one.
    file, top_names = contents.save.path / names.TRAINER_STATE, contents.top_names
    stamp = contents.files.get(file)
    state = disk.read(file, stamp, read_trainer_state) if stamp else None
    ranks = names.ranks_of(name for name in top_names if name.startswith("rng_state_"))
    if not stamp or not state:
        return LayoutMatch("huggingface", Completeness.UNFINISHED, ranks)
    if state.by_hook and len(contents.files) == 1:
        # The hook wrote only its state file here. That is not an unfinished save, because the
        # rank that saves the weights may use another disk.
        return None
    by_trainer = not state.by_hook and (
        bool(top_names & _HUGGINGFACE_FILES) or contents.has_fsdp_model
    )
    if by_trainer:
        saved = _has_weights(contents) and _ends_with(contents, names.TRAINER_STATE)
    else:  # a training loop may keep its weights in any format
        others = (name for name in contents.file_names if name != names.TRAINER_STATE)
        saved = state.by_hook or not all(map(names.is_extra, others))
    deepspeed = any(name.endswith("_model_states.pt") for name in contents.file_names)
    whole = saved and ("latest" in top_names or not deepspeed)
    # When a folder is saved into again, the previous save's state file is still there. Weights that
    # are newer than the state file reveal this.
    weights = (contents.files[p] for p in contents.payload if not p.name.startswith("rng_state"))
    stale = any(each.written > stamp.written + _SAME_SAVE_S for each in weights)
    proof = _only_if(whole, Completeness.IF_QUIET if stale else Completeness.FINISHED)
    optimizer = any("optim" in each.name for each in (*contents.files, *contents.folders))
    layout = "folder" if state.by_hook else "huggingface"
    return LayoutMatch(layout, proof, ranks, state, weights_only=by_trainer and not optimizer)


def _is_committed(record: Path) -> bool:
    """Return whether Orbax's `_CHECKPOINT_METADATA` is free of signs of an unfinished save.

    Orbax writes it with a null commit time at the start, and rewrites it in place at the end.
    """
    with open_regular(record) as file:
        content = file.read(_MAX_ORBAX_RECORD_BYTES).strip()
    truncated = not content or (content.startswith(b"{") and not content.endswith(b"}"))
    return not truncated and not re.search(rb'"commit_timestamp_nsecs"\s*:\s*null', content)


def _lacks_deepx_counterpart(path: Path) -> bool:
    """Return whether the other half of a DeepX save is missing.

    DeepX resumes only from both `params/latest.pytree/epoch_12` and
    `states/latest.pytree/epoch_12`.
    """
    half = path.parent.parent
    if path.parent.suffix != ".pytree" or half.name not in _DEEPX_COUNTERPARTS:
        return False
    other = half.with_name(_DEEPX_COUNTERPARTS[half.name])
    expected = half.name == "params" or stamp_of(other)
    return bool(expected) and not stamp_of(other / path.parent.name / path.name)


def _completeness_by_tracker(
    file: Path, contents: Contents, earlier: Sequence[Contents], disk: ReadCache
) -> Completeness:
    """Judge a save by its tracker file, which is rewritten after each save to name it."""
    stamp = stamp_of(file)
    text = disk.read(file, stamp, _read_tracker) if stamp else None
    if not stamp or not text or not contents.payload:
        return Completeness.UNFINISHED
    name = contents.save.path.name
    step, tracked = names.step_of(name, folder=True), names.step_of(text, folder=True)
    written_since = contents.written > stamp.written + _SAME_SAVE_S
    if text == name or (step is not None and step == tracked):
        # Files that existed before the tracker and changed after it are being overwritten.
        newer = [path for path in contents.payload if contents.files[path].written > stamp.written]
        if newer and any_created_before(newer, file):
            return Completeness.UNFINISHED
        return Completeness.IF_QUIET if written_since else Completeness.FINISHED
    # The tracker names another save. This one can be complete only if it came before that.
    passed = step is not None and tracked is not None and step < tracked
    return _only_if(passed and not written_since and _has_usual_files(contents, earlier))


def _read_tracker(path: Path) -> str:
    with open_regular(path) as file:
        return file.read(256).decode("utf-8-sig", errors="replace").strip()
