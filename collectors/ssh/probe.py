"""One look at a host, by a script that needs only sh, awk, ps and GNU tools. It writes nothing."""

import math
import uuid
from dataclasses import dataclass

from collectors.events import Gpu, Health
from collectors.gpus.source import Sample
from collectors.runs.commands import RANK_VARIABLES
from collectors.ssh.connection import Ssh
from collectors.ssh.smi import read_report
from collectors.ssh.snapshot import Snapshot, read_snapshot

# Only these leave the host. HOME, PATH and PWD show that the others are unset, not unreadable.
_VARIABLES = (
    *RANK_VARIABLES,
    *("HOME", "PATH", "PWD", "(LOCAL_)?WORLD_SIZE", "NODE_RANK", "MASTER_(ADDR|PORT)"),
    *("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "GPUWARD_(RUN_NAME|STALL_AFTER|QUIET)"),
    "SLURM_(JOB_(ID|NAME)|ARRAY_(JOB|TASK)_ID|PROCID|STEP_NUM_TASKS)",
    *("JOB_(ID|NAME)", "SGE_TASK_ID"),
)
_TIMED_OUT, _NOT_FOUND = "124", "127"

# Each section is its text, a mark, its status and a mark.
_SCRIPT = r"""
PATH=$PATH:/usr/bin:/bin:/usr/local/nvidia/bin:/usr/lib/wsl/lib LC_ALL=C
export PATH LC_ALL
cd /  # the home folder may be out of reach
# A process stuck in the kernel may outlive SIGKILL, so only the reader of its output is waited for.
within() {
    limit=$1; shift
    (timeout -s KILL $((limit + 1)) "$@" &) 2>&1 | timeout "$limit" cat
}
section() { printf '%s%s%s' "$mark" "$1" "$mark"; }
records() { within "$proc_s" grep -azsH --line-buffered "$@" /dev/null; }
files() { for pid in $2; do printf '/proc/%s/%s ' "$pid" "$1"; done; }
details() {
    records '' $(files cmdline "$1") && records -E "^($variables)=" $(files environ "$1")
}

is_stuck() {
    within "$proc_s" ps -ww -u "$(id -u)" -o etimes= -o args= |
        awk -v tail=" $1 -q -x" -v limit="$driver_s" '
            $1 > limit + 2 && substr($0, length($0) - length(tail) + 1) == tail { stuck = 1 }
            END { exit !stuck }'
}
report=
if ! smi=$(command -v nvidia-smi); then
    status=127
elif is_stuck "$smi"; then
    status=124  # more would only pile up behind the earlier one
else
    report=$(within "$driver_s" "$smi" -q -x)
    status=$?
fi
printf %s "$report"; section $status

echo "$(getconf CLK_TCK) $(cut -d' ' -f1 /proc/uptime) $(uname -n)"; section 0
records '' /proc/[0-9]*/stat; section $?
table=$(within "$proc_s" ps -eww -o pid= -o ppid= -o ruid= -o ruser:256=)
status=$?
printf '%s\n' "$table"; section $status

on_gpus="$followed $(printf '%s\n' "$report" | grep -ao '<pid>[0-9]*</pid>' | tr -c '0-9' ' ')"
related() {
    printf '%s\n' "$table" | awk -v wanted="$on_gpus" -v kind="$1" '
        $1 ~ /^[0-9]+$/ { parent[$1] = $2; uid[$1] = $3 }
        END {
            for (count = split(wanted, pids, " "); count > 0; count--) {
                if (pids[count] in uid) owners[uid[pids[count]]] = 1
                for (pid = pids[count]; pid in uid && !(pid in line); pid = parent[pid])
                    line[pid] = 1
            }
            for (pid in uid)
                if (pid in line ? kind == "line" : kind == "kin" && uid[pid] in owners) print pid
        }'
}
line=$(related line)
records '' $(files cgroup "$line")
[ -z "$line" ] || within "$proc_s" find $(files fd/0 "$line") $(files cwd "$line") \
    -maxdepth 0 -printf '\0%p:%l\0'
printf '\0'  # or a complaint of find's would spoil the next record
details "$line"; section $?
details "$(related kin)"; section $?

# Grid Engine's spool folder shows in a job script's path, and lists each job's shepherd.
spools=$(records -E '^/[[:alnum:]_./-]*/job_scripts/[0-9]+$' $(files cmdline "$line") |
    tr '\0' '\n' | sed -n 's,^/proc/[0-9]*/cmdline:\(/.*\)/job_scripts/.*,\1,p' | sort -u)
within "$proc_s" find /var/spool/gridengine/execd $spools -maxdepth 4 -path '*/active_jobs/*/pid' \
    -type f -size 1 -printf '\0' -exec grep -azsH '' {} \;
section 0
"""


@dataclass(frozen=True)
class Reading:
    health: Health
    gpus: list[Gpu] | None
    processes: Snapshot | None  # None: nothing is known about them


async def probe(ssh: Ssh, host: str, followed: list[int]) -> Reading:
    """`followed` are pids to describe even if they are on no GPU. Raises OSError."""
    mark, driver_s = uuid.uuid4().hex, max(1, math.floor(ssh.timeout_s * 0.6))
    values = {
        "mark": mark,
        "driver_s": driver_s,
        "proc_s": max(1, math.floor(ssh.timeout_s * 0.15)),
        "followed": " ".join(map(str, followed)),
        "variables": "|".join(_VARIABLES),
    }
    assignments = "".join(f"{name}='{value}'\n" for name, value in values.items())
    parts = (await ssh.run(host, assignments + _SCRIPT)).output.split(mark)
    if len(parts) != 15:
        return Reading(Health(state="blind", detail="Its shell cut the reading short"), None, None)
    report, about, stats, table, line, kin, shepherds = parts[0:-1:2]
    smi_status, _, stats_status, table_status, line_status, _, _ = parts[1::2]
    sample = _sample(report, smi_status, driver_s)
    listed = stats_status == table_status == "0"
    snapshot = read_snapshot(about, stats, table, [line, kin], shepherds, line_status == "0")
    return Reading(sample.health, sample.gpus, snapshot if listed else None)


def _sample(report: str, status: str, driver_s: int) -> Sample:
    sample = read_report(report)
    if sample.gpus is None and status == _TIMED_OUT:
        detail = f"nvidia-smi did not answer within {driver_s}s"
        return Sample(health=Health(state="hung", detail=detail))
    if status == _NOT_FOUND and not report:
        return Sample(health=Health(state="absent", detail="There is no nvidia-smi on its PATH"))
    return sample
