"""Starting our own modules as child processes."""

import sys
from pathlib import Path


def python_module(name: str) -> list[str]:
    """The command that runs one of our modules.

    `-I` keeps a user's own `bot.py` or `collectors.py` from shadowing ours. It also forgets how
    this process found its packages, so that is passed on.
    """
    search = [entry for entry in sys.path if not _is_working_folder(entry)]
    search.append(str(Path(__file__).parents[2]))
    program = (
        f"import runpy, sys; sys.path[:] = {search!r}; "
        f"runpy.run_module({name!r}, run_name='__main__')"
    )
    return [sys.executable, "-I", "-c", program]


def _is_working_folder(entry: str) -> bool:
    try:
        return Path(entry).samefile(".")
    except OSError:
        return False
