"""`/gpus claim`, `/gpus release`, `/gpus claims`, and a claim's buttons."""

import math
from collections.abc import Iterator, Sequence

from bot.cancel.record import AuditEntry
from bot.claims import messages
from bot.claims.choosing import choose
from bot.claims.devices import DEVICE_ORDER, visible_devices
from bot.claims.messages import EXTEND, RELEASE, place
from bot.clock import time_of_day
from bot.commands.base import STALE_BUTTON, Caller, CommandContext, CommandError
from bot.commands.claim_syntax import AnyGpus, NamedGpus, node_and_gpus, parse_claim
from bot.commands.overview import natural_sort_key
from bot.engine import Change, Engine
from bot.state.availability import free_gpus
from bot.state.claim import Claim, Holder
from bot.state.drains import why_closed
from bot.state.node import GpuState, Node
from bot.text import phrases
from bot.text.cards import Card, Item
from collectors.common.units import format_duration, plural

ACTIONS = frozenset({EXTEND, RELEASE})

_MAX_LISTED = 40

_Part = tuple[Node, Claim, list[GpuState]]  # some or all of a claim's GPUs


def claim(bus: CommandContext, words: Sequence[str], caller: Caller) -> Card:
    """Handle `claim`."""
    return make_claim(bus, words, caller)[0]


def make_claim(
    bus: CommandContext, words: Sequence[str], caller: Caller, near: str = ""
) -> tuple[Card, Node, Claim]:
    """Claim GPUs, by preference on the node `near`. Returns the reply, the node and the claim.

    This must not become a coroutine: nothing else may run between its checks and the claim.
    """
    engine, holder, now = bus.engine, _holder(caller), bus.clock()
    request, max_s = parse_claim(engine, words, near), engine.config.claims.max_duration
    if not 1 <= request.length_s <= max_s:
        raise CommandError(
            f"A claim can last from 1s to {format_duration(max_s)}, so nothing was claimed. "
            "You can extend it later."
        )
    wanted = request.wanted
    if isinstance(wanted, AnyGpus):
        wanted = _choose(engine, wanted, near)
    node, gpus = wanted.node, wanted.gpus
    if refusals := list(dict.fromkeys(_refusals(engine, node, gpus, holder))):
        raise CommandError(
            f"{' '.join(refusals)} Nothing was claimed. `/gpus free` lists the free GPUs."
        )
    verb = "Renewed your claim on" if all(map(node.claim_on, gpus)) else "Claimed"
    warnings = list(_warnings(engine, node, [g for g in gpus if not node.claim_on(g)], holder))
    made, changes = engine.claims.claim(node, gpus, holder, request.length_s, request.note, now)
    bus.commit(changes)
    return _claimed(engine, node, made, verb, warnings), node, made


def release(bus: CommandContext, words: Sequence[str], caller: Caller, near: str = "") -> Card:
    """Handle `release [NODE [GPUS]]`. An admin who names GPUs may release other people's."""
    engine, holder = bus.engine, _holder(caller)
    if [word.lower() for word in words] in ([], ["all"], ["mine"]):
        own = [(n, c, n.gpus_of(c)) for n, c in engine.claims if c.holder.is_same_as(holder)]
        if not own:
            raise CommandError(f"{caller.name} has no claim to release. `/gpus claims` lists them.")
        return _release(bus, own, caller)
    node, named = node_and_gpus(engine.cluster, words, near)
    claimed = [(c, [g for g in named or node.gpus if g.uuid in c.uuids]) for c in node.claims]
    parts = [(node, each, gpus) for each, gpus in claimed if gpus]
    if not parts:
        raise CommandError(f"Nobody has claimed {place(node, named)}. `/gpus claims` lists claims.")
    own = [part for part in parts if part[1].holder.is_same_as(holder)]
    return _release(bus, own if own and not (named and caller.admin) else parts, caller)


def claims(bus: CommandContext, words: Sequence[str], caller: Caller) -> Card:
    """Handle `claims`. The caller's own come first."""
    holder, now = _holder(caller), bus.clock()
    found = sorted(
        bus.engine.claims,
        key=lambda each: (not each[1].holder.is_same_as(holder), natural_sort_key(each[0].name)),
    )
    if not found:
        return Card("Nobody has claimed a GPU", lines=("`claim 2 8h` claims two for 8 hours.",))
    rows, items = [("WHERE", "HOLDER", "UNTIL", "LEFT", "NOTE")], []
    for node, each in found[:_MAX_LISTED]:
        where, name = place(node, node.gpus_of(each)), each.holder.name
        until, left = time_of_day(each.until), format_duration(each.until - now)
        rows.append((where, name, until, left, each.note))
        details = f"Until {until} ({left} left)" + (f": {each.note}" if each.note else "")
        buttons = messages.buttons(node, each) if each.holder.is_same_as(holder) else ()
        items.append(Item(f"{where}, claimed by {name}", details, buttons))
    more = len(found) - _MAX_LISTED
    lines = (f"The first {_MAX_LISTED}; there are {more:,} more.",) if more > 0 else ()
    title = f"{plural(len(found), 'claim')} on {plural(sum(len(c.uuids) for _, c in found), 'GPU')}"
    return Card(title, lines=lines, table=tuple(rows), items=tuple(items))


async def press(bus: CommandContext, action: str, value: str, caller: Caller) -> Card:
    """Handle the Extend and Release buttons."""
    engine = bus.engine
    try:
        number, end, name = value.split(" ", 2)
        until = float(end)
    except ValueError:
        raise CommandError(STALE_BUTTON) from None
    node = engine.cluster.nodes.get(name)
    found = next((c for c in node.claims if str(c.number) == number), None) if node else None
    if node is None or found is None or not math.isfinite(until):
        raise CommandError("That claim has ended or been replaced. `/gpus claims` lists claims.")
    if action == RELEASE:
        return _release(bus, [(node, found, node.gpus_of(found))], caller)
    if not found.holder.is_same_as(_holder(caller)):
        raise CommandError(f"That is not allowed: only {found.holder.name} can extend their claim.")
    until = min(until, bus.clock() + engine.config.claims.max_duration)
    if until > found.until:
        bus.commit(engine.claims.extend(node, found, until))
    return _claimed(engine, node, found, "Extended your claim on")


def _holder(caller: Caller) -> Holder:
    return Holder(caller.name, tuple(sorted(caller.accounts)), caller.person)


def _choose(engine: Engine, wanted: AnyGpus, near: str) -> NamedGpus:
    cluster, free_for_s = engine.cluster, engine.config.claims.free_after
    count, model = wanted.count, wanted.model
    nodes = [wanted.on] if wanted.on else [node for node in cluster.nodes.values() if node.gpus]
    free = free_gpus(cluster, engine.now, model)
    offered = {node.name: free[node.name] for node in nodes if node.name in free}
    if chosen := choose(cluster, offered, count, free_for_s, near):
        return NamedGpus(*chosen)
    if all(cluster.queues.of_node(node.name) for node in nodes):
        raise CommandError(
            "A scheduler allocates those GPUs, so nothing was claimed. Submit a job instead."
        )
    kind = "node without a scheduler" if any(cluster.queues) else "node"
    lack = f"{wanted.on.name} does not have" if wanted.on else f"No {kind} has"
    gpus = plural(count, f"free {model} GPU" if model else "free GPU")
    notify = f"/gpus notify {count} {model}".strip()
    raise CommandError(
        f"{lack} {gpus}, so nothing was claimed. `{notify}` tells you when a node does."
    )


def _refusals(engine: Engine, node: Node, gpus: list[GpuState], holder: Holder) -> Iterator[str]:
    """Yield each reason why `holder` cannot claim these GPUs. Their own claim can be renewed."""
    for gpu in gpus:
        if existing := node.claim_on(gpu):
            if not existing.holder.is_same_as(holder):
                yield messages.claim_note(node, existing)
        elif engine.cluster.queues.of_node(node.name):
            yield f"A scheduler allocates the GPUs of {node.name}, so submit a job instead."
        elif why := why_closed(engine.cluster, node):
            yield f"{node.name} takes no new work ({why})."
        elif gpu.is_faulty:
            yield f"{place(node, [gpu])} is faulty."
        elif user := next(engine.claims.users.others_on(node, gpu, holder), None):
            who = phrases.whose(user.run) if user.run else user.account
            yield f"{place(node, [gpu])} is in use by {who}."


def _warnings(engine: Engine, node: Node, gpus: list[GpuState], holder: Holder) -> Iterator[str]:
    """Yield what the holder should know about the GPUs that they are newly claiming."""
    free_for_s = engine.config.claims.free_after
    if not (node.is_current(engine.now) and all(gpu.occupants_known for gpu in gpus)):
        yield f"gpuward cannot see who is using the GPUs of {node.name} just now."
    elif used := [gpu for gpu in gpus if gpu.occupancy() != "free"]:
        if any(not _is_used_by(engine, gpu, holder) for gpu in used):
            yield f"Something that may not be yours is already using {place(node, used)}."
    elif recent := [gpu for gpu in gpus if node.free_for_s(gpu) < free_for_s]:
        yield f"A run has only just left {place(node, recent)}, and another may follow it."
    if any(gpu.slices for gpu in gpus):
        yield "To use a MIG slice, name it by the UUID that `nvidia-smi -L` shows."
    if gpus and holder.person and not holder.accounts:
        yield (
            "You are not linked to a Unix account, so a run by an account that is linked to nobody "
            "counts as yours. An admin can link you."
        )


def _is_used_by(engine: Engine, gpu: GpuState, holder: Holder) -> bool:
    runs = (engine.cluster.runs[each.run] for each in gpu.workers if each.run)
    return any(run.user in holder.accounts for run in runs)


def _claimed(
    engine: Engine, node: Node, made: Claim, verb: str, warnings: Sequence[str] = ()
) -> Card:
    gpus = node.gpus_of(made)
    lines = list(warnings)
    if 0 < (unused_s := engine.config.claims.unused_after) < made.until - engine.now:
        lines.append(f"It is released if it goes unused for {format_duration(unused_s)}.")
    facts = {
        "Holder": made.holder.name,
        "Model": phrases.listed(dict.fromkeys(gpu.name for gpu in gpus)),
        "Note": made.note,
        "Run with": f"{DEVICE_ORDER} CUDA_VISIBLE_DEVICES={visible_devices(node, gpus)}",
    }
    return Card(
        f"{verb} {place(node, gpus)} until {time_of_day(made.until)}",
        "good",
        tuple(lines),
        facts=tuple((name, value) for name, value in facts.items() if value),
        buttons=messages.buttons(node, made),
    )


def _release(bus: CommandContext, parts: list[_Part], caller: Caller) -> Card:
    """Release these GPUs. Releasing someone else's is audited, and they are told."""
    holder = _holder(caller)
    others = [part for part in parts if not part[1].holder.is_same_as(holder)]
    if others and not caller.admin:
        node, each, gpus = others[0]
        raise CommandError(
            f"That is not allowed: only {each.holder.name}, who has claimed {place(node, gpus)}, "
            "or an admin can release it."
        )
    changes: list[Change] = []
    lines = []
    for node, each, gpus in others:
        what = f"released {each.holder.name}'s claim on {place(node, gpus)}"
        changes += (
            messages.ended(node, each, f"was released by {caller.name}", gpus),
            AuditEntry(bus.clock(), caller.name, what, f"node {node.name}", each.holder.account),
        )
        lines.append(f"You have {what}. They will be told.")
    for node, _, gpus in parts:
        changes += bus.engine.claims.release(node, gpus)
    bus.commit(changes)
    places = phrases.listed(place(node, gpus) for node, _, gpus in parts)
    return Card(f"Released {places}", "good", tuple(lines))
