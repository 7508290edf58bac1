"""Parses the output of qstat, qconf and qacct."""

import math
import posixpath
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError, fromstring

from collectors.events import Job, JobState
from collectors.host.files import printable
from collectors.schedulers.commands import parsing
from collectors.schedulers.names import short_host

# XML forbids these characters, but qstat copies them unescaped from users' variables.
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
# Nor can XML hold the surrogates that stand for bytes which are not UTF-8. While a document is
# parsed, private-use characters stand in for them.
_HIDE_BYTES = {0xDC00 + byte: 0x10FE00 + byte for byte in range(128, 256)}
_RESTORE_BYTES = {hidden: surrogate for surrogate, hidden in _HIDE_BYTES.items()}
_MAX_ID_CHARACTERS = 200
_INTERACTIVE_TYPES = 0x1E  # the bits of JB_type for qsh, qlogin, qrsh and qrsh without a command
# Values of qacct's `failed` field.
_RESCHEDULED = ("24", "25")
_OVER_A_LIMIT = ("37", "44")
_FAILED_AFTER_JOB = "100"
# Values of `exit_status`: SIGKILL, and the SIGUSR2 that `qsub -notify` sends before it.
_SIGKILL_OR_ITS_WARNING = ("137", "140")
# The letters in a queue's state that keep jobs from starting. A load alarm (`a`) is left out, as it
# comes and goes by the minute.
_CLOSED_QUEUE_STATES = {
    "unreachable": "u",
    "disabled": "dD",
    "suspended": "sSC",
    "in error": "Eco",
}


class Resource(NamedTuple):
    """The consumable resource with which the cluster counts GPUs."""

    name: str
    per: str  # a request is counted per slot (YES), per job (JOB) or per host (HOST)
    default: float  # the amount given to a job that requests none


class Entry(NamedTuple):
    """What qstat lists about a job beyond its `Job`."""

    letters: str  # its state, such as `r` or `hRq`
    queue: str | None  # its first queue instance, such as gpu.q@gpu1; None while it is pending


@dataclass(frozen=True)
class Listing:
    """The jobs and nodes in one qstat listing."""

    jobs: list[Job]
    nodes: dict[str, str | None]  # as in `Queue`
    being_deleted: set[str]  # job ids
    closed_nodes: dict[str, str] = field(default_factory=dict)  # as in `Queue`
    entries: dict[str, Entry] = field(default_factory=dict)  # by job id
    queue_states: dict[str, str] = field(default_factory=dict)  # each queue instance's letters


@dataclass(frozen=True)
class Submission:
    """How a job was submitted, from `qstat -j`. All tasks of an array share one submission."""

    owner: str
    home: str
    workdir: str
    # Log paths by stream (`o`, and `e` unless merged), then by host. The host "" means any host.
    paths: dict[str, dict[str, str]]
    rerunnable: bool | None = None  # from `qsub -r`; None if the job's queue decides
    interactive: bool = False  # it was started by qsh, qlogin or qrsh
    context: dict[str, str] = field(default_factory=dict)  # the variables of `qalter -ac`


class Found(NamedTuple):
    """One job or array task that is in the queue."""

    job: Job
    submission: Submission
    entry: Entry


def _document(text: str, *roots: str) -> Element:
    """Parse XML whose root element must be one of `roots`. Raises ValueError."""
    start = max(text.find("<?xml"), 0)  # skips anything that a login script printed
    if not text.isascii():
        text = text.translate(_HIDE_BYTES)
    try:
        root = fromstring(_NOT_XML.sub("\ufffd", text[start:]))
    except (ParseError, LookupError) as error:
        raise ValueError(str(error)) from error
    if root.tag not in roots:
        raise ValueError(" ".join([root.tag, *root.itertext()]))
    return root


def _text(element: Element, path: str) -> str:
    text = (element.findtext(path) or "").replace("%lt;", "<")
    return text if text.isascii() else text.translate(_RESTORE_BYTES)


def read_resource(text: str, name: str) -> Resource | None:
    """Find the consumable with this name or shortcut in the output of `qconf -sc`, or None."""
    with parsing("qconf"):
        for words in map(str.split, text.splitlines()):
            if len(words) >= 8 and name in words[:2] and words[5] in ("YES", "JOB", "HOST"):
                return Resource(words[0], words[5], _amount(words[6]) or 0)
    return None


def read_listing(text: str, resource: Resource | None) -> Listing:
    """Parse the output of `qstat -xml -r -F`, run in UTC. Raises `SchedulerError`.

    qstat lists a job under each queue instance that it uses. Those entries become one job.
    """
    with parsing("qstat"):
        root = _document(text, "job_info")
        if root.find("queue_info") is None and root.find("job_info") is None:
            raise ValueError("the output lists neither queues nor jobs")
        placements: dict[str, list[tuple[Element, Element | None]]] = {}
        disabled: dict[str, bool] = {}
        closures: dict[str, list[str | None]] = {}  # by host, for each of its queues
        for queue in root.iterfind("queue_info/Queue-List"):
            # A host is out of service only if all its queues are disabled and empty: a disabled
            # queue still runs its jobs. State `u` (unreachable) is a fault, not a decision.
            idle_and_disabled = (
                "d" in _text(queue, "state").lower() and queue.find("job_list") is None
            )
            disabled[_host(queue)] = disabled.get(_host(queue), True) and idle_and_disabled
            closures.setdefault(_host(queue), []).append(_closed(_text(queue, "state")))
            for entry in queue.iterfind("job_list"):
                placements.setdefault(_id(entry), []).append((entry, queue))
        for entry in root.iterfind("*/job_list"):
            placements.setdefault(_id(entry), [(entry, None)])
        return Listing(
            jobs=[_job(job_id, entries, resource) for job_id, entries in placements.items()],
            nodes={
                host: "disabled" if idle_and_disabled else None
                for host, idle_and_disabled in disabled.items()
            },
            being_deleted={
                job_id
                for job_id, entries in placements.items()
                if "d" in _text(entries[0][0], "state")
            },
            closed_nodes={host: why[0] for host, why in closures.items() if all(why) and why[0]},
            entries={job_id: _entry(*entries[0]) for job_id, entries in placements.items()},
            queue_states={
                _text(queue, "name"): _text(queue, "state")
                for queue in root.iterfind("queue_info/Queue-List")
            },
        )


def _entry(entry: Element, queue: Element | None) -> Entry:
    return Entry(_text(entry, "state"), None if queue is None else _text(queue, "name"))


def _closed(state: str) -> str | None:
    """Return why no job can start in a queue instance with these state letters, or None."""
    reasons = (why for why, letters in _CLOSED_QUEUE_STATES.items() if set(letters) & set(state))
    return next(reasons, None)


def _host(queue: Element) -> str:
    return short_host(_text(queue, "name").rpartition("@")[2])


def _id(entry: Element) -> str:
    number, tasks = _text(entry, "JB_job_number"), _text(entry, "tasks")
    if not number.isdecimal():
        raise ValueError(f"not a job id: {number!r}")
    if len(tasks) > _MAX_ID_CHARACTERS:
        tasks = tasks[:_MAX_ID_CHARACTERS] + "..."
    return f"{number}.{tasks}" if tasks else number


def _job(
    job_id: str, placements: list[tuple[Element, Element | None]], resource: Resource | None
) -> Job:
    """Build a job from its entries, each paired with its queue instance if it has one."""
    entry = placements[0][0]
    name = printable(_text(entry, "full_job_name") or _text(entry, "JB_name"))
    user, state_letters = _text(entry, "JB_owner"), _text(entry, "state")
    restarts = int("R" in state_letters)  # qstat shows only whether there were any
    if "q" in state_letters or not (start := _text(entry, "JAT_start_time")):
        return Job(id=job_id, name=name, user=user, state="pending", restarts=restarts)
    started = datetime.fromisoformat(start).replace(tzinfo=UTC).timestamp()
    requests = _values_by_name(entry, "hard_request")
    limits = [requests.get("h_rt", ""), requests.get("s_rt", "")]
    slots: dict[str, int] = {}
    hosts_with_resource = set()
    for part, queue in placements:
        if queue is not None:
            slots[_host(queue)] = slots.get(_host(queue), 0) + int(_text(part, "slots"))
            values = _values_by_name(queue, "resource")
            limits += [values.get("h_rt", ""), values.get("s_rt", "")]
            if resource and resource.name in values:
                hosts_with_resource.add(_host(queue))
    amount = _amount(requests.get(resource.name, str(resource.default))) if resource else None
    gpus: dict[str, int | None] = dict.fromkeys(slots)
    # A JOB consumable is taken from the master host alone, which this listing does not name.
    # The GPUs of a job on several hosts therefore stay unknown.
    host_is_unknown = resource and amount and resource.per == "JOB" and len(slots) > 1
    if resource and amount is not None and not host_is_unknown:
        for host, count in slots.items():
            if amount or host in hosts_with_resource:
                gpus[host] = math.ceil(amount * (count if resource.per == "YES" else 1))
    limit = min(filter(None, map(_seconds, limits)), default=None)
    return Job(
        id=job_id,
        aliases=[] if "." in job_id else [f"{job_id}.1"],  # the name of its spool folder
        name=name,
        user=user,
        state="suspended" if set(state_letters) & set("sSTN") else "running",
        started=started,
        ends_by=started + limit if limit else None,
        gpus=gpus,
        shares_gpus=bool(amount and amount % 1),
        restarts=restarts,
    )


def _values_by_name(element: Element, tag: str) -> dict[str | None, str]:
    return {child.get("name"): child.text or "" for child in element.iterfind(tag)}


def _amount(text: str) -> float | None:
    """Parse a requested amount. An RSMAP request may add the devices it wants: `2(A100)`."""
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?)([(\[].*)?", text.strip())
    return float(found[1]) if found else None


def _seconds(text: str) -> int | None:
    """Parse a time limit in seconds or as [[days:]hours:]minutes:seconds.

    Returns None for `infinity`, and for ten years or more.
    """
    if not re.fullmatch(r"[0-9:]{1,20}(\.[0-9]*)?", text):
        return None
    parts = reversed(text.partition(".")[0].split(":"))
    total = sum(
        int(part or 0) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False)
    )
    return total if total < 10 * 365 * 86400 else None


def read_submissions(text: str) -> dict[str, Submission]:
    """Parse the output of `qstat -xml -j`, by job number. Raises `SchedulerError`."""
    with parsing("qstat -j"):
        # The answer about unknown jobs is not always well-formed XML.
        if re.search(r"^<unknown_jobs", text[:500], re.MULTILINE):
            return {}
        # While a rescheduled job waits for its last attempt to be cleaned up, one tag has a space.
        text = re.sub(r"<(/?)job ids>", r"<\1job_ids>", text)
        entries = _document(text, "detailed_job_info").iterfind("djob_info/element")
        return {_text(entry, "JB_job_number"): _submission(entry) for entry in entries}


def _submission(entry: Element) -> Submission:
    home = _variables(entry, "JB_env_list").get("__SGE_PREFIX__O_HOME", "")
    merged = _text(entry, "JB_merge_stderr") == "true"
    streams = {"o": "stdout"} if merged else {"o": "stdout", "e": "stderr"}
    paths = {
        letter: {
            short_host(_text(item, "PN_host")): _text(item, "PN_path")
            for item in entry.iterfind(f"JB_{stream}_path_list/*")
        }
        for letter, stream in streams.items()
    }
    kind = _text(entry, "JB_type")
    return Submission(
        _text(entry, "JB_owner"),
        home,
        _text(entry, "JB_cwd") or home,
        paths,
        rerunnable={"1": True, "2": False}.get(_text(entry, "JB_restart")),
        interactive=kind.isdecimal() and bool(int(kind) & _INTERACTIVE_TYPES),
        context=_variables(entry, "JB_context"),
    )


def _variables(entry: Element, tag: str) -> dict[str, str]:
    items = entry.iterfind(f"{tag}/*")
    return {_text(item, "VA_variable"): _text(item, "VA_value") for item in items}


def log_paths(job: Job, submission: Submission) -> list[tuple[str, str]]:
    """Return two candidate paths for each of the job's output streams.

    The first is the log if the submitted path is a file, and the second if it is a folder.
    """
    number, _, task = job.id.partition(".")
    host = next(iter(job.gpus), "")
    values = {"HOME": submission.home, "USER": job.user, "HOSTNAME": host}
    values |= {"JOB_ID": number, "JOB_NAME": job.name, "TASK_ID": task or "0"}
    found = []
    for letter, by_host in submission.paths.items():
        pattern = re.sub(r"^~(?=/|$)", "$HOME", by_host.get(host, by_host.get("", "")))
        path = re.sub(rf"\$({'|'.join(values)})", lambda name: values[name[1]], pattern)
        path = posixpath.join(submission.workdir, path)
        file_inside = posixpath.join(path, f"{job.name}.{letter}{job.id}")
        if path.startswith("/") and path != "/dev/null":
            found.append((file_inside if path.endswith("/") else path, file_inside))
    return found


def read_endings(text: str) -> dict[str, dict[str, str]]:
    """Parse `qacct -j`, and return the last record of each job or array task by id.

    Records of a rescheduling, and of the tasks within a parallel job, are skipped.
    """
    endings = {}
    for block in re.split(r"^=====+$", text, flags=re.MULTILINE):
        record = {key: value.strip() for key, value in re.findall(r"^(\w+) +(.*)", block, re.M)}
        if "exit_status" in record and _code(record, "failed") not in _RESCHEDULED:
            number, task = record.get("jobnumber", ""), record.get("taskid", "")
            if record.get("pe_taskid", "NONE") == "NONE":
                endings[f"{number}.{task}" if task.isdecimal() else number] = record
    return endings


def final_state(record: dict[str, str], *, deleted: bool) -> JobState:
    """Return how a job ended. `deleted` is true if qdel is known to have been used on it."""
    failure, status = _code(record, "failed"), _code(record, "exit_status")
    if failure in _OVER_A_LIMIT:
        return "time_limit"
    # The only trace of qdel in the record is the signal that killed the job's shell.
    if deleted or (failure == _FAILED_AFTER_JOB and status in _SIGKILL_OR_ITS_WARNING):
        return "cancelled"
    return "finished" if failure == status == "0" else "failed"


def _code(record: dict[str, str], key: str) -> str:
    """Return the number that starts a field such as `25 : rescheduling`."""
    return record.get(key, "").partition(" ")[0]
