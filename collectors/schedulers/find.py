"""Detects which scheduler a machine uses."""

from typing import Literal

from collectors.schedulers.base import RunCommand, Scheduler
from collectors.schedulers.commands import TIMEOUT_S, ask
from collectors.schedulers.gridengine import GridEngine
from collectors.schedulers.slurm import Slurm

# The probe only looks at files, and runs no scheduler command. Without a configuration, Slurm's
# commands search the DNS for one, and a stopped controller would look like no scheduler at all.
# The path of slurm.conf is compiled into Slurm, but is nearly always in ../etc from its commands.
# PBS has a qstat too, so Grid Engine is recognised by qconf.
_PROBE = """
if squeue=$(command -v squeue); then
    real=$(readlink -f "$squeue")
    [ -n "$SLURM_CONF_SERVER" ] && echo "has slurm"
    for file in "$SLURM_CONF" /etc/slurm/slurm.conf /etc/slurm-llnl/slurm.conf \
        /run/slurm/conf/slurm.conf "${real%/*}/../etc/slurm.conf" \
        "${real%/*}/../etc/slurm/slurm.conf"; do
        [ -f "$file" ] && echo "has slurm"
    done
fi
if command -v qstat && command -v qconf; then
    root=$SGE_ROOT cell=$SGE_CELL
    [ -r /etc/default/gridengine ] && . /etc/default/gridengine
    root=${root:-${SGE_ROOT:-/var/lib/gridengine}} cell=${cell:-${SGE_CELL:-default}}
    [ -s "$root/$cell/common/act_qmaster" ] && echo "has gridengine"
fi
exit 0
"""


async def find_scheduler(
    kind: Literal["auto", "slurm", "gridengine", "kubernetes", "none"],
    run: RunCommand,
    gpu_resource: str,
) -> Scheduler | None:
    """Return a client for the scheduler `kind`, or None if there is no scheduler.

    Only `auto` runs a command, and raises `SchedulerError` if it cannot reach the host.
    Kubernetes has no commands to run, and gives None: `JobPoller` makes its client.
    """
    if kind == "auto":
        kind = await _detect(run)
    if kind == "slurm":
        return Slurm(run)
    if kind == "gridengine":
        return GridEngine(run, gpu_resource)
    return None


async def _detect(run: RunCommand) -> Literal["slurm", "gridengine", "none"]:
    lines = (await ask(run, ["sh", "-c", _PROBE], {}, TIMEOUT_S) or "").splitlines()
    if "has slurm" in lines:
        return "slurm"
    if "has gridengine" in lines:
        return "gridengine"
    return "none"
