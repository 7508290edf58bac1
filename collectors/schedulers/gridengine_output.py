"""What qstat, qconf and qacct print."""

import math
import posixpath
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError, fromstring

from collectors.events import Job, JobState
from collectors.schedulers.commands import reading
from collectors.schedulers.names import short_host

# qstat copies these from users' variables as they are, and XML forbids them.
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_MOST_ID_CHARACTERS = 200
_RESCHEDULED = ("24", "25")
_OVER_A_LIMIT = ("37", "44")
_SIGKILL_OR_ITS_WARNING = ("137", "140")


class Resource(NamedTuple):
    """The consumable that counts GPUs."""

    name: str
    per: str  # YES for each slot, JOB or HOST
    default: float


@dataclass(frozen=True)
class Listing:
    jobs: list[Job]
    nodes: dict[str, str | None]
    being_deleted: set[str]


@dataclass(frozen=True)
class Submission:
    """What `qstat -j` knows, which is the same for all tasks of an array."""

    owner: str
    home: str
    workdir: str
    paths: dict[str, dict[str, str]]  # for `o` and perhaps `e`, by host; "" for any host


def _document(text: str, *roots: str) -> Element:
    start = max(text.find("<?xml"), 0)  # after whatever a login script printed
    try:
        root = fromstring(_NOT_XML.sub("\ufffd", text[start:]))
    except (ParseError, LookupError) as error:
        raise ValueError(str(error)) from error
    if root.tag not in roots:
        raise ValueError(" ".join([root.tag, *root.itertext()]))
    return root


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").replace("%lt;", "<")


def read_resource(text: str, name: str) -> Resource | None:
    """From `qconf -sc`. None if nothing of that name or shortcut is counted."""
    with reading("qconf"):
        for words in map(str.split, text.splitlines()):
            if len(words) >= 8 and name in words[:2] and words[5] in ("YES", "JOB", "HOST"):
                return Resource(words[0], words[5], _amount(words[6]) or 0)
    return None


def read_listing(text: str, resource: Resource | None) -> Listing:
    """From `qstat -xml -r -F`, run in UTC. A job is listed under each queue instance it uses."""
    with reading("qstat"):
        root = _document(text, "job_info")
        if root.find("queue_info") is None and root.find("job_info") is None:
            raise ValueError("it lists neither queues nor jobs")
        places: dict[str, list[tuple[Element, Element | None]]] = {}
        disabled: dict[str, bool] = {}
        for queue in root.iterfind("queue_info/Queue-List"):
            # `u`, for unreachable, is nobody's intention. A disabled queue still runs its jobs.
            off = "d" in _text(queue, "state").lower() and queue.find("job_list") is None
            disabled[_host(queue)] = disabled.get(_host(queue), True) and off
            for entry in queue.iterfind("job_list"):
                places.setdefault(_id(entry), []).append((entry, queue))
        for entry in root.iterfind("*/job_list"):
            places.setdefault(_id(entry), [(entry, None)])
        return Listing(
            jobs=[_job(job_id, each, resource) for job_id, each in places.items()],
            nodes={host: "disabled" if off else None for host, off in disabled.items()},
            being_deleted={
                key for key, each in places.items() if "d" in _text(each[0][0], "state")
            },
        )


def _host(queue: Element) -> str:
    return short_host(_text(queue, "name").rpartition("@")[2])


def _id(entry: Element) -> str:
    number, tasks = _text(entry, "JB_job_number"), _text(entry, "tasks")
    if not number.isdecimal():
        raise ValueError(f"not a job id: {number!r}")
    if len(tasks) > _MOST_ID_CHARACTERS:
        tasks = tasks[:_MOST_ID_CHARACTERS] + "..."
    return f"{number}.{tasks}" if tasks else number


def _job(
    job_id: str, places: list[tuple[Element, Element | None]], resource: Resource | None
) -> Job:
    entry = places[0][0]
    name = _text(entry, "full_job_name") or _text(entry, "JB_name")
    user, letters = _text(entry, "JB_owner"), _text(entry, "state")
    if "q" in letters or not (start := _text(entry, "JAT_start_time")):
        return Job(id=job_id, name=name, user=user, state="pending")
    started = datetime.fromisoformat(start).replace(tzinfo=UTC).timestamp()
    requests = {each.get("name"): each.text or "" for each in entry.iterfind("hard_request")}
    limits = [requests.get("h_rt", ""), requests.get("s_rt", "")]
    slots: dict[str, int] = {}
    offering = set()
    for part, queue in places:
        if queue is not None:
            slots[_host(queue)] = slots.get(_host(queue), 0) + int(_text(part, "slots"))
            values = {each.get("name"): each.text or "" for each in queue.iterfind("resource")}
            limits += [values.get("h_rt", ""), values.get("s_rt", "")]
            if resource and resource.name in values:
                offering.add(_host(queue))
    amount = _amount(requests.get(resource.name, str(resource.default))) if resource else None
    gpus: dict[str, int | None] = dict.fromkeys(slots)
    # A JOB consumable is taken from the master host alone, which this listing does not name.
    if (
        resource
        and amount is not None
        and not (amount and resource.per == "JOB" and len(slots) > 1)
    ):
        for host, count in slots.items():
            if amount or host in offering:
                gpus[host] = math.ceil(amount * (count if resource.per == "YES" else 1))
    limit = min(filter(None, map(_seconds, limits)), default=None)
    return Job(
        id=job_id,
        aliases=[] if "." in job_id else [f"{job_id}.1"],  # as its spool folder is named
        name=name,
        user=user,
        state="suspended" if set(letters) & set("sSTN") else "running",
        started=started,
        ends_by=started + limit if limit else None,
        gpus=gpus,
        shares_gpus=bool(amount and amount % 1),
    )


def _amount(text: str) -> float | None:
    """A number, which an RSMAP request may follow with the devices it wants."""
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?)([(\[].*)?", text.strip())
    return float(found[1]) if found else None


def _seconds(text: str) -> int | None:
    """Seconds, or [[days:]hours:]minutes:seconds. None for `infinity`, and for over ten years."""
    if not re.fullmatch(r"[0-9:]{1,20}(\.[0-9]*)?", text):
        return None
    parts = reversed(text.partition(".")[0].split(":"))
    total = sum(
        int(part or 0) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False)
    )
    return total if total < 10 * 365 * 86400 else None


def read_submissions(text: str) -> dict[str, Submission]:
    """From `qstat -xml -j`, by job number."""
    with reading("qstat -j"):
        if re.search(r"^<unknown_jobs", text[:500], re.MULTILINE):  # not always well formed
            return {}
        entries = _document(text, "detailed_job_info").iterfind("djob_info/element")
        return {_text(entry, "JB_job_number"): _submission(entry) for entry in entries}


def _submission(entry: Element) -> Submission:
    variables = {
        _text(each, "VA_variable"): _text(each, "VA_value")
        for each in entry.iterfind("JB_env_list/*")
    }
    home = variables.get("__SGE_PREFIX__O_HOME", "")
    merged = _text(entry, "JB_merge_stderr") == "true"
    streams = {"o": "stdout"} if merged else {"o": "stdout", "e": "stderr"}
    paths = {
        letter: {
            short_host(_text(each, "PN_host")): _text(each, "PN_path")
            for each in entry.iterfind(f"JB_{stream}_path_list/*")
        }
        for letter, stream in streams.items()
    }
    return Submission(_text(entry, "JB_owner"), home, _text(entry, "JB_cwd") or home, paths)


def log_paths(job: Job, submission: Submission) -> list[tuple[str, str]]:
    """For each stream, its path, and the file within it should that path be a folder."""
    number, _, task = job.id.partition(".")
    host = next(iter(job.gpus), "")
    values = {"HOME": submission.home, "USER": job.user, "HOSTNAME": host}
    values |= {"JOB_ID": number, "JOB_NAME": job.name, "TASK_ID": task or "0"}
    found = []
    for letter, by_host in submission.paths.items():
        pattern = re.sub(r"^~(?=/|$)", "$HOME", by_host.get(host, by_host.get("", "")))
        path = re.sub(rf"\$({'|'.join(values)})", lambda name: values[name[1]], pattern)
        path = posixpath.join(submission.workdir, path)
        within = posixpath.join(path, f"{job.name}.{letter}{job.id}")
        if path.startswith("/") and path != "/dev/null":
            found.append((within if path.endswith("/") else path, within))
    return found


def read_endings(text: str) -> dict[str, dict[str, str]]:
    """From `qacct -j`: the last record of each job or task that was not merely rescheduled."""
    endings = {}
    for block in re.split(r"^=====+$", text, flags=re.MULTILINE):
        record = {key: value.strip() for key, value in re.findall(r"^(\w+) +(.*)", block, re.M)}
        if "exit_status" in record and _code(record, "failed") not in _RESCHEDULED:
            number, task = record.get("jobnumber", ""), record.get("taskid", "")
            if record.get("pe_taskid", "NONE") == "NONE":
                endings[f"{number}.{task}" if task.isdecimal() else number] = record
    return endings


def final_state(record: dict[str, str], *, deleted: bool) -> JobState:
    failure, status = _code(record, "failed"), _code(record, "exit_status")
    if failure in _OVER_A_LIMIT:
        return "time_limit"
    # qdel leaves no mark but its signal, which killed the job's own shell.
    if deleted or (failure == "100" and status in _SIGKILL_OR_ITS_WARNING):
        return "cancelled"
    return "finished" if failure == status == "0" else "failed"


def _code(record: dict[str, str], key: str) -> str:
    return record.get(key, "").partition(" ")[0]
