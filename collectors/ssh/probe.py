"""Takes one sample of a host's GPUs and processes over ssh.

The remote script needs only sh, awk, ps and GNU tools, and writes no files.
"""

import math
import uuid
from dataclasses import dataclass

from collectors.events import Gpu, Health
from collectors.gpus.source import Sample
from collectors.runs.commands import RANK_VARIABLES
from collectors.ssh.connection import Ssh
from collectors.ssh.smi import read_report
from collectors.ssh.snapshot import Snapshot, read_snapshot

# Patterns for the only environment variables whose values leave the host.
_VARIABLES = (
    *RANK_VARIABLES,
    "(LOCAL_)?WORLD_SIZE",
    "NODE_RANK",
    "MASTER_(ADDR|PORT)",
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "OMPI_COMM_WORLD_(LOCAL_)?SIZE",
    "GPUWARD_(RUN_NAME|STALL_AFTER|QUIET)",
    "SLURM_(JOB_(ID|NAME)|ARRAY_(JOB|TASK)_ID|PROCID|STEP_NUM_TASKS)",
    "JOB_(ID|NAME)",
    "SGE_TASK_ID",
)
# These leave the host without their values, so that an environment that has none of `_VARIABLES`
# can be told from an unreadable one.
_NAMES_ONLY = ("HOME", "PATH", "PWD")
# A process that is not on a GPU can be a rank only if it has one of these variables.
_SIGNS_OF_RANK = (*RANK_VARIABLES, "SLURM_PROCID", "NODE_RANK", "MASTER_PORT", "PMIX_NAMESPACE")
_STATUS_TIMED_OUT = "124"
_STATUS_NOT_FOUND = "127"
_SECTIONS = 7

# The script prints seven sections, each as its text, a marker, its exit status and a marker:
#   1. nvidia-smi's XML report
#   2. clock ticks per second, uptime and hostname
#   3. /proc/PID/stat of every process
#   4. the parent and owner of every process, from ps
#   5. details of the "lineage": processes that are on a GPU or followed, and their ancestors
#   6. details of the same users' other processes that may be ranks, and of their ancestors
#   7. the pid files of Grid Engine's shepherds
_SCRIPT = r"""
PATH=$PATH:/usr/bin:/bin:/usr/local/nvidia/bin:/usr/lib/wsl/lib LC_ALL=C
export PATH LC_ALL
cd /  # the home folder may be unavailable
# A process stuck in the kernel may outlive SIGKILL, so wait only for the reader of its output.
# Usage: within SECONDS COMMAND...
within() {
    limit=$1; shift
    (timeout -s KILL $((limit + 1)) "$@" &) 2>&1 | timeout "$limit" cat
}
section() { printf '%s%s%s' "$marker" "$1" "$marker"; }
# Prints each matching NUL-terminated record of some files as PATH:TEXT.
records() { within "$proc_timeout_s" grep -azsH --line-buffered "$@" /dev/null; }
files() { for pid in $2; do printf '/proc/%s/%s ' "$pid" "$1"; done; }
details() {
    records '' $(files cmdline "$1") &&
        records -oE "^(($variables)=.*|($names_only)=)" $(files environ "$1")
}

# Succeeds if an nvidia-smi from an earlier sample is still running.
is_stuck() {
    within "$proc_timeout_s" ps -ww -u "$(id -u)" -o etimes= -o args= |
        awk -v tail=" $1 -q -x" -v limit="$driver_timeout_s" '
            $1 > limit + 2 && substr($0, length($0) - length(tail) + 1) == tail { stuck = 1 }
            END { exit !stuck }'
}
report=
if ! smi=$(command -v nvidia-smi); then
    status=127
elif is_stuck "$smi"; then
    status=124  # another nvidia-smi would only hang too
else
    report=$(within "$driver_timeout_s" "$smi" -q -x)
    status=$?
fi
printf %s "$report"; section $status

echo "$(getconf CLK_TCK) $(cut -d' ' -f1 /proc/uptime) $(uname -n)"; section 0
records '' /proc/[0-9]*/stat; section $?
table=$(within "$proc_timeout_s" ps -eww -o pid= -o ppid= -o ruid= -o ruser:256=)
status=$?
printf '%s\n' "$table"; section $status

on_gpus="$followed $(printf '%s\n' "$report" | grep -ao '<pid>[0-9]*</pid>' | tr -c '0-9' ' ')"
# Prints the given pids and their ancestors (lineage), or their users' other pids (same_user).
# Usage: related KIND PIDS
related() {
    printf '%s\n' "$table" | awk -v wanted="$(echo $2)" -v kind="$1" '
        $1 ~ /^[0-9]+$/ { parent[$1] = $2; uid[$1] = $3 }
        END {
            for (count = split(wanted, pids, " "); count > 0; count--) {
                if (pids[count] in uid) owners[uid[pids[count]]] = 1
                for (pid = pids[count]; pid in uid && !(pid in lineage); pid = parent[pid])
                    lineage[pid] = 1
            }
            for (pid in uid)
                if (pid in lineage ? kind == "lineage" : kind == "same_user" && uid[pid] in owners)
                    print pid
        }'
}
lineage=$(related lineage "$on_gpus")
ranks=$(records -lE "^($signs_of_rank)=" $(files environ "$(related same_user "$on_gpus")") |
    sed -n 's,^/proc/\([0-9]*\)/environ$,\1,p')
off_gpus=$(related lineage "$ranks" | grep -vxF "$lineage")
in_containers=$(for pid in $lineage $off_gpus; do
    [ -e /proc/$pid/ns/net ] && ! [ /proc/$pid/ns/net -ef /proc/$$/ns/net ] && echo $pid
done)
records '' $(files cgroup "$lineage") \
    $(files net/route "$in_containers") $(files net/if_inet6 "$in_containers")
[ -z "$lineage" ] || within "$proc_timeout_s" \
    find $(files fd/0 "$lineage") $(files cwd "$lineage") $(files ns/net "$in_containers") \
    -maxdepth 0 -printf '\0%p:%l\0'
printf '\0'  # keeps an error message from find out of the next record
details "$lineage"; section $?
details "$off_gpus"; section $?

# Grid Engine's spool folder shows in a job script's path, and lists each job's shepherd.
spools=$(records -E '^/[[:alnum:]_./-]*/job_scripts/[0-9]+$' $(files cmdline "$lineage") |
    tr '\0' '\n' | sed -n 's,^/proc/[0-9]*/cmdline:\(/.*\)/job_scripts/.*,\1,p' | sort -u)
within "$proc_timeout_s" find /var/spool/gridengine/execd $spools -maxdepth 4 \
    -path '*/active_jobs/*/pid' -type f -size 1 -printf '\0' -exec grep -azsH '' {} \;
section 0
"""


@dataclass(frozen=True)
class HostSample:
    """One sample of a host: the driver's health, its GPUs and its processes."""

    health: Health
    gpus: list[Gpu] | None
    processes: Snapshot | None  # None if the processes could not be listed


async def probe(ssh: Ssh, host: str, followed: list[int]) -> HostSample:
    """Sample `host`. Raises OSError if the script cannot be run there.

    `followed` lists pids to describe even if they are not on a GPU.
    """
    marker = uuid.uuid4().hex
    driver_timeout_s = max(1, math.floor(ssh.timeout_s * 0.6))
    values = {
        "marker": marker,
        "driver_timeout_s": driver_timeout_s,
        "proc_timeout_s": max(1, math.floor(ssh.timeout_s * 0.15)),
        "followed": " ".join(map(str, followed)),
        "variables": "|".join(_VARIABLES),
        "names_only": "|".join(_NAMES_ONLY),
        "signs_of_rank": "|".join(_SIGNS_OF_RANK),
    }
    assignments = "".join(f"{name}='{value}'\n" for name, value in values.items())
    parts = (await ssh.run(host, assignments + _SCRIPT)).output.split(marker)
    if len(parts) != 2 * _SECTIONS + 1:
        detail = "The remote shell ended before the sample was complete"
        return HostSample(Health(state="blind", detail=detail), None, None)
    report, host_info, stats, ps_table, lineage, off_gpus, shepherds = parts[0:-1:2]
    smi_status, _, stats_status, ps_status, lineage_status, _, _ = parts[1::2]
    sample = _gpu_sample(report, smi_status, driver_timeout_s)
    processes_listed = stats_status == ps_status == "0"
    snapshot = read_snapshot(
        host_info, stats, ps_table, [lineage, off_gpus], shepherds, lineage_status == "0"
    )
    return HostSample(sample.health, sample.gpus, snapshot if processes_listed else None)


def _gpu_sample(report: str, status: str, driver_timeout_s: int) -> Sample:
    sample = read_report(report)
    if sample.gpus is None and status == _STATUS_TIMED_OUT:
        detail = f"nvidia-smi did not answer within {driver_timeout_s}s"
        return Sample(health=Health(state="hung", detail=detail))
    if status == _STATUS_NOT_FOUND and not report:
        return Sample(health=Health(state="absent", detail="There is no nvidia-smi on its PATH"))
    return sample
