"""Each framework's sign that a save is complete."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from collectors.checkpoints import names
from collectors.checkpoints.contents import Contents
from collectors.checkpoints.disk import Disk, stamp_of
from collectors.checkpoints.formats import Structure, structure_of
from collectors.checkpoints.trainer_state import TrainerState, read_trainer_state
from collectors.host.files import open_regular

_HUGGINGFACE_FILES = frozenset({"config.json", "adapter_config.json", "training_args.bin"})
_MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"
_LIGHTNING = re.compile(r"(.*(epoch|step)=\d+.*|last(-v\d+)?|hpc_ckpt_\d+)\.ckpt")
_DEEPX_TWINS = {"params": "states", "states": "params"}
_SAME_SAVE_S = 2.0


class Proof(IntEnum):
    """The weakest of a save's proofs decides."""

    UNFINISHED = 0
    IF_QUIET = 1  # nothing is wrong, but only standing still shows that it is over
    FINISHED = 2


@dataclass(frozen=True)
class Finding:
    layout: str
    proof: Proof
    ranks: frozenset[int] = frozenset()
    state: TrainerState = field(default_factory=TrainerState)
    weights_only: bool = False


def examine(contents: Contents, earlier: Sequence[Contents], disk: Disk) -> Finding | None:
    """`earlier` are the saves before it in its series. None if it is no checkpoint after all."""
    finding = (_files if contents.save.files else _folder)(contents, earlier, disk)
    if finding and finding.proof and _is_visibly_unfinished(contents, disk):
        return Finding(finding.layout, Proof.UNFINISHED, finding.ranks, finding.state)
    return finding


def _only_if(condition: object, proof: Proof = Proof.FINISHED) -> Proof:
    return proof if condition else Proof.UNFINISHED


def _is_visibly_unfinished(contents: Contents, disk: Disk) -> bool:
    path = contents.save.path
    inner = [*contents.file_names, *(folder.name for folder in contents.folders)]
    return (
        names.SENTINEL in inner
        or any(map(names.is_temporary, inner))
        or _has_nemo_marker(path)
        or names.lacks_shards(each.name for each in contents.payload)
        or (_has_dcp_shards(contents) and ".metadata" not in inner)
        or not _structures(contents, disk) <= {Structure.WHOLE, Structure.UNKNOWN}
    )


def _structures(contents: Contents, disk: Disk) -> set[Structure | None]:
    """None stands for a file that cannot be read."""
    # A DCP shard is many archives in a row, or none.
    checked = (path for path in contents.payload if path.suffix != ".distcp")
    return {disk.read(path, contents.files[path], structure_of) for path in checked}


def _has_nemo_marker(path: Path) -> bool:
    folder = path.parent.parent if re.match(r"[mt]p_rank_", path.parent.name) else path.parent
    bases = {path.name, path.name.removesuffix(".ckpt")}
    return any(stamp_of(folder / f"{base}-unfinished") for base in bases)


def _is_nemo(path: Path) -> bool:
    return "consumed_samples" in path.name or _has_nemo_marker(path)


def _has_dcp_shards(contents: Contents) -> bool:
    return any(path.suffix == ".distcp" for path in contents.payload)


def _has_weights(contents: Contents) -> bool:
    return any(not names.is_extra(path.name) for path in contents.payload)


def _has_usual_files(contents: Contents, earlier: Sequence[Contents]) -> bool:
    """A save that stops between two files leaves only whole ones."""
    usual = [each.roles for each in earlier[-2:] if each.roles & contents.roles]
    return not usual or frozenset.intersection(*usual) <= contents.roles


def _files(contents: Contents, earlier: Sequence[Contents], disk: Disk) -> Finding:
    path = contents.save.path
    if _is_nemo(path):
        layout = "nemo"
    elif _LIGHTNING.fullmatch(names.final_name(path.name)) or "lightning_logs" in path.parts:
        layout = "lightning"
    else:
        layout = "keras" if path.name.endswith((".keras", ".weights.h5")) else "file"
    times = [stamp.written for stamp in contents.files.values()]
    mixed = contents.partly_rewritten or max(times) - min(times) > _SAME_SAVE_S
    proven = _structures(contents, disk) == {Structure.WHOLE} and not mixed
    sentinel = stamp_of(path.with_name(names.SENTINEL))
    possible = (
        _has_weights(contents)
        and _has_usual_files(contents, earlier)
        and not (sentinel and sentinel.written <= contents.written)
    )
    proof = _only_if(possible, Proof.FINISHED if proven else Proof.IF_QUIET)
    return Finding(layout, proof, names.ranks_of(contents.file_names))


def _folder(contents: Contents, earlier: Sequence[Contents], disk: Disk) -> Finding | None:
    path, inner = contents.save.path, contents.file_names
    top = {each.name for each in contents.files if each.parent == path}
    numbered = re.fullmatch(r"(tmp-)?checkpoint-\d+", path.name)
    if names.TRAINER_STATE in top or (numbered and (top & _HUGGINGFACE_FILES or numbered[1])):
        return _huggingface(contents, top, disk)
    if names.ORBAX_TEMPORARY in path.name or not names.ORBAX_MARKERS.isdisjoint(inner):
        return Finding("orbax", _only_if(not _lacks_deepx_twin(path)))
    if _is_nemo(path):
        return Finding("nemo", _only_if(contents.payload))
    if stamp_of(tracker := path.with_name(_MEGATRON_TRACKER)) or (
        re.fullmatch(r"iter_\d{7}", path.name)
        and (not inner or {"model_optim_rng.pt", "common.pt"} & set(inner))
    ):
        return Finding("megatron", _by_tracker(tracker, contents, earlier, disk))
    if any(name.endswith(("_model_states.pt", "_optim_states.pt")) for name in inner):
        if path.suffix == ".ckpt":  # Lightning keeps the tracker inside
            return Finding("lightning", _only_if("latest" in top))
        return Finding("deepspeed", _by_tracker(path.with_name("latest"), contents, earlier, disk))
    if _has_dcp_shards(contents):
        return Finding("dcp", _only_if(_has_usual_files(contents, earlier)))
    if not contents.payload and not numbered and names.SENTINEL not in top:
        return None  # pictures or scores, filed by step
    saved = _has_weights(contents) or (
        not contents.payload and contents.size_bytes and not set(inner) <= _HUGGINGFACE_FILES
    )
    proof = _only_if(saved and _has_usual_files(contents, earlier), Proof.IF_QUIET)
    return Finding("folder", proof, names.ranks_of(inner))


def _huggingface(contents: Contents, top: set[str], disk: Disk) -> Finding | None:
    # Every rank removes the sentinel, and ordinary saves have none, so its absence proves
    # nothing. The state file is written last.
    file = contents.save.path / names.TRAINER_STATE
    stamp = contents.files.get(file)
    state = disk.read(file, stamp, read_trainer_state) if stamp else None
    ranks = names.ranks_of(name for name in top if name.startswith("rng_state_"))
    if not stamp or not state:
        return Finding("huggingface", Proof.UNFINISHED, ranks)
    if state.by_hook and len(contents.files) == 1:
        # Nothing was saved here. Nor is it unfinished: the rank that saves may have another disk.
        return None
    by_trainer = bool(top & _HUGGINGFACE_FILES) and not state.by_hook
    deepspeed = any(name.endswith("_model_states.pt") for name in contents.file_names)
    whole = (_has_weights(contents) or not by_trainer) and ("latest" in top or not deepspeed)
    # When a folder is saved into again, the state file of the save before is still there.
    weights = (contents.files[p] for p in contents.payload if not p.name.startswith("rng_state"))
    stale = any(each.written > stamp.written + _SAME_SAVE_S for each in weights)
    proof = _only_if(whole, Proof.IF_QUIET if stale else Proof.FINISHED)
    optimizer = any("optim" in each.name for each in (*contents.files, *contents.folders))
    layout = "folder" if state.by_hook else "huggingface"
    return Finding(layout, proof, ranks, state, weights_only=by_trainer and not optimizer)


def _lacks_deepx_twin(path: Path) -> bool:
    """DeepX resumes only from the params and the states of one epoch."""
    half = path.parent.parent
    if path.parent.suffix != ".pytree" or half.name not in _DEEPX_TWINS:
        return False
    other = half.with_name(_DEEPX_TWINS[half.name])
    expected = half.name == "params" or stamp_of(other)
    return bool(expected) and not stamp_of(other / path.parent.name / path.name)


def _by_tracker(file: Path, contents: Contents, earlier: Sequence[Contents], disk: Disk) -> Proof:
    """The tracker names the last save that finished, and is rewritten after each."""
    stamp = stamp_of(file)
    text = disk.read(file, stamp, _read_tracker) if stamp else None
    if not stamp or not text or not contents.payload:
        return Proof.UNFINISHED
    name = contents.save.path.name
    step, tracked = names.step_of(name, folder=True), names.step_of(text, folder=True)
    written_since = contents.written > stamp.written + _SAME_SAVE_S
    if text == name or (step is not None and step == tracked):
        return Proof.IF_QUIET if written_since else Proof.FINISHED
    passed = step is not None and tracked is not None and step < tracked
    return _only_if(passed and not written_since and _has_usual_files(contents, earlier))


def _read_tracker(path: Path) -> str:
    with open_regular(path) as file:
        return file.read(256).decode("utf-8-sig", errors="replace").strip()
