"""Keeps a Slurm job's logs across a requeue, whose new attempt would truncate them.

The next attempt's standard output goes to a new file. Slurm 22.05 cannot change a job's standard
error, so that file is renamed instead.
"""

import posixpath
import re

from collectors.schedulers.base import SchedulerError
from collectors.schedulers.slurm_commands import SlurmCommands
from collectors.schedulers.slurm_job import SlurmJob, log_streams, reread, update

_RESTART_LABEL = re.compile(r"\.restart[0-9]+(?=(\.[^./]*)?$)")
# This runs where Slurm's commands run, which may be another host. Its arguments are the job's
# owner, the file and its new name. Users choose these paths, so root takes on the owner's rights.
_RENAME = """
as=
if [ "$(id -u)" = 0 ]; then
    uid=$(id -u -- "$1") && gid=$(id -g -- "$1") || exit
    as="setpriv --reuid=$uid --regid=$gid --init-groups"
elif [ "$(id -un)" != "$1" ]; then
    echo "gpuward runs as neither root nor $1" >&2; exit 1
fi
exec $as sh -c '
    if [ -f "$1" ]; then mv -T --backup=numbered -- "$1" "$2" || exit; fi
    if [ -f "$2" ]; then echo "is kept"; fi' sh "$2" "$3"
"""


async def keep_logs(slurm: SlurmCommands, job: SlurmJob, batch_host: str, stdout: str) -> list[str]:
    """Protect the logs of a held job's last attempt, and return sentences on where they are.

    That attempt ran its script on `batch_host`, and wrote its standard output to `stdout`.
    """
    streams = await log_streams(slurm, job, batch_host)
    notes = []
    if "StdOut" in streams:
        pattern = job.row.log_patterns[0]
        # For an array task with the default log, squeue gives a wrong path, which has no pattern.
        pattern = pattern if re.search(r"[%\\]", pattern) else streams["StdOut"]
        next_pattern = _labelled(_RESTART_LABEL.sub("", pattern), f"restart{job.job.restarts}")
        if next_pattern != pattern:
            await update(slurm, job, f"StdOut={next_pattern}")
            # Unless the job named a file for its standard error, that has moved too.
            streams = await log_streams(slurm, await reread(slurm, job), batch_host)
    errors = streams.get("StdErr")
    if stdout and stdout != errors:
        notes.append(f"The old log stays at `{stdout}`.")
    if errors and errors != streams.get("StdOut"):
        notes.append(await _rename_errors(slurm, job, errors))
    return notes


async def _rename_errors(slurm: SlurmCommands, job: SlurmJob, path: str) -> str:
    kept = _labelled(path, f"before-restart{job.job.restarts}")
    try:
        if "is kept" in await slurm.script(_RENAME, job.job.user, path, kept):
            return f"The old `{path}` is now `{kept}`."
        cause = "gpuward cannot see that file"
    except SchedulerError as error:
        cause = str(error)
    return (
        f"The old standard error, `{path}`, could not be kept ({cause}). Slurm overwrites it "
        "unless the job was submitted with `--open-mode=append`."
    )


async def next_logs(slurm: SlurmCommands, job: SlurmJob) -> list[str]:
    """Return the logs of a requeued job, except any named after a node that is yet to be chosen."""
    here = await log_streams(slurm, job, job.row.batch_host)
    if job.job.started is None and any("N" in pattern for pattern in job.row.log_patterns):
        elsewhere = await log_streams(slurm, job, "another-node")
        here = {name: path for name, path in here.items() if path == elsewhere.get(name)}
    return list(dict.fromkeys(here.values()))


def _labelled(path: str, label: str) -> str:
    """Put a label before the extension, so that a pattern such as `*.out` still matches."""
    stem, extension = posixpath.splitext(path)
    return f"{stem}.{label}{extension}"
