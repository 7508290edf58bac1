"""Suggests the code or option that resumes training from a checkpoint."""

import shlex

from collectors.checkpoints.checkpoint import Checkpoint
from collectors.host.files import printable


def resume_hint(checkpoint: Checkpoint) -> str | None:
    """Return one line that resumes from the checkpoint in its framework.

    Returns None if the checkpoint is incomplete, or if only the run's own script can load it.
    """
    if not checkpoint.complete:
        return None
    saved, folder = checkpoint.path, checkpoint.path.parent
    # These three are quoted as Python literals.
    path = repr(printable(saved))
    parent = repr(printable(folder))
    name = repr(printable(saved.name))
    match checkpoint.layout:
        case "huggingface":
            call = f"trainer.train(resume_from_checkpoint={path})"
            if checkpoint.weights_only:
                return f"{call} (weights only: the optimizer's state was not saved)"
            return call
        case "lightning" | "nemo":
            return f"trainer.fit(model, ckpt_path={path})"
        case "keras" if saved.suffix == ".keras":
            return f"keras.models.load_model({path})"
        case "keras":
            return f"model.load_weights({path})"
        case "dcp":
            return f"torch.distributed.checkpoint.load(state, checkpoint_id={path})"
        case "accelerate":
            return f"accelerator.load_state({path})"
        case "tensorflow":
            return f"checkpoint.restore({printable(saved.with_suffix(''))!r})"
        case "composer":
            return f"composer.Trainer(..., load_path={path})"
        case "verl" if printable(saved).isprintable():
            quoted = shlex.quote(printable(saved))
            return f"trainer.resume_mode=resume_path trainer.resume_from_path={quoted}"
        case "deepspeed" if saved / "latest" in checkpoint.files:
            return f"engine.load_checkpoint({path})"
        case "deepspeed":
            return f"engine.load_checkpoint({parent}, tag={name})"
        case "megatron" if printable(folder).isprintable():
            return f"--load {shlex.quote(printable(folder))}"
        case "orbax" if saved.name.isdecimal():
            return f"orbax.checkpoint.CheckpointManager({parent}).restore({int(saved.name)})"
    return None
