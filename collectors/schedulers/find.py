"""Which scheduler a machine uses."""

from typing import Literal

from collectors.schedulers.base import RunCommand, Scheduler
from collectors.schedulers.commands import TIMEOUT_S, ask
from collectors.schedulers.gridengine import GridEngine
from collectors.schedulers.slurm import Slurm

# It looks only at files. Without a configuration, Slurm's commands search the DNS for one, and
# asking a controller could not tell a stopped one from none. Where a build keeps slurm.conf is
# its own secret, but is nearly always beside its commands. PBS has a qstat too, but no qconf.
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
    kind: Literal["auto", "slurm", "gridengine", "none"], run: RunCommand, gpu_resource: str
) -> Scheduler | None:
    """Only `auto` runs anything. It raises `SchedulerError` if it cannot reach the host."""
    found = [f"has {kind}"]
    if kind == "auto":
        found = (await ask(run, ["sh", "-c", _PROBE], {}, TIMEOUT_S) or "").splitlines()
    if "has slurm" in found:
        return Slurm(run)
    if "has gridengine" in found:
        return GridEngine(run, gpu_resource)
    return None
