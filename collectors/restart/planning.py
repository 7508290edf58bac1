"""Works out how a recorded run would be started again, or refuses. It needs the owner's rights."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from collectors.host.files import printable
from collectors.host.masking import mask_command
from collectors.host.owners import Owner
from collectors.host.processes import live_stat
from collectors.requests import RefusedError, RestartPlan
from collectors.restart.duplicates import find_duplicate
from collectors.restart.records import Command, Launch, RunRecord
from collectors.restart.resuming import (
    ADDED_ARGUMENTS,
    CHECKPOINT,
    Resuming,
    how_it_resumes,
    resume_words,
    without_resume_words,
)
from collectors.restart.saves import Saves, as_saved, choose, scan_saves

_MAX_COMMAND_CHARACTERS = 2500
_LEFTOVERS_EXIT_S = 15.0  # a data loader's workers notice within 5 s that their trainer has gone


@dataclass(frozen=True)
class LocalPlan:
    """Everything that a restart of one run would do."""

    saves: Saves
    command: Command | None  # with the words that make it resume; None for a job
    notes: list[str]

    def as_plan(self) -> RestartPlan:
        """Return what may leave the node."""
        chosen, command = self.saves.chosen, self.command
        logs = command.redirections.logs if command else []
        return RestartPlan(
            checkpoint=as_saved(chosen) if chosen else None,
            unfinished=[printable(each.path) for each in self.saves.unfinished],
            command=_shown(command.argv) if command else None,
            folder=printable(command.folder) if command else None,
            log=printable(logs[0]) if logs else None,
            notes=self.notes,
        )


def make_plan(
    record: RunRecord, launch: Launch, boot: str | None, verified: str | None = None
) -> LocalPlan:
    """Plan the restart. `verified` is the checkpoint that the run saved as it was stopped.

    Raises `RefusedError` with the reason and the fix, or OSError if that may soon pass.
    """
    if launch.refusal:
        raise RefusedError(launch.refusal)
    if launch.owner != record.owner:
        raise RefusedError("it changed its user after it began, so its command is not its owner's")
    command, notes = launch.command, list(launch.notes)
    if command:
        if record.has_other_parts:
            raise RefusedError(
                "it spans several nodes or launchers, which only a scheduler can start again"
            )
        notes += _check_callers(launch, is_same_boot=record.boot == boot)
        _check_groups(record.owner)
        _check_files(command)
    found = scan_saves(record, verified)
    resuming = how_it_resumes(launch, found[-1].layout if found else None)
    if command:
        _check_for_duplicate(record, command, resuming)
    saves = choose(record, found, resuming, launch.trainer_argv, verified)
    if command:
        checkpoint = str(saves.chosen.path) if saves.chosen else CHECKPOINT
        command = _resuming_command(command, resuming, checkpoint)
    return LocalPlan(saves, command, [resuming.reason, *saves.notes, *notes])


def _check_callers(launch: Launch, *, is_same_boot: bool) -> list[str]:
    for caller in launch.callers:
        if is_same_boot and live_stat(caller.process):
            raise RefusedError(
                f"{caller.name} (pid {caller.process.pid}) would go on to its next command, or "
                "start it again, when it stops. Start the training by itself, or as the script's "
                "last command"
            )
    return [f"The rest of {caller.name} would not be run." for caller in launch.callers]


def _check_groups(owner: Owner) -> None:
    """Refuse if the run would get groups that it did not have. Only root can leave a group."""
    is_within = os.getegid() == owner.gid and {*os.getgroups()} <= {owner.gid, *owner.groups}
    if os.geteuid() != 0 and not is_within:
        raise RefusedError("its groups differ from gpuward's; run gpuward as root")


def _check_files(command: Command) -> None:
    """Refuse unless the owner can still use everything that the command needs."""
    streams = command.redirections
    needed = [("folder", command.folder, os.X_OK), ("program", command.program, os.X_OK)]
    needed += [("script", command.script, os.R_OK)] if command.script else []
    needed.append(("input", streams.stdin, os.R_OK))
    for log in streams.logs:
        exists = os.path.lexists(log)
        needed.append(("log", log, os.W_OK) if exists else ("log's folder", _parent(log), os.W_OK))
    for role, path, mode in needed:
        if not os.access(path, mode, effective_ids=True):
            state = "is closed to its owner" if os.path.lexists(path) else "is gone"
            raise RefusedError(f"its {role} {printable(path)} {state}")


def _parent(path: str) -> str:
    return str(Path(path).parent)


def _check_for_duplicate(record: RunRecord, command: Command, resuming: Resuming) -> None:
    if (process := find_duplicate(record, command, resuming)) is None:
        return
    is_leftover = process.environ == command.environ and bool(process.image[0])  # a mere fork
    if is_leftover and time.time() - record.seen_at < _LEFTOVERS_EXIT_S:
        raise OSError(f"one of its workers (pid {process.pid}) is still running")
    raise RefusedError(f"the same training is already running, as pid {process.pid}")


def _resuming_command(command: Command, resuming: Resuming, checkpoint: str) -> Command:
    words = resume_words(resuming, checkpoint)
    argv = [*without_resume_words(command, resuming), *words]
    environ = command.environ | {ADDED_ARGUMENTS: str(len(words))}
    return command.model_copy(update={"argv": argv, "environ": environ})


def _shown(argv: list[str]) -> str:
    """Mask the command. A long one loses its middle, so that the words at its end stay."""
    text, half = printable(mask_command(argv)), _MAX_COMMAND_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]} … {text[-half:]}"
