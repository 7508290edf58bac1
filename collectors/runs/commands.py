"""What a process's command line says about it."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import PurePath
from typing import NamedTuple

from collectors.host.processes import Process, read_link

_PYTHON = re.compile(r"(python|pypy)[\d.]*\w?")
# Short flags can be joined, and so can the value of the last: `-uc CODE`, `-mtrain`.
_ANY_PYTHON = re.compile(r"i?python|pypy|pt_|\w+::")  # also as its libraries retitle it
_DESKTOP_PROGRAM_MIB = 1024
_PYTHON_FLAGS = re.compile(r"-([a-zA-Z]*?)(?:([cmWX])(.*))?", re.DOTALL)
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "ash"})
_WRAPPERS = frozenset({"time", "timeout", "uv", "conda", "pixi", "nsys"})
_LAUNCHERS = frozenset(
    {
        *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
        *("accelerate", "accelerate-launch", "accelerate.commands.launch"),
        *("deepspeed", "ds", "deepspeed.launcher.launch", "horovodrun"),
        *("mpirun", "mpiexec", "mpiexec.hydra", "orterun", "prterun"),
        *("mpirun.openmpi", "mpiexec.openmpi", "mpirun.mpich", "mpiexec.mpich"),
        *("orted", "prted", "hydra_pmi_proxy"),
    }
)
# These fork or spawn, yet what they start are separate runs.
_STARTS_SEPARATE_RUNS = re.compile(r"wandb|jupyter.*|raylet|clearml.agent|celery|dask.*|sshd.*")
_KERNELS = re.compile(r"ipykernel.*|ipython\d?|IPython|marimo.*|spyder_kernels\..*|colab_kernel.*")
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "LOCAL_RANK")
# MPS holds memory on its clients' behalf.
_GPU_SERVICES = frozenset({"nvidia-cuda-mps-server", "Xorg", "Xwayland", "nv-hostengine"})
_UNTELLING_JOB_NAMES = frozenset({"bash", "sh", "zsh", "wrap", "interactive", "sbatch", "STDIN"})


class _Invocation(NamedTuple):
    name: str  # of the script, module or executable, without its folder
    arguments: tuple[str, ...]
    prompts: bool = False  # a Python that reads statements from its input


def _invocation(argv: Sequence[str]) -> _Invocation:
    # A process that has retitled itself has one argument, spaces and all.
    path = argv[0] if len(argv) > 1 else argv[0].partition(" ")[0]
    executable, rest, inspects = PurePath(path).name.lstrip("-"), iter(argv[1:]), False
    if not _PYTHON.fullmatch(executable):
        return _Invocation(executable, tuple(rest))
    for argument in rest:
        if not argument.startswith("-"):
            return _Invocation(PurePath(argument).name, tuple(rest), inspects)
        if flags := _PYTHON_FLAGS.fullmatch(argument):
            inspects |= "i" in flags[1]
            value = flags[2] and (flags[3] or next(rest, ""))
            if flags[2] == "m":
                return _Invocation(value.removesuffix(".__main__"), tuple(rest), inspects)
            if flags[2] == "c" or argument == "-":
                return _Invocation(executable, (value or "-", *rest), inspects)
    return _Invocation(executable, (), prompts=True)


def program(argv: Sequence[str]) -> str:
    """The script or module that Python runs, else the executable, without folder or `.py`."""
    return _invocation(argv).name.removesuffix(".py")


def own_arguments(argv: Sequence[str]) -> tuple[str, ...]:
    """What the program is given, without the interpreter's flags."""
    return _invocation(argv).arguments


def _tool(process: Process) -> str:
    """With its `.py`, so that a user's `ds.py` or `dask_train.py` is not taken for a tool."""
    return _invocation(process.argv).name


def option(argv: Sequence[str], names: Collection[str]) -> str | None:
    """The last value of `--name X`, `--name=X` or `a.name=X`, with `-` read as `_`."""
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
    # Intel's mpirun is a shell script, whose name shows only in `comm`.
    return process.comm in ("pt_elastic", "mpirun") or _tool(process) in _LAUNCHERS


def is_shell(process: Process) -> bool:
    return process.comm in _SHELLS or _tool(process) in _SHELLS


def runs_a_script(process: Process) -> bool:
    """A shell that was given a file or a command, and so shows no prompt."""
    arguments = process.argv[1:]
    prompts = not {"-i", "--init-file", "--rcfile"}.isdisjoint(arguments[:2])
    return is_shell(process) and not prompts and any(x[:1] != "-" for x in arguments)


def is_wrapper(process: Process) -> bool:
    """A shell, or a program that only runs another."""
    return is_shell(process) or _tool(process) in _WRAPPERS


def starts_separate_runs(process: Process) -> bool:
    return bool(_STARTS_SEPARATE_RUNS.fullmatch(_tool(process)))


def is_loader_worker(comm: str) -> bool:
    return comm == "pt_data_worker"


def is_spawned(process: Process) -> bool:
    """Started by `multiprocessing`, or a server's worker that has retitled itself."""
    title = process.argv[0]
    if "::" in title:
        return not title.startswith("ray::")
    return any(argument.startswith("from multiprocessing.") for argument in process.argv)


def is_interactive(process: Process, link: Callable[[int, str], str | None] = read_link) -> bool:
    invocation = _invocation(process.argv)
    if _KERNELS.fullmatch(invocation.name.removesuffix(".py")):
        scripts = any(argument.endswith(".py") for argument in invocation.arguments[:1])
        return not (scripts and invocation.name.lower().startswith("ipython"))
    if not invocation.prompts:
        return False
    # `python < train.py` is no prompt.
    return (link(process.pid, "fd/0") or "/dev/tty").startswith(("/dev/pts", "/dev/tty"))


def rank_number(process: Process) -> int | None:
    """The rank that a launcher gave it."""
    return next((number for _, number in rank_variables(process)), None)


def rank_variables(process: Process) -> tuple[tuple[str, int], ...]:
    """All that number it. A helper inherits these unchanged; a rank is given its own."""
    names: Sequence[str] = RANK_VARIABLES
    if process.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        names = (*names, "SLURM_PROCID")
    values = ((name, process.environ.get(name, "")) for name in names)
    return tuple((name, int(text)) for name, text in values if text.isdecimal() and len(text) < 9)


def is_desktop_program(name: str, mem_mib: float | None) -> bool:
    """For one that both draws and computes: a browser does, but so does a training that renders."""
    is_python = _ANY_PYTHON.match(name) or _ANY_PYTHON.match(PurePath(name).name)
    return mem_mib is not None and mem_mib <= _DESKTOP_PROGRAM_MIB and not is_python


def serves_gpus(process: Process) -> bool:
    """It holds GPU memory, and is no run."""
    return program(process.argv) in _GPU_SERVICES


def run_name(main: Process, *, in_job: bool) -> str:
    job_name = main.environ.get("SLURM_JOB_NAME") or main.environ.get("JOB_NAME")
    return (
        main.environ.get("GPUWARD_RUN_NAME", "").strip()
        or option(main.argv, {"run_name", "exp_name", "experiment_name"})
        or (job_name if in_job and job_name not in _UNTELLING_JOB_NAMES else None)
        or program(main.argv)
    )
