"""Prepares a stopped run's checkpoints and logs for its next attempt, with the owner's rights."""

import time
from collections.abc import Sequence
from pathlib import Path

from collectors.checkpoints.scan import Checkpoint
from collectors.host.failures import cause_of
from collectors.host.files import printable
from collectors.requests import RefusedError, Relaunch
from collectors.restart import hidden_folder
from collectors.restart.attempt_log import mark_end
from collectors.restart.planning import LocalPlan
from collectors.restart.records import Attempt, Command, RunRecord
from collectors.restart.saves import as_saved
from collectors.run_files.log_starts import LOG_STARTS, format_log_starts
from collectors.runs.local import RESTART_ID


def intend(
    record: RunRecord, plan: LocalPlan, restart: str, earlier: Attempt | None
) -> tuple[Attempt, dict[Path, Path]]:
    """Return the attempt and the moves that it needs, and change nothing.

    The attempt is stored first, so that a crash cannot lose where a checkpoint went. `earlier` is
    such an attempt, which was never started.
    """
    chosen, command = plan.saves.chosen, plan.command
    if chosen is None:
        raise RefusedError("it has no complete checkpoint to resume from")
    folders = list(map(Path, record.output_dirs))
    moves = hidden_folder.moves_for(plan.saves.unfinished, [*folders, chosen.path], restart)
    put_aside = {printable(source): printable(target) for source, target in moves.items()}
    logs = command.redirections.logs if command else []
    attempt = Attempt(
        restart=restart,
        at=time.time(),
        checkpoint=str(chosen.path),
        epoch=chosen.epoch,
        total_steps=chosen.total_steps,
        replays_nothing=_replays_nothing(chosen),
        saved_at=max(each.written for each in plan.saves.found),
        spare_folder=str(hidden_folder.spare_folder_for(chosen, folders, restart)),
        relaunch=Relaunch(
            checkpoint=as_saved(chosen),
            put_aside=(earlier.relaunch.put_aside if earlier else {}) | put_aside,
            log=printable(logs[0]) if logs else None,
        ),
    )
    return attempt, moves


def prepare(
    attempt: Attempt, moves: dict[Path, Path], chosen: Checkpoint, logs: Sequence[str]
) -> Attempt:
    """Put the unfinished checkpoints aside, make the spare, and note where the logs end."""
    try:
        hidden_folder.put_aside(moves)
    except OSError as error:
        cause = cause_of(error)
        raise RefusedError(f"its unfinished checkpoint cannot be put aside ({cause})") from None
    assert attempt.spare_folder is not None
    folder = Path(attempt.spare_folder)
    changes: dict[str, object]
    try:
        changes = {"spare_copy": printable(hidden_folder.make_spare(chosen, folder))}
    except OSError as error:
        hidden_folder.remove_spare(folder)
        changes = {"notes": [f"Its checkpoint has no spare copy ({cause_of(error)})."]}
    fields = {
        "relaunch": attempt.relaunch.model_copy(update=changes),
        "marks": [mark_end(path) for path in dict.fromkeys(logs)],
        "at": time.time(),
        "prepared": True,
    }
    return attempt.model_copy(update=fields)


def with_restart_variables(command: Command, attempt: Attempt) -> Command:
    """Add the variables by which any collector knows the new run, and where its output begins."""
    starts = {mark.inode: mark.size for mark in attempt.marks if mark.inode is not None}
    added = {RESTART_ID: attempt.restart, LOG_STARTS: format_log_starts(starts)}
    return command.model_copy(update={"environ": command.environ | added})


def _replays_nothing(checkpoint: Checkpoint) -> bool:
    """Whether Hugging Face's own Trainer or Lightning wrote it. Their bars jump to the step."""
    by_trainer = checkpoint.path / "training_args.bin" in checkpoint.files
    return checkpoint.layout == "lightning" or (checkpoint.layout == "huggingface" and by_trainer)
