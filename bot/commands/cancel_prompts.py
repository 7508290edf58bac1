"""The confirmation prompts that `/cancel` shows before it stops anything."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Literal

from bot.alerts.alert import run_key
from bot.cancel import planning
from bot.cancel.record import Mode
from bot.cancel.report import CALL_OFF, OVERWRITE_WARNING
from bot.commands import workload_advice
from bot.commands.base import Caller, may_act
from bot.commands.overview import run_item
from bot.engine import Engine
from bot.rules.registry import rule_class
from bot.state.jobs import JobInfo
from bot.state.run import Run
from bot.text import phrases
from bot.text.cards import Button, Card, Item, joined
from collectors.common.units import format_duration, plural

OFFER_JOB = "offer_job"
END_JOB = "end_job"
# Appended to a button's value when its prompt promised to leave the run's job running.
ALONE = " alone"
# In a button's value, this precedes a fingerprint of the other runs that its prompt listed.
_WITH = " with-runs-"

_ON_SIGTERM = {
    "saves": "it saves a checkpoint",
    "saves_nothing": "it saves nothing",
    "dies": "it dies without saving",
    "unknown": "whether it saves is unknown",
}


def modes(engine: Engine, run: Run) -> list[Mode]:
    """The ways in which the run can be cancelled now, the recommended one first."""
    return planning.modes(run, engine.cluster, stuck=is_halted(engine, run))


def for_run(engine: Engine, run: Run) -> Card:
    """The prompt for one run: what would stop, what is unsaved, and a button for each mode."""
    offered, siblings = modes(engine, run), planning.siblings(run, engine.cluster)
    stops = []
    if ranks := sum(len(part.ranks) for part in run.live_parts):
        stops.append(f"{plural(ranks, 'rank')}, with any launcher and child processes")
    if planning.job_ending(run, engine.cluster):
        stops.append(f"job {run.job}")
    dependants = planning.dependants(run, engine.cluster)
    stops += [f"probably {other.title} too" for other in dependants]
    on_sigterm = _ON_SIGTERM[run.on_sigterm]
    if run.on_sigterm == "saves" and is_halted(engine, run):
        on_sigterm = "nothing, unless it recovers"
    facts = (
        *phrases.summary(run, engine.now),
        ("Would stop", "; ".join(stops) or "its processes"),
        ("On SIGTERM", on_sigterm),
    )
    value = run.id + _fingerprint(dependants)
    if siblings:
        value += ALONE
    styles: dict[Mode, Literal["primary", "danger"]] = dict.fromkeys(offered[:1], "primary")
    styles["now"] = "danger"
    buttons = [Button(planning.LABELS[mode], mode, value, styles.get(mode)) for mode in offered]
    if warning := engine.cancels.active_on(run.id):
        buttons.insert(0, Button("Keep it running", CALL_OFF, warning.id))
    advice = list(_advice(engine, run, offered))
    if siblings:
        others = phrases.listed(f"{each.display_name} ({each.address})" for each in siblings)
        advice.insert(0, f"Job {run.job} is left running, since it also holds {others}.")
        buttons += [Button("End the whole job…", OFFER_JOB, run.job or "")]
    return Card(f"Cancel {run.title}?", lines=tuple(advice), facts=facts, buttons=tuple(buttons))


def run_id_of(value: str) -> str:
    """The id of the run in the value of a `for_run` button."""
    return value.removesuffix(ALONE).partition(_WITH)[0]


def lists_dependants(engine: Engine, run: Run, value: str) -> bool:
    """Whether the prompt that held this button listed the runs that would now stop with `run`."""
    dependants = planning.dependants(run, engine.cluster)
    return not dependants or value.removesuffix(ALONE).endswith(_fingerprint(dependants))


def _fingerprint(runs: Sequence[Run]) -> str:
    ids = " ".join(sorted(run.id for run in runs))
    return _WITH + hashlib.sha256(ids.encode()).hexdigest()[:12] if runs else ""


def for_job(engine: Engine, job: JobInfo) -> Card:
    """The prompt for a whole job. Its button holds a fingerprint of what was shown."""
    runs = engine.cluster.in_job(job.user, job.id)
    lines = [
        f"{run.address}: {run.display_name} at step {phrases.step(run) or 'unknown'}; "
        f"unsaved: {phrases.unsaved(run, engine.now)}."
        for run in runs
    ]
    if runs:
        lines.insert(0, f"This stops {plural(len(runs), 'training')} without a save:")
        lines.append("To save one, or stop it alone, name it as shown.")
    facts = {"Owner": job.user, "State": job.state, "Where": phrases.listed(job.gpus)}
    return Card(
        f"Cancel {job_title(job)}?",
        lines=(*lines, *workload_advice.for_job(job), "Nothing stops until you choose."),
        facts=tuple((name, value) for name, value in facts.items() if value),
        buttons=(Button(planning.LABELS["now"], END_JOB, job_fingerprint(engine, job), "danger"),),
    )


def job_title(job: JobInfo) -> str:
    return f"job {job.id}" + (f" ({job.name})" if job.name else "")


def job_fingerprint(engine: Engine, job: JobInfo) -> str:
    """The job's id, its start, and its newest run's start. A requeue or a new run changes it."""
    runs = engine.cluster.in_job(job.user, job.id)
    started = 0 if job.state == "pending" else job.started or 0
    return f"{job.id} {started:.0f} {max((run.started for run in runs), default=0):.0f}"


def lists_trainings(button: Button) -> bool:
    """Whether the button's prompt lists runs that would stop although they were not named."""
    if button.action == END_JOB:
        return not button.value.endswith(" 0")
    return _WITH in button.value


def cancellable(engine: Engine, caller: Caller) -> Card:
    """The reply to a bare `/cancel`: the runs and pending jobs that the caller may cancel."""
    cluster = engine.cluster
    live = (run for run in cluster.runs.values() if run.ended_at is None)
    runs = [run for run in live if may_act(engine, caller, run.user, run.id)]
    waiting = {
        j.id: j for queue in cluster.queues for j in queue.jobs.values() if j.state == "pending"
    }
    jobs = [job for job in waiting.values() if may_act(engine, caller, job.user, None)]
    if not runs and not jobs:
        return Card("There is no run that you may cancel")
    rows = [
        (r.label, r.display_name, phrases.owner(r), phrases.place(r), phrases.step(r) or "-")
        for r in runs
    ]
    rows += [(job.id, job.name, job.user, "pending", "-") for job in jobs]
    items = [run_item(engine, run) for run in runs]
    items += (
        Item(job_title(job), joined(job.user, "pending"), (Button("Cancel…", OFFER_JOB, job.id),))
        for job in jobs
    )
    table = (("RUN", "NAME", "USER", "WHERE", "STEP"), *rows)
    title = "Which run? Give the command again with one of these"
    return Card(title, table=table, items=tuple(items))


def _advice(engine: Engine, run: Run, offered: list[Mode]) -> Iterator[str]:
    if is_halted(engine, run) or run.suspended:
        yield "It is not running, so it probably cannot save."
    for other in planning.dependants(run, engine.cluster):
        yield (
            f"It started {other.title}, which is not signalled but would probably stop too: "
            "it depends on this run for its output or its container. Unsaved there: "
            f"{phrases.unsaved(other, engine.now)}."
        )
    yield from workload_advice.for_saves(run)
    if (job := engine.cluster.job_of(run)) and planning.job_ending(run, engine.cluster):
        yield from workload_advice.for_job(job)
    if planning.overwritten_checkpoint(run):
        yield OVERWRITE_WARNING
    if unwatched := planning.unwatched_nodes(run, engine.cluster):
        yield (
            f"Its job also holds {phrases.listed(unwatched)}, which gpuward cannot see. Whatever "
            "runs there stops too, and cannot be asked to save."
        )
    expects_a_save = "next_checkpoint" in offered and not is_halted(engine, run)
    if expects_a_save and (due := planning.next_save_at(run)):
        yield f"Its next checkpoint is expected in about {format_duration(due - engine.now)}."
    elif expects_a_save:
        yield "It has not been seen to save yet, so its next checkpoint may be a long wait."
    if len(offered) > 1:
        yield f"Recommended: {planning.LABELS[offered[0]]}."
    yield "Nothing stops until you choose."


def is_halted(engine: Engine, run: Run) -> bool:
    """Whether an alert says that the run is not training."""
    return any(rule_class(name).means_halted for name in engine.alerts.firing_on(run_key(run.id)))
