"""Classifies a process by its command line and environment: launcher, shell, rank and so on."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import PurePath
from typing import NamedTuple

from collectors.host.processes import Process, read_link

_PYTHON = re.compile(r"(python|pypy)[\d.]*\w?")
# Also matches the titles that libraries give to Python processes, such as `pt_main` and `ray::`.
_ANY_PYTHON = re.compile(r"i?python|pypy|pt_|\w+::")
_MAX_DESKTOP_PROGRAM_MIB = 1024  # of GPU memory
# Python's short flags can be joined, and the last can have its value attached: `-uc CODE`,
# `-mtrain`. The groups are the plain flags, the flag that takes a value, and the attached value.
_PYTHON_FLAGS = re.compile(r"-([a-zA-Z]*?)(?:([cmWX])(.*))?", re.DOTALL)
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "ash"})
_WRAPPERS = frozenset({"time", "timeout", "uv", "conda", "pixi", "nsys"})
_LAUNCHERS = frozenset(
    {
        "torchrun",
        "torch.distributed.run",
        "torch.distributed.launch",
        "accelerate",
        "accelerate-launch",
        "accelerate.commands.launch",
        "deepspeed",
        "ds",
        "deepspeed.launcher.launch",
        "horovodrun",
        # MPI's launchers
        "mpirun",
        "mpiexec",
        "mpiexec.hydra",
        "orterun",
        "prterun",
        "mpirun.openmpi",
        "mpiexec.openmpi",
        "mpirun.mpich",
        "mpiexec.mpich",
        # MPI's daemons, which start the ranks on the other nodes
        "orted",
        "prted",
        "hydra_pmi_proxy",
    }
)
# These programs fork or spawn as a launcher does, but each child is a separate run.
_STARTS_SEPARATE_RUNS = re.compile(r"wandb|jupyter.*|raylet|clearml.agent|celery|dask.*|sshd.*")
_KERNELS = re.compile(r"ipykernel.*|ipython\d?|IPython|marimo.*|spyder_kernels\..*|colab_kernel.*")
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "LOCAL_RANK")
# These services hold GPU memory but are not runs. MPS holds memory on behalf of its clients.
_GPU_SERVICES = frozenset({"nvidia-cuda-mps-server", "Xorg", "Xwayland", "nv-hostengine"})
# Default job names, which say nothing about the run.
_GENERIC_JOB_NAMES = frozenset({"bash", "sh", "zsh", "wrap", "interactive", "sbatch", "STDIN"})


class _Invocation(NamedTuple):
    """A command line, parsed into the program that it runs and that program's arguments."""

    name: str  # of the script, module or executable, without its folder
    arguments: tuple[str, ...]
    prompts: bool = False  # this is a Python interpreter that reads statements from stdin
    script: str | None = None  # the path of the Python script, as it was given


def _parse_invocation(argv: Sequence[str]) -> _Invocation:
    """Parse a command line. For Python, the program is the script or module that it runs."""
    # A process that has changed its title has a single argument, which may contain spaces.
    path = argv[0] if len(argv) > 1 else argv[0].partition(" ")[0]
    executable = PurePath(path).name.lstrip("-")  # a login shell's name starts with a dash
    rest = iter(argv[1:])
    inspects = False  # `python -i` shows a prompt after the script ends
    if not _PYTHON.fullmatch(executable):
        return _Invocation(executable, tuple(rest))
    for argument in rest:
        if not argument.startswith("-"):
            return _Invocation(PurePath(argument).name, tuple(rest), inspects, argument)
        if flags := _PYTHON_FLAGS.fullmatch(argument):
            plain_flags, value_flag, attached_value = flags.groups()
            inspects |= "i" in plain_flags
            value = (attached_value or next(rest, "")) if value_flag else ""
            if value_flag == "m":
                return _Invocation(value.removesuffix(".__main__"), tuple(rest), inspects)
            if value_flag == "c" or argument == "-":
                return _Invocation(executable, (value or "-", *rest), inspects)
    return _Invocation(executable, (), prompts=True)


def program(argv: Sequence[str]) -> str:
    """Return the name of the Python script or module, else of the executable, without `.py`."""
    return _parse_invocation(argv).name.removesuffix(".py")


def own_arguments(argv: Sequence[str]) -> tuple[str, ...]:
    """Return the program's arguments, without the Python interpreter's flags."""
    return _parse_invocation(argv).arguments


def script_of(argv: Sequence[str]) -> str | None:
    """Return the path of the Python script that the command runs, if it runs one."""
    return _parse_invocation(argv).script


def reads_code_from_stdin(argv: Sequence[str]) -> bool:
    """Whether the command is a Python interpreter that was given `-`, or nothing to run."""
    invocation = _parse_invocation(argv)
    is_bare = bool(_PYTHON.fullmatch(invocation.name)) and not invocation.script
    return is_bare and invocation.arguments[:1] in ((), ("-",))


def _tool_name(process: Process) -> str:
    """Return the program's name, for comparison with the names of known tools.

    The name keeps its `.py`, so that a user's `ds.py` or `dask_train.py` is not taken for a tool.
    """
    return _parse_invocation(process.argv).name


def option(argv: Sequence[str], names: Collection[str]) -> str | None:
    """Return the last value given to any of the named options, or None.

    The forms are `--name X`, `--name=X` and `a.name=X`. A `-` within a name is read as `_`.
    """
    value = None
    for argument, following in zip(argv[1:], [*argv[2:], ""], strict=False):
        key, equals, rest = argument.partition("=")
        if key.lstrip("-+").rpartition(".")[2].replace("-", "_") in names:
            if equals:
                value = rest
            elif key.startswith("-") and not following.startswith("-"):
                value = following
    return value or None


def is_launcher(process: Process) -> bool:
    """Whether the process is a program that starts ranks, such as torchrun or mpirun."""
    # Intel's mpirun is a shell script, whose name shows only in `comm`.
    return process.comm in ("pt_elastic", "mpirun") or _tool_name(process) in _LAUNCHERS


def is_shell(process: Process) -> bool:
    return process.comm in _SHELLS or _tool_name(process) in _SHELLS


def runs_a_script(process: Process) -> bool:
    """Whether the process is a shell that was given a file or a command, and so has no prompt."""
    arguments = process.argv[1:]
    is_interactive_shell = not {"-i", "--init-file", "--rcfile"}.isdisjoint(arguments[:2])
    if not is_shell(process) or is_interactive_shell:
        return False
    return any(not argument.startswith("-") for argument in arguments)


def is_wrapper(process: Process) -> bool:
    """Whether the process is a shell, or a program such as `timeout` that only runs another."""
    return is_shell(process) or _tool_name(process) in _WRAPPERS


def starts_separate_runs(process: Process) -> bool:
    """Whether each child of the process is a run of its own, as with Jupyter or a W&B agent."""
    return bool(_STARTS_SEPARATE_RUNS.fullmatch(_tool_name(process)))


def is_loader_worker(comm: str) -> bool:
    """Whether this process name is that of a PyTorch `DataLoader` worker."""
    return comm == "pt_data_worker"


def is_spawned(process: Process) -> bool:
    """Whether `multiprocessing` started the process, or it is a server's retitled worker.

    Such a worker has a title like `VLLM::Worker`. Ray's workers are titled alike, but do not count.
    """
    title = process.argv[0]
    if "::" in title:
        return not title.startswith("ray::")
    return any(argument.startswith("from multiprocessing.") for argument in process.argv)


def is_interactive(process: Process, link: Callable[[int, str], str | None] = read_link) -> bool:
    """Whether the process is a notebook kernel or a Python prompt."""
    invocation = _parse_invocation(process.argv)
    if _KERNELS.fullmatch(invocation.name.removesuffix(".py")):
        has_script = any(argument.endswith(".py") for argument in invocation.arguments[:1])
        return not (has_script and invocation.name.lower().startswith("ipython"))
    if not invocation.prompts:
        return False
    # Only a terminal on stdin makes a prompt: `python < train.py` is a script.
    return (link(process.pid, "fd/0") or "/dev/tty").startswith(("/dev/pts", "/dev/tty"))


def rank_number(process: Process) -> int | None:
    """Return the rank that a launcher gave the process, or None."""
    return next((number for _, number in rank_variables(process)), None)


def rank_variables(process: Process) -> tuple[tuple[str, int], ...]:
    """Return the name and value of each environment variable that gives the process a rank.

    A rank's helper processes inherit these values unchanged, whereas each rank has its own.
    """
    names: Sequence[str] = RANK_VARIABLES
    if process.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        names = (*names, "SLURM_PROCID")
    values = ((name, process.environ.get(name, "")) for name in names)
    return tuple((name, int(text)) for name, text in values if text.isdecimal() and len(text) < 9)


def is_desktop_program(name: str, mem_mib: float | None) -> bool:
    """Whether a process that both draws and computes on a GPU is a desktop program.

    A browser does both, but so does a training that renders. A desktop program is taken to be one
    that is not Python and uses little GPU memory.
    """
    is_python = _ANY_PYTHON.match(name) or _ANY_PYTHON.match(PurePath(name).name)
    return mem_mib is not None and mem_mib <= _MAX_DESKTOP_PROGRAM_MIB and not is_python


def is_gpu_service(process: Process) -> bool:
    """Whether the process is a system service that holds GPU memory but is not a run."""
    return program(process.argv) in _GPU_SERVICES


def run_name(main: Process, *, in_job: bool) -> str:
    """Return the run's display name: GPUWARD_RUN_NAME, a name option, its job or its program."""
    job_name = main.environ.get("SLURM_JOB_NAME") or main.environ.get("JOB_NAME")
    return (
        main.environ.get("GPUWARD_RUN_NAME", "").strip()
        or option(main.argv, {"run_name", "exp_name", "experiment_name"})
        or (job_name if in_job and job_name not in _GENERIC_JOB_NAMES else None)
        or program(main.argv)
    )
