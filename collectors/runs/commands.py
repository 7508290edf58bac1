"""What a process's command line says about it."""

import re
from collections.abc import Collection, Sequence
from pathlib import PurePath

from collectors.host.processes import Process, read_link

_PYTHON = re.compile(r"(python|pypy)[\d.]*\w?")
_PYTHON_FLAGS_WITH_VALUE = ("-W", "-X")
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "ash"})
_WRAPPERS = frozenset({"time", "timeout", "uv", "conda", "pixi", "nsys"})
_LAUNCHERS = frozenset(
    {
        *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
        *("accelerate", "accelerate-launch", "accelerate.commands.launch"),
        *("deepspeed", "ds", "deepspeed.launcher.launch", "horovodrun"),
        *("mpirun", "mpiexec", "mpiexec.hydra", "orterun", "prterun"),
        *("orted", "prted", "hydra_pmi_proxy"),
    }
)
# These fork or spawn, yet what they start are separate runs.
_STARTS_SEPARATE_RUNS = re.compile(r"wandb|jupyter.*|raylet|clearml.agent|celery|dask.*|sshd.*")
_KERNELS = re.compile(r"ipykernel.*|ipython\d?|IPython|marimo.*|\w+_kernels?\..*|colab_kernel.*")
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "LOCAL_RANK")


def program(argv: Sequence[str]) -> str:
    """The script or module that Python runs, else the executable, without folder or `.py`."""
    executable = PurePath(argv[0].partition(" ")[0]).name.lstrip("-")
    arguments = iter(argv[1:] if _PYTHON.fullmatch(executable) else ())
    for argument in arguments:
        if argument == "-m":
            return next(arguments, executable)
        if argument in ("-c", "-"):
            break
        if argument in _PYTHON_FLAGS_WITH_VALUE:
            next(arguments, None)
        elif not argument.startswith("-"):
            return PurePath(argument).name.removesuffix(".py")
    return executable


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
    return process.comm == "pt_elastic" or program(process.argv) in _LAUNCHERS


def is_wrapper(process: Process) -> bool:
    """A shell, or a program that only runs another."""
    return process.comm in _SHELLS or program(process.argv) in _SHELLS | _WRAPPERS


def starts_separate_runs(process: Process) -> bool:
    return bool(_STARTS_SEPARATE_RUNS.fullmatch(program(process.argv)))


def is_loader_worker(comm: str) -> bool:
    return comm == "pt_data_worker"


def is_spawned(process: Process) -> bool:
    """Started by `multiprocessing`, or a server's worker that has retitled itself."""
    title = process.argv[0]
    if "::" in title:
        return not title.startswith("ray::")
    return any(argument.startswith("from multiprocessing.") for argument in process.argv)


def is_interactive(process: Process) -> bool:
    name = program(process.argv)
    if _KERNELS.fullmatch(name):
        return True
    bare = _PYTHON.fullmatch(name) and not {"-c", "-"} & set(process.argv)
    if not bare and process.argv[1:2] != ("-i",):
        return False
    # `python < train.py` is no prompt.
    return (read_link(process.pid, "fd/0") or "/dev/tty").startswith(("/dev/pts", "/dev/tty"))


def rank_number(process: Process) -> int | None:
    """The rank that a launcher gave it."""
    names: Sequence[str] = _RANK_VARIABLES
    if process.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        names = (*names, "SLURM_PROCID")
    values = (process.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal() and len(value) < 9), None)
