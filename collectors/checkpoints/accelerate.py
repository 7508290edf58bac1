"""Recognises and checks a folder from accelerate's `save_state`."""

import re
from collections.abc import Sequence

from collectors.checkpoints import names
from collectors.checkpoints.contents import Contents
from collectors.checkpoints.overwrite import is_overwritten

# The rank in a shard's name: DCP's `__3_0.distcp`, or DeepSpeed's `zero_pp_rank_3_mp_rank_00_…`.
_SHARD_RANK = re.compile(r"(?:^__|zero_pp_rank_)(\d{1,6})_")


def ranks_of(contents: Contents) -> frozenset[int]:
    """Return the ranks that have written `random_states_N.pkl`, which ends a rank's part."""
    return names.ranks_of(filter(names.RANDOM_STATES.fullmatch, contents.top_names))


def has_begun(contents: Contents, earlier: Sequence[Contents]) -> bool:
    """Return whether a folder with no `random_states_N.pkl` looks like the start of a save."""
    path, top_names = contents.save.path, contents.top_names
    if contents.has_fsdp_model:
        return True
    # `checkpoints/checkpoint_3` is accelerate's automatic name.
    automatic = path.parent.name == "checkpoints" and re.fullmatch(r"checkpoint_\d+", path.name)
    only_its_files = top_names and all(map(names.is_accelerate_entry, top_names))
    # A training loop may use these names itself, but then its previous save looks the same.
    likely = "optimizer.bin" in top_names or bool(automatic and only_its_files)
    return likely and not contents.repeats(earlier)


def has_finished(contents: Contents, earlier: Sequence[Contents]) -> bool:
    """Return whether every rank that is known of has ended its part of this save."""
    ranks = ranks_of(contents)
    # Rank 0 writes the weights, so the others may finish long before it. It is always absent only
    # from a further node's own disk.
    if not ranks or (0 not in ranks and not contents.repeats(earlier)):
        return False
    sharding = {int(found[1]) for found in map(_SHARD_RANK.search, contents.file_names) if found}
    if len(ranks) <= max(ranks) - min(ranks) or not sharding <= ranks:
        return False
    files, members = contents.files, contents.resume_files
    marker = contents.save.path / f"random_states_{min(ranks)}.pkl"
    if marker not in files:
        return False
    # A script may call `save_pretrained` on the folder afterwards, which writes the weights again.
    configs = (stamp for path, stamp in files.items() if path.name.endswith("config.json"))
    if any(stamp.written >= files[marker].written for stamp in configs):
        members = [path for path in members if not names.WEIGHTS.fullmatch(path.name)]
    return not is_overwritten(files, marker, members)
