"""Parses the output of squeue, sinfo and scontrol."""

import posixpath
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from collectors.events import Job, JobState
from collectors.schedulers.commands import parsing
from collectors.schedulers.names import expand_hosts, short_host

JOB_COLUMNS = (
    "JobID",
    "JobArrayID",
    "UserName",
    "State",
    "StartTime",
    "EndTime",
    "TimeLimit",
    "NodeList",
    "BatchHost",
    "WorkDir",
    "STDOUT",
    "STDERR",
    "Name",
    "RestartCnt",
)
NODE_COLUMNS = ("NodeList", "StateLong", "Gres", "Reason")

_SLURM_STATES: dict[JobState, str] = {
    "pending": "PENDING CONFIGURING REQUEUED REQUEUE_HOLD REQUEUE_FED RESV_DEL_HOLD SPECIAL_EXIT "
    "EXPEDITING",
    "suspended": "SUSPENDED STOPPED",
    "finished": "COMPLETED",
    "failed": "FAILED NODE_FAIL BOOT_FAIL LAUNCH_FAILED",
    "cancelled": "CANCELLED PREEMPTED",
    "time_limit": "TIMEOUT DEADLINE",
    "host_oom": "OUT_OF_MEMORY",
    "ended": "REVOKED",
}
_STATES = {word: state for state, words in _SLURM_STATES.items() for word in words.split()}
# For an array's tasks, Slurm prints a missing time limit as 365 days.
_NO_LIMIT = ("UNLIMITED", "365-00:00:00")
_NO_TASK_ID = "4294967294"  # what %a expands to in a job that is not an array
_MAX_ID_CHARACTERS = 200
_NODE_FLAGS = "*~#!%$@^-+"  # sinfo appends these to a node's state
# An ordinary job cannot start on a node in one of these states, though it may still run others.
_CLOSED_STATES = ("draining", "failing", "reserved", "blocked", "down", "perfctrs", "unknown")
_CLOSED_FLAGS = {"*": "not responding", "$": "in maintenance"}
_LOG_PATTERN = re.compile(r"%([0-9]{0,9})(.)")
_HEADER = re.compile(r"^JobId=(\d+) [^\n]*?JobName=", re.MULTILINE)
_NODE_LINE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=.*? GRES(?:_IDX)?=(.*)", re.MULTILINE)
_GRES = re.compile(r"(?:^|,)(?:gres[:/])?(\w+)((?:[:=][^,:=(]+)*)(?:\(([^)]*)\))?")


@dataclass(frozen=True)
class Details:
    """The facts about a job that only scontrol gives: its GPUs per node and its log paths."""

    gpus: dict[str, int] = field(default_factory=dict)
    shares_gpus: bool = False
    logs: tuple[str, ...] = ()
    had_gpus: bool = False  # as in `Job`
    streams: dict[str, str] = field(default_factory=dict)  # `logs` by name: StdOut and StdErr


@dataclass(frozen=True)
class Row:
    """One job as squeue lists it."""

    number: str  # Slurm's raw JobId; each array task and heterogeneous component has its own
    job: Job  # without GPU counts or log paths, which come from `Details`
    batch_host: str
    log_patterns: tuple[str, str]  # for stdout and stderr, such as `slurm-%j.out`


class Node(NamedTuple):
    """One node as sinfo lists it."""

    has_gpus: bool  # whether Slurm allocates GPUs on the node
    out_of_service: str | None  # the reason, or None if the node is in service
    closed: str | None = None  # why an ordinary job cannot start there, or None if it can


def table_format(columns: Sequence[str], mark: str) -> str:
    """Return a `--Format` value that ends each column with `mark`.

    Slurm prints names and paths unescaped, so the separator must be text that no user can guess.
    """
    return ",".join(f"{column}:|{mark}|" for column in columns) + "end"


def read_table(text: str, columns: Sequence[str], mark: str, optional: int = 0) -> list[list[str]]:
    """Split output in `table_format` into rows of cells, without the heading.

    A row may lack the last `optional` columns.
    """
    *lines, rest = text.split(f"|{mark}|end\n")
    rows = [line.split(f"|{mark}|") for line in lines]
    # The heading proves that the command ran. Anything that a login script printed first becomes
    # part of the heading, and is dropped with it.
    if not rows or mark in rest or (rest and not rest.endswith("\n")):
        raise ValueError("the output is cut short")
    if any(not 0 <= len(columns) - len(row) <= optional for row in rows):
        raise ValueError("a line has the wrong number of fields")
    return rows[1:]


def read_jobs(text: str, mark: str) -> list[Row]:
    """Parse squeue's table. Raises `SchedulerError` if it is incomplete or malformed."""
    with parsing("squeue"):
        # Callers written for the first release pass tables without the restart count.
        return [read_row(cells) for cells in read_table(text, JOB_COLUMNS, mark, optional=1)]


def read_row(cells: list[str]) -> Row:
    """Parse the cells of `JOB_COLUMNS`. Raises ValueError."""
    number, label, user, word, start, end, limit, hosts, batch_host, workdir, *rest = cells
    out, err, name, restarts, *_ = *rest, ""
    if not number.isdecimal():
        raise ValueError(f"not a job id: {number!r}")
    job_id = re.sub(r"%\d+", "", label)  # drops an array's throttle, as in 34_[3-5%2]
    if len(job_id) > _MAX_ID_CHARACTERS:
        job_id = job_id[:_MAX_ID_CHARACTERS] + "...]"
    # Every other state counts as running. COMPLETING hides the final state, and the job's
    # processes may still be saving. A state that is unknown here must not end a job either.
    state = _STATES.get(word, "running")
    if word == "COMPLETING" and restarts not in ("", "0") and _is_forecast(end):
        # It is requeued. Its start time moves with the clock, and would look like a new attempt.
        state = "pending"
    nodes = [] if state == "pending" or hosts == "(null)" else expand_hosts(hosts)
    has_time_limit = word == "RUNNING" and limit not in _NO_LIMIT and end.isdecimal()
    job = Job(
        id=job_id,
        aliases=[number] if number != job_id else [],
        name=name,
        user=user,
        state=state,
        # A job without nodes has not started, although squeue prints a start time. For a
        # pending job that time is a forecast, and a job cancelled while pending never ran.
        started=int(start) if nodes and start.isdecimal() else None,
        ends_by=int(end) if has_time_limit else None,
        gpus=dict.fromkeys(nodes),
        workdir=workdir if workdir.startswith("/") else None,
        restarts=int(restarts) if restarts.isdecimal() else None,
    )
    return Row(number, job, short_host(batch_host), (out, err))


def _is_forecast(end: str) -> bool:
    """Whether a job's end time lies ahead. The margin is for clocks that differ."""
    return not end.isdecimal() or int(end) > time.time() + 30


def read_details(text: str, rows: Iterable[Row], *, many_users: bool) -> dict[str, Details]:
    """Parse `scontrol -d show job`, and return the details of `rows` by job number.

    Users can put text that looks like a record into fields such as the job name. A job whose record
    is missing or ambiguous is therefore left out.
    """
    headers: dict[str, list[int]] = {}
    for header in _HEADER.finditer(text):
        headers.setdefault(header[1], []).append(header.end())
    found = {}
    for row in rows:
        offsets = headers.get(row.number, [])
        # If two records have this number, another user forged one, and either could be real.
        if not offsets or (many_users and len(offsets) > 1):
            continue
        # The job name is the only free text before the allocation. squeue gave the whole name,
        # so the name can be skipped exactly.
        if not text.startswith(row.job.name + "\n", offsets[0]):
            continue
        start = offsets[0] + len(row.job.name)
        next_header = _HEADER.search(text, start)
        record = text[start : next_header.start() if next_header else None]
        with suppress(ValueError, OverflowError):  # skip only the job that cannot be parsed
            found[row.number] = _details(record, row)
    return found


def _details(record: str, row: Row) -> Details:
    allocation, _, rest = record.partition("\n   MinCPUsNode=")
    gpus: dict[str, int] = {}
    shares = False
    for hosts, gres in _NODE_LINE.findall(allocation):
        counts = _gres_counts(gres)
        shares |= any(counts.get(name) for name in ("shard", "mps"))
        gpus |= dict.fromkeys(expand_hosts(hosts), counts.get("gpu", 0))
    # When a job ends, Slurm empties the per-node GRES and keeps only the total (JOB_GRES). The
    # counts are then unknown, not zero.
    has_total = bool(re.search(r"JOB_GRES=\S*gpu", allocation))
    if had_gpus := has_total and not any(gpus.values()) and not shares:
        gpus = {}
    scontrol_paths = dict(re.findall(r"^   (StdOut|StdErr)=(.*)", rest, re.MULTILINE))
    paths = {
        # scontrol expands only some patterns, and squeue gets an array's default wrong.
        stream: _expand_log_pattern(pattern, row) or scontrol_paths[stream]
        for stream, pattern in zip(("StdOut", "StdErr"), row.log_patterns, strict=True)
        if scontrol_paths.get(stream)
    }
    absolute = {name: posixpath.join(row.job.workdir or "", path) for name, path in paths.items()}
    streams = {name: path for name, path in absolute.items() if path != "/dev/null"}
    return Details(gpus, shares, tuple(dict.fromkeys(streams.values())), had_gpus, streams)


def _gres_counts(text: str) -> dict[str, int]:
    """Count each generic resource in text such as `gpu:a100:2(IDX:0-1),nic:5`."""
    counts: dict[str, int] = {}
    for name, suffix, note in _GRES.findall(text.strip()):
        last = re.split("[:=]", suffix)[-1]
        if last.isdecimal():
            count = int(last)
        elif note.startswith("IDX:"):  # Slurm before 20.02 lists only the indexes
            count = len(expand_hosts(f"[{note[4:]}]"))
        else:
            count = int(note[4:]) if note.startswith("CNT:") else 1
        counts[name] = counts.get(name, 0) + count
    return counts


def _expand_log_pattern(pattern: str, row: Row) -> str | None:
    """Return the file that the batch step opens, by the filename patterns of sbatch(1).

    Returns None if there is nothing to expand, or if a letter is unknown here. Newer releases add
    letters, such as %r and %S, which their own scontrol expands.
    """
    if "\\" in pattern:
        return re.sub(r"\\(.?)", r"\1", pattern)
    array, _, task = row.job.id.partition("_")
    numbers = {"j": row.number, "J": row.number, "n": "0", "t": "0"}
    numbers |= {"A": array if task else row.number, "a": task or _NO_TASK_ID}
    words = {"%": "%", "N": row.batch_host, "s": "batch", "u": row.job.user, "x": row.job.name}
    words["b"] = numbers["a"][-1]
    letters = {letter for _, letter in _LOG_PATTERN.findall(pattern)}
    if not letters or not letters <= numbers.keys() | words.keys():
        return None

    def value(found: re.Match[str]) -> str:
        if found[2] in numbers:
            return numbers[found[2]].zfill(min(int(found[1] or 0), 10))
        return words[found[2]]

    return _LOG_PATTERN.sub(value, pattern)


def read_nodes(text: str, mark: str) -> dict[str, Node]:
    """Parse sinfo's table into nodes by short name. Raises `SchedulerError`."""
    with parsing("sinfo"):
        return {
            short_host(name): Node(
                "gpu" in _gres_counts(gres), _out_of_service(state, reason), closed_state(state)
            )
            for name, state, gres, reason in read_table(text, NODE_COLUMNS, mark)
        }


def closed_state(state: str) -> str | None:
    """Return why an ordinary job cannot start on a node in this state, or None if it can."""
    word = state.rstrip(_NODE_FLAGS)
    if word in _CLOSED_STATES:
        return word
    flagged = (reason for flag, reason in _CLOSED_FLAGS.items() if flag in state[len(word) :])
    return _out_of_service(state, "") or next(flagged, None)


def _out_of_service(state: str, reason: str) -> str | None:
    """Return why the node was deliberately taken out of service, or None.

    A draining node still runs jobs. A node that is only not responding has failed, and must still
    raise an alert.
    """
    word = state.rstrip(_NODE_FLAGS)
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
