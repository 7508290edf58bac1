"""What `/cancel` shows before it stops anything."""

from collections.abc import Iterator

from bot.alerts.alert import run_key
from bot.cancel import ways
from bot.cancel.record import Mode
from bot.cancel.report import CALL_OFF
from bot.cards import Button, Card
from bot.commands.base import Caller
from bot.engine import Engine
from bot.state import phrases
from bot.state.jobs import JobInfo
from bot.state.run import Run
from collectors.units import format_duration, plural

OFFER_JOB = "offer_job"
END_JOB = "end_job"
ALONE = " alone"  # ends the value of a button that was said to leave the job running

_ON_SIGTERM = {
    "saves": "it saves a checkpoint",
    "saves_nothing": "it saves nothing",
    "dies": "it dies without saving",
    "unknown": "whether it saves is unknown",
}


def modes(engine: Engine, run: Run) -> list[Mode]:
    return ways.modes(run, engine.cluster, stuck=_is_stuck(engine, run))


def for_run(engine: Engine, run: Run) -> Card:
    offered, siblings = modes(engine, run), ways.siblings(run, engine.cluster)
    ranks = sum(len(part.ranks) for part in run.live_parts)
    stops = [f"{plural(ranks, 'rank')}, with any launcher and child processes"] * bool(ranks)
    stops += [f"job {run.job}"] * bool(ways.job_ending(run, engine.cluster))
    facts = (
        *phrases.summary(run, engine.now),
        ("Would stop", "; ".join(stops) or "its processes"),
        ("On SIGTERM", _ON_SIGTERM[run.on_sigterm]),
    )
    buttons = [
        Button(
            ways.LABELS[mode],
            mode,
            run.id + ALONE * bool(siblings),
            "danger" if mode == "now" else "primary" if mode == offered[0] else None,
        )
        for mode in offered
    ]
    if warning := engine.cancels.active_on(run.id):
        buttons.insert(0, Button("Keep it running", CALL_OFF, warning.id))
    advice = list(_advice(engine, run, offered))
    if siblings:
        others = phrases.listed(f"{each.name} ({each.address})" for each in siblings)
        advice.insert(0, f"Job {run.job} is left running, since it also holds {others}.")
        buttons += [Button("End the whole job…", OFFER_JOB, run.job or "")]
    return Card(f"Cancel {run.title}?", lines=tuple(advice), facts=facts, buttons=tuple(buttons))


def for_job(engine: Engine, job: JobInfo) -> Card:
    """Its button names what was shown, so that it cannot end more than that."""
    runs = engine.cluster.in_job(job.user, job.id)
    lines = [
        f"{run.address}: {run.name} at step {phrases.step(run) or 'unknown'}; "
        f"unsaved: {phrases.unsaved(run, engine.now)}."
        for run in runs
    ]
    if runs:
        lines.insert(0, f"This stops {plural(len(runs), 'training')} without a save:")
        lines.append("To save one, or stop it alone, name it as shown.")
    facts = {"Owner": job.user, "State": job.state, "Where": phrases.listed(job.gpus)}
    return Card(
        f"Cancel {job_title(job)}?",
        lines=(*lines, "Nothing stops until you choose."),
        facts=tuple((name, value) for name, value in facts.items() if value),
        buttons=(Button(ways.LABELS["now"], END_JOB, job_fingerprint(engine, job), "danger"),),
    )


def job_title(job: JobInfo) -> str:
    return f"job {job.id}" + (f" ({job.name})" if job.name else "")


def job_fingerprint(engine: Engine, job: JobInfo) -> str:
    """It changes when the job starts, is requeued, or gains a training."""
    runs = engine.cluster.in_job(job.user, job.id)
    started = 0 if job.state == "pending" else job.started or 0
    return f"{job.id} {started:.0f} {max((run.started for run in runs), default=0):.0f}"


def lists_trainings(button: Button) -> bool:
    return button.action == END_JOB and not button.value.endswith(" 0")


def cancellable(engine: Engine, caller: Caller) -> Card:
    """Bare `/cancel`."""
    cluster = engine.cluster
    live = (run for run in cluster.runs.values() if run.ended_at is None)
    rows = [
        (run.label, run.name, phrases.owner(run), phrases.place(run), phrases.step(run) or "-")
        for run in live
        if caller.may_control(run.user)
    ]
    waiting = {
        j.id: j for queue in cluster.queues for j in queue.jobs.values() if j.state == "pending"
    }
    rows += [
        (j.id, j.name, j.user, "pending", "-")
        for j in waiting.values()
        if caller.may_control(j.user)
    ]
    if not rows:
        return Card("There is no run that you may cancel")
    table = (("RUN", "NAME", "USER", "WHERE", "STEP"), *rows)
    return Card("Which run? Give the command again with one of these", table=table)


def _advice(engine: Engine, run: Run, offered: list[Mode]) -> Iterator[str]:
    if _is_stuck(engine, run) or run.suspended:
        yield "It is not running, so it probably cannot save."
    if unwatched := ways.unwatched_nodes(run, engine.cluster):
        yield (
            f"Its job also holds {phrases.listed(unwatched)}, which gpuward cannot see. Whatever "
            "runs there stops too, and cannot be asked to save."
        )
    if "next_checkpoint" in offered and (due := ways.next_save_at(run)):
        yield f"Its next checkpoint is expected in about {format_duration(due - engine.now)}."
    elif "next_checkpoint" in offered:
        yield "It has not been seen to save yet, so its next checkpoint may be a long wait."
    if len(offered) > 1:
        yield f"Recommended: {ways.LABELS[offered[0]]}."
    yield "Nothing stops until you choose."


def _is_stuck(engine: Engine, run: Run) -> bool:
    return bool({"stall", "failed"} & set(engine.alerts.firing_on(run_key(run.id))))
