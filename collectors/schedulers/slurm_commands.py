"""Runs Slurm's commands, free of the variables that would change what they do."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from collectors.schedulers.base import RunCommand
from collectors.schedulers.commands import ask, parsing
from collectors.schedulers.slurm_output import read_table, table_format

# These make Slurm print times as Unix seconds, and ranges of array tasks in full.
_VARIABLES = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
# A user's shell may set variables such as SQUEUE_STATES. Each of them silently changes what the
# command lists or cancels.
_VARIABLES_TO_UNSET = {
    "squeue": "ACCOUNT ARRAY ARRAY_UNIQUE FEDERATION FORMAT FORMAT2 LICENSES NAMES PARTITION "
    "PRIORITY QOS SIB SIBLING SORT STATES USERS",
    "sinfo": "FEDERATION FORMAT PARTITION SORT",
    "scancel": "ACCOUNT BATCH CTLD FULL HURRY INTERACTIVE NAME PARTITION QOS STATE USER WCKEY",
    "scontrol": "FEDERATION SIB SIBLING",
}
_OTHER_CLUSTERS = "SLURM_CLUSTERS"  # it points every command at another cluster
UNKNOWN_JOB = "Invalid job id specified"


@dataclass(frozen=True)
class SlurmCommands:
    """Slurm's commands on one host. Every method may raise `SchedulerError`."""

    run: RunCommand
    timeout_s: float

    async def ask(self, *argv: str, harmless: str | None = None) -> str | None:
        """Return a command's output, or None if it fails with the message `harmless`."""
        unwanted = [
            f"{argv[0].upper()}_{name}" for name in _VARIABLES_TO_UNSET.get(argv[0], "").split()
        ]
        if unwanted:
            unwanted.append(_OTHER_CLUSTERS)
        return await ask(
            self.run, argv, _VARIABLES, self.timeout_s, without=unwanted, harmless=harmless
        )

    async def script(self, text: str, *arguments: str) -> str:
        """Run a shell script, which may call scontrol, and return its output."""
        argv = ["sh", "-c", text, "sh", *arguments]
        return await ask(self.run, argv, {}, self.timeout_s, without=[_OTHER_CLUSTERS]) or ""

    async def table(self, columns: Sequence[str], *argv: str) -> list[list[str]]:
        """Return the cells of each row that squeue or sinfo lists."""
        mark = secrets.token_hex(6)
        layout = f"--Format={table_format(columns, mark)}"
        text = await self.ask(*argv, layout, harmless=UNKNOWN_JOB)
        with parsing(argv[0]):
            return [] if text is None else read_table(text, columns, mark)
