"""`/gpus restart RUN` and its buttons.

Every press is authorised again, because the button may be old or may be in someone else's message.
"""

import uuid
from collections.abc import Iterator
from typing import NoReturn

from bot.alerts.alert import run_key
from bot.cancel import planning as cancel_planning
from bot.cancel.machine import REQUEST_LIFE_S
from bot.cancel.record import AuditEntry, Cancel, Mode
from bot.cancel.report import CALL_OFF
from bot.cancel.restart import planning
from bot.cancel.restart.machine import NO_CHECKPOINT, describe_checkpoint
from bot.commands.base import Caller, CommandContext, CommandError, may_act, not_allowed
from bot.commands.cancel import cancel_reply
from bot.commands.cancel_prompts import is_halted
from bot.commands.lookup import run_by_id
from bot.engine import Engine
from bot.rules.registry import RESTART_RULES
from bot.state.pod_endings import is_in_workload
from bot.state.run import Run
from bot.text import phrases
from bot.text.cards import Button, Card, Reply
from collectors.requests import Answer, PlanRestart, Request, Requeue, RequeueJob, RestartPlan

# The value of each is a run's id, which may be followed by a line with a node to avoid.
RESTART_NOW, SAVE_AND_RESTART = "restart_now", "save_and_restart"
# Slack needs the actions of one message's buttons to differ.
_RESTART_ELSEWHERE = "restart_elsewhere"
_MODES: dict[str, Mode] = {RESTART_NOW: "now", _RESTART_ELSEWHERE: "now", SAVE_AND_RESTART: "save"}
ACTIONS = frozenset(_MODES)


async def offer(bus: CommandContext, run: Run, caller: Caller) -> Reply:
    """Show what a restart would do. This stops nothing."""
    if under_way := _check(bus, run, caller):
        return cancel_reply(under_way)
    cluster = bus.engine.cluster
    starter, job = planning.starter(run), cancel_planning.job_ending(run, cluster)
    assert starter is not None, "`planning.refusal` has checked that"
    head = {"id": uuid.uuid4().hex, "run": starter.part, "expires": bus.clock() + REQUEST_LIFE_S}
    plan = (await _ask(bus, run, caller, starter.node, PlanRestart.model_validate(head))).plan
    requeue = None
    if job:
        about = {"job": job.id, "user": run.user, "run_age_s": bus.clock() - run.started}
        request = RequeueJob.model_validate(head | about | {"step": "check"})
        requeue = (await _ask(bus, run, caller, job.target.node, request)).requeue
    if plan is None or (plan.checkpoint is None and not planning.can_save(run, cluster)):
        _refuse(bus, run, caller, f"{run.title} cannot be restarted: {NO_CHECKPOINT}.")
    return Reply(_offer_card(bus.engine, run, plan, requeue))


def begin(bus: CommandContext, action: str, value: str, caller: Caller) -> Reply:
    """Handle a button of the offer: start the restart."""
    engine, mode = bus.engine, _MODES[action]
    run_id, *avoid = value.split("\n")
    run = run_by_id(engine.cluster, run_id)
    if under_way := _check(bus, run, caller):
        return cancel_reply(under_way)  # a second click
    if mode == "save" and not planning.can_save(run, engine.cluster):
        labels = planning.LABELS
        why = f"“{labels['save']}” would not work on {run.title}. Use “{labels['now']}”."
        _refuse(bus, run, caller, why)
    now = bus.clock()
    if warning := engine.cancels.active_on(run.id):
        bus.commit(engine.cancels.conclude(warning, "called_off", "a person took over", now))
    restart = planning.new_restart(run, engine.alerts)
    restart.avoid = avoid
    cancel, changes = engine.cancels.begin_restart(
        run,
        restart,
        mode,
        caller.name,
        now,
        by_owner=run.user in caller.accounts,
        asker=caller.reader,
    )
    bus.commit(changes)
    return cancel_reply(cancel)


def _check(bus: CommandContext, run: Run, caller: Caller) -> Cancel | None:
    """Refuse unless the caller can restart the run now. Returns any restart already under way."""
    engine = bus.engine
    if not may_act(engine, caller, run.user, run.id):
        _refuse(bus, run, caller, not_allowed(caller, run.title, run.user))
    if engine.config.alerts.shadow:
        _refuse(bus, run, caller, "gpuward is in shadow mode, and restarts nothing.")
    if not engine.config.cancel.allow_restart:
        _refuse(bus, run, caller, "Restarts are turned off here, by `cancel.allow_restart`.")
    if (cancel := engine.cancels.active_on(run.id)) and cancel.stage != "warning":
        if cancel.restart:
            return cancel
        _refuse(bus, run, caller, f"{run.title} is being cancelled. Call that off first.")
    if engine.cancels.successors.has_been_restarted(run):
        _refuse(bus, run, caller, f"{run.title} has already been restarted.")
    if why := planning.refusal(run, engine.cluster):
        _refuse(bus, run, caller, f"{run.title} cannot be restarted: {why}.")
    for node in cancel_planning.collector_nodes(run, engine.cluster):
        if node not in bus.collectors:
            _refuse(bus, run, caller, f"{node} is unreachable. Try again when it is back.")
    return None


async def _ask(
    bus: CommandContext, run: Run, caller: Caller, node: str, request: Request
) -> Answer:
    answer = await bus.ask(node, request)
    if answer.refusal:
        why = answer.refusal.removesuffix(".")
        _refuse(bus, run, caller, f"{run.title} cannot be restarted: {why}.")
    if answer.failure:
        _refuse(bus, run, caller, f"{node} could not answer ({answer.failure}). Try again.")
    return answer


def _refuse(bus: CommandContext, run: Run, caller: Caller, why: str) -> NoReturn:
    """Record the refusal in the audit log, and raise it."""
    bus.commit([AuditEntry(bus.clock(), caller.name, f"was refused: {why}", run.title, run.user)])
    raise CommandError(f"{why} Nothing was changed.")


def _offer_card(engine: Engine, run: Run, plan: RestartPlan, requeue: Requeue | None) -> Card:
    saved = plan.checkpoint
    source = describe_checkpoint(saved) if saved else "the checkpoint that it saves now"
    facts = {
        "Owner": phrases.owner(run),
        "Where": phrases.place(run),
        "Step": phrases.step(run),
        "Would resume from": source,
        "Work lost": _lost(run, plan, engine.now),
        "Folder": plan.folder,
        "Output": plan.log,
    }
    return Card(
        f"Restart {run.title}?",
        lines=tuple(_advice(engine, run, plan, requeue)),
        facts=tuple((name, value) for name, value in facts.items() if value),
        excerpt=requeue.command if requeue else plan.command or "",
        buttons=tuple(_buttons(engine, run, plan, requeue)),
    )


def _lost(run: Run, plan: RestartPlan, now: float) -> str | None:
    """The work since the checkpoint that the run would resume from."""
    if plan.checkpoint is None:
        return None
    save = next((each for each in run.training.saves if each.path == plan.checkpoint.path), None)
    return phrases.unsaved(run, now, save) if save else "everything since that checkpoint"


def _advice(engine: Engine, run: Run, plan: RestartPlan, requeue: Requeue | None) -> Iterator[str]:
    if error := planning.lasting_error(run):
        yield f"Unless you have fixed that, it will fail again: {error}."
    if run.ended_at is None and is_halted(engine, run) and planning.can_save(run, engine.cluster):
        yield "It is not running, so it probably cannot save."
    yield from plan.notes
    for path in plan.unfinished:
        yield f"{path} is incomplete, and would be put aside. Nothing is deleted."
    if requeue and is_in_workload(run):
        yield f"{run.job} would be suspended and resumed, and its command run again from the top."
        yield from requeue.notes
    elif requeue:
        yield f"Job {run.job} keeps its id, and its script runs again from the top."
        yield from requeue.notes
    elif run.ended_at is not None:
        restart = planning.new_restart(run, engine.alerts)
        restart.ended_at, node = run.ended_at, engine.cluster.nodes[run.nodes[0]]
        if obstacle := planning.gpu_obstacle(restart, node, engine.cluster, engine.now):
            yield f"It would wait for its GPUs, because {obstacle}."
    yield "The command below would be run. Nothing stops or starts until you choose."


def _buttons(
    engine: Engine, run: Run, plan: RestartPlan, requeue: Requeue | None
) -> Iterator[Button]:
    if plan.checkpoint:
        yield Button(planning.LABELS["now"], RESTART_NOW, run.id, "danger")
    if planning.can_save(run, engine.cluster):
        yield Button(planning.LABELS["save"], SAVE_AND_RESTART, run.id)
    if plan.checkpoint and requeue and (node := _suspect_node(engine, run)) in requeue.avoidable:
        yield Button(f"Restart, avoiding {node}", _RESTART_ELSEWHERE, f"{run.id}\n{node}")
    if (warning := engine.cancels.active_on(run.id)) and warning.restart:
        yield Button("Call it off", CALL_OFF, warning.id)


def _suspect_node(engine: Engine, run: Run) -> str | None:
    """The node with a faulty GPU, else that of the stuck rank, else the run's only node."""
    if faulty := planning.faulty_nodes(run, engine.cluster):
        return faulty[0]
    alerts = (engine.alerts.get(rule, run_key(run.id)) for rule in RESTART_RULES)
    stuck = {alert.diagnosis.rank for alert in alerts if alert and alert.diagnosis} - {None}
    for part in run.parts:
        if any(rank.number in stuck for rank in part.ranks):
            return part.node
    return run.hosts[0] if len(run.hosts) == 1 else None
