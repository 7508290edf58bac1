"""What squeue, sinfo and scontrol print."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from collectors.events import Job, JobState
from collectors.schedulers.commands import reading
from collectors.schedulers.names import expand_hosts, short_host

JOB_COLUMNS = (
    *("JobID", "JobArrayID", "UserName", "State", "StartTime", "EndTime", "TimeLimit"),
    *("NodeList", "BatchHost", "WorkDir", "STDOUT", "STDERR", "Name"),
)
NODE_COLUMNS = ("NodeList", "StateLong", "Gres", "Reason")

_WORDS: dict[JobState, str] = {
    "pending": "PENDING CONFIGURING REQUEUED REQUEUE_HOLD REQUEUE_FED RESV_DEL_HOLD SPECIAL_EXIT",
    "suspended": "SUSPENDED STOPPED",
    "finished": "COMPLETED",
    "failed": "FAILED NODE_FAIL BOOT_FAIL LAUNCH_FAILED",
    "cancelled": "CANCELLED PREEMPTED",
    "time_limit": "TIMEOUT DEADLINE",
    "host_oom": "OUT_OF_MEMORY",
    "ended": "REVOKED",
}
_STATES = {word: state for state, words in _WORDS.items() for word in words.split()}
# What Slurm makes of no limit, for an array's tasks.
_NO_LIMIT = ("UNLIMITED", "365-00:00:00")
_NOT_A_TASK = "4294967294"
_MOST_ID_CHARACTERS = 200
_HEADER = re.compile(r"^JobId=(\d+) [^\n]*?JobName=", re.MULTILINE)
_NODE_LINE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=.*? GRES(?:_IDX)?=(.*)", re.MULTILINE)
_GRES = re.compile(r"(?:^|,)(?:gres[:/])?(\w+)((?:[:=][^,:=(]+)*)(?:\(([^)]*)\))?")


@dataclass(frozen=True)
class Details:
    """What only scontrol knows."""

    gpus: dict[str, int] = field(default_factory=dict)
    shares_gpus: bool = False
    logs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Row:
    """One line of squeue."""

    number: str  # Slurm's own JobId, which array tasks and components have too
    job: Job  # its GPUs are unknown, and it has no logs yet
    batch_host: str
    log_patterns: tuple[str, str]


class Node(NamedTuple):
    has_gpus: bool  # that Slurm hands out
    out_of_service: str | None


def table_format(columns: Sequence[str], mark: str) -> str:
    """Names and paths print raw, so only a mark that no user can guess separates them."""
    return ",".join(f"{column}:|{mark}|" for column in columns) + "end"


def _table(text: str, columns: Sequence[str], mark: str) -> list[list[str]]:
    *lines, rest = text.split(f"|{mark}|end\n")
    rows = [line.split(f"|{mark}|") for line in lines]
    # The heading proves that the command ran. Whatever a login script printed is part of it.
    if not rows or mark in rest or (rest and not rest.endswith("\n")):
        raise ValueError("it is cut short")
    if any(len(row) != len(columns) for row in rows):
        raise ValueError("a line has the wrong number of fields")
    return rows[1:]


def read_jobs(text: str, mark: str) -> list[Row]:
    with reading("squeue"):
        return [_row(cells) for cells in _table(text, JOB_COLUMNS, mark)]


def _row(cells: list[str]) -> Row:
    number, label, user, word, start, end, limit, hosts, batch_host, workdir, out, err, name = cells
    if not number.isdecimal():
        raise ValueError(f"not a job id: {number!r}")
    job_id = re.sub(r"%\d+", "", label)  # an array's throttle
    if len(job_id) > _MOST_ID_CHARACTERS:
        job_id = job_id[:_MOST_ID_CHARACTERS] + "...]"
    # COMPLETING hides the final state, and its processes may still be saving. No word that we
    # do not know may end a job, either.
    state = _STATES.get(word, "running")
    nodes = [] if state == "pending" or hosts == "(null)" else expand_hosts(hosts)
    limited = word == "RUNNING" and limit not in _NO_LIMIT and end.isdecimal()
    job = Job(
        id=job_id,
        aliases=[number] if number != job_id else [],
        name=name,
        user=user,
        state=state,
        # A waiting job's start is a forecast, and one cancelled while waiting never started.
        started=int(start) if nodes and start.isdecimal() else None,
        ends_by=int(end) if limited else None,
        gpus=dict.fromkeys(nodes),
        workdir=workdir if workdir.startswith("/") else None,
    )
    return Row(number, job, short_host(batch_host), (out, err))


def read_details(text: str, rows: Iterable[Row], *, many_users: bool) -> dict[str, Details]:
    """The details of those rows that `scontrol -d show job` shows beyond doubt, by number."""
    headers: dict[str, list[int]] = {}
    for header in _HEADER.finditer(text):
        headers.setdefault(header[1], []).append(header.end())
    found = {}
    for row in rows:
        places = headers.get(row.number, [])
        # A second record with this number is another user's text, and either could be the first.
        if not places or (many_users and len(places) > 1):
            continue
        # The name is the only free text before the grants, and squeue has told us all of it.
        if not text.startswith(row.job.name + "\n", places[0]):
            continue
        start = places[0] + len(row.job.name)
        following = _HEADER.search(text, start)
        record = text[start : following.start() if following else None]
        with suppress(ValueError, OverflowError):  # one odd job costs no other its details
            found[row.number] = _details(record, row)
    return found


def _details(record: str, row: Row) -> Details:
    grants, _, rest = record.partition("\n   MinCPUsNode=")
    gpus: dict[str, int] = {}
    shares = False
    for hosts, gres in _NODE_LINE.findall(grants):
        granted = _gres_counts(gres)
        shares |= any(granted.get(name) for name in ("shard", "mps"))
        gpus |= dict.fromkeys(expand_hosts(hosts), granted.get("gpu", 0))
    # Slurm empties those lines as the job ends, and keeps only the total.
    if not any(gpus.values()) and not shares and re.search(r"JOB_GRES=\S*gpu", grants):
        gpus = {}
    shown = dict(re.findall(r"^   (StdOut|StdErr)=(.*)", rest, re.MULTILINE))
    paths = [
        # scontrol expands only some patterns, and squeue gets an array's default wrong.
        _expand(pattern, row) if re.search(r"[%\\]", pattern) else shown[stream]
        for stream, pattern in zip(("StdOut", "StdErr"), row.log_patterns, strict=True)
        if shown.get(stream)
    ]
    whole = (posixpath.join(row.job.workdir or "", path) for path in paths)
    return Details(gpus, shares, tuple(dict.fromkeys(x for x in whole if x != "/dev/null")))


def _gres_counts(text: str) -> dict[str, int]:
    counts: dict[str, int] = {}
    for name, suffix, note in _GRES.findall(text.strip()):
        last = re.split("[:=]", suffix)[-1]
        if last.isdecimal():
            count = int(last)
        elif note.startswith("IDX:"):  # before 20.02
            count = len(expand_hosts(f"[{note[4:]}]"))
        else:
            count = int(note[4:]) if note.startswith("CNT:") else 1
        counts[name] = counts.get(name, 0) + count
    return counts


def _expand(pattern: str, row: Row) -> str:
    """The file that the batch step opens, by the rules of sbatch(1)."""
    if "\\" in pattern:
        return re.sub(r"\\(.?)", r"\1", pattern)
    array, _, task = row.job.id.partition("_")
    numbers = {"j": row.number, "J": row.number, "n": "0", "t": "0"}
    numbers |= {"A": array if task else row.number, "a": task or _NOT_A_TASK}
    words = {"%": "%", "N": row.batch_host, "s": "batch", "u": row.job.user, "x": row.job.name}
    words["b"] = numbers["a"][-1]

    def value(found: re.Match[str]) -> str:
        if found[2] in numbers:
            return numbers[found[2]].zfill(min(int(found[1] or 0), 10))
        return words.get(found[2], found[0])

    return re.sub(r"%([0-9]{0,9})(.)", value, pattern)


def read_nodes(text: str, mark: str) -> dict[str, Node]:
    with reading("sinfo"):
        return {
            short_host(name): Node("gpu" in _gres_counts(gres), _out_of_service(state, reason))
            for name, state, gres, reason in _table(text, NODE_COLUMNS, mark)
        }


def _out_of_service(state: str, reason: str) -> str | None:
    """Only what someone intended. A draining node still runs jobs, and a silent one is news."""
    word = state.rstrip("*~#!%$@^-+")
    flags = state[len(word) :]
    reason = "" if reason in ("none", "(null)") else reason.strip()
    if "~" in flags or "%" in flags or word in ("powered_down", "powering_down"):
        return "powered down"
    if "#" in flags or word == "powering_up":
        return "powering up"
    if "^" in flags or word == "reboot_issued":
        return "rebooting"
    if word == "down" and reason.lower().startswith("not responding"):
        return None
    if word in ("down", "drained", "fail", "future", "inval", "maint"):
        return f"{word}: {reason}" if reason else word
    return None
