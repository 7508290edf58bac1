"""Reads how a live run was started, or why it could not be started again."""

import os
import re

from collectors.host.files import printable
from collectors.host.processes import Process, ancestors, live_stat
from collectors.requests import RefusedError
from collectors.restart.callers import Callers, find_callers
from collectors.restart.invocation import read_invocation
from collectors.restart.records import Command, Launch
from collectors.restart.redirections import read_redirections
from collectors.restart.rights import read_rights
from collectors.runs import commands
from collectors.runs.local import LocalRun, is_on
from collectors.schedulers.membership import membership

_NEW_LOG = "Output that went to a terminal or to no file would go to a new log, {}."
_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_NODE_COUNTS = frozenset({"nnodes", "num_nodes", "num_machines"})


def read_launch(run: LocalRun, starter_pid: int) -> Launch | None:
    """Read the run with its owner's rights. Returns None if it ends or changes meanwhile.

    `starter_pid` is the process from which a new one would inherit its surroundings.
    """
    before = live_stat(run.root.id)
    launch = Launch(
        image=repr(run.root.image),
        owner=run.owner,
        trainer_argv=list(run.main.argv),
        resume_args=run.variable("RESUME_ARGS"),
        resumes=is_on(run.variable("RESUMES")),
    )
    try:
        if run.interactive:
            raise RefusedError("it is a notebook or a Python prompt, whose work no command repeats")
        if run.job is None:
            launch = _with_command(launch, run, starter_pid)
    except RefusedError as refusal:
        launch = launch.model_copy(update={"refusal": str(refusal)})
    except (OSError, LookupError):  # /proc shows less and less of a process that is exiting
        return None
    after = live_stat(run.root.id)
    if before is None or after is None or after.exiting or before.image != after.image:
        return None
    return launch


def _with_command(launch: Launch, run: LocalRun, starter_pid: int) -> Launch:
    root, is_restarted = run.root, run.restart is not None
    rights = read_rights(root, starter_pid)
    if membership(root, list(ancestors(root))):
        raise RefusedError("it runs in a scheduler's job, but `collector.scheduler` is `none`")
    invocation = read_invocation(root)
    folders = [invocation.folder, root.environ.get("HOME", os.sep)]
    redirections = read_redirections(root, folders)
    callers = Callers() if is_restarted else find_callers(root)
    # A run that a restarted run has started inherits variables that are not about itself.
    environ = {
        name: value
        for name, value in root.environ.items()
        if is_restarted or not name.startswith("GPUWARD_RESTART_")
    }
    command = Command(
        program=invocation.program,
        argv=invocation.argv,
        environ=environ,
        folder=invocation.folder,
        working_folder=invocation.working_folder,
        script=invocation.script,
        redirections=redirections,
        rights=rights,
    )
    notes = callers.notes
    if new_log := redirections.new_log:
        notes.insert(0, _NEW_LOG.format(printable(new_log)))
    fields = {"command": command, "callers": callers.going_on, "notes": notes}
    return launch.model_copy(update=fields)


def has_other_parts(run: LocalRun) -> bool:
    """Whether the run has ranks that its topmost process does not start, as on other nodes."""
    lead = run.ranks[0] if run.ranks else run.root
    size = _largest(lead, _SIZES)
    if _asks_for_nodes(run.root):
        return True
    if commands.rank_variables(run.root):  # something above it has made it a rank
        return size > 1 or run.group is not None
    is_distributed = run.group is not None or bool(commands.rank_variables(lead))
    return is_distributed and size > max(len(run.ranks), _largest(lead, _LOCAL_SIZES))


def _asks_for_nodes(root: Process) -> bool:
    """Whether an option asks for several nodes. A script's own `--num_nodes` may be a graph's."""
    is_lightnings = any("trainer.num_nodes" in word for word in root.argv)
    count = commands.option(root.argv, _NODE_COUNTS) or "1"
    return (commands.is_launcher(root) or is_lightnings) and not re.fullmatch(r"1(:1)?|-1", count)


def _largest(process: Process, variables: tuple[str, ...]) -> int:
    values = (process.environ.get(name, "") for name in variables)
    return max((int(text) for text in values if text.isdecimal() and len(text) < 9), default=1)
