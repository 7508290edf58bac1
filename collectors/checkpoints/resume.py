"""How to resume from a checkpoint."""

import shlex

from collectors.checkpoints.checkpoint import Checkpoint
from collectors.host.files import printable


def resume_hint(checkpoint: Checkpoint) -> str | None:
    """One line. None if it is not complete, or only its own script knows how to load it."""
    if not checkpoint.complete:
        return None
    whole, folder = checkpoint.path, checkpoint.path.parent
    path, parent, name = (repr(printable(each)) for each in (whole, folder, whole.name))
    match checkpoint.layout:
        case "huggingface":
            caveat = " (weights only: the optimizer starts afresh)" * checkpoint.weights_only
            return f"trainer.train(resume_from_checkpoint={path}){caveat}"
        case "lightning" | "nemo":
            return f"trainer.fit(model, ckpt_path={path})"
        case "keras" if whole.suffix == ".keras":
            return f"keras.models.load_model({path})"
        case "keras":
            return f"model.load_weights({path})"
        case "dcp":
            return f"torch.distributed.checkpoint.load(state, checkpoint_id={path})"
        case "deepspeed":
            return f"engine.load_checkpoint({parent}, tag={name})"
        case "megatron" if printable(folder).isprintable():
            return f"--load {shlex.quote(printable(folder))}"
        case "orbax" if whole.name.isdecimal():
            return f"orbax.checkpoint.CheckpointManager({parent}).restore({int(whole.name)})"
    return None
