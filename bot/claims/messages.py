"""The wording of claims, and the notices about them."""

from collections.abc import Iterable

from bot.claims.users import GpuUser
from bot.clock import time_of_day
from bot.state.claim import Claim
from bot.state.node import GpuState, Node
from bot.text import phrases
from bot.text.cards import Button, Card, Notice
from collectors.common.units import format_duration

EXTEND, RELEASE = "extend_claim", "release_claim"  # the actions of its buttons

_MAX_NOTES = 10
_TOPIC = "claims"  # a notice with a topic waits for the end of its reader's quiet hours


def place(node: Node, gpus: Iterable[GpuState]) -> str:
    """Name GPUs of one node, as in "gpu1 GPU 0,1"."""
    indexes = ",".join(str(gpu.index) for gpu in gpus)
    return f"{node.name} GPU {indexes}" if indexes else node.name


def claim_note(node: Node, claim: Claim) -> str:
    """Describe a claim, as in "gpu1 GPU 0 is claimed by ana until Mon 17:00 UTC."."""
    where, until = place(node, node.gpus_of(claim)), time_of_day(claim.until)
    return f"{where} is claimed by {claim.holder.name} until {until}."


def claim_notes(nodes: Iterable[Node]) -> list[str]:
    """Return a sentence for each of the first few claims on these nodes, and count the rest."""
    claims = [(node, claim) for node in nodes for claim in node.claims]
    notes = [claim_note(node, claim) for node, claim in claims[:_MAX_NOTES]]
    if len(claims) > _MAX_NOTES:
        notes.append(f"`claims` lists {len(claims) - _MAX_NOTES:,} more.")
    return notes


def buttons(node: Node, claim: Claim) -> tuple[Button, Button]:
    """Return the claim's buttons. Extend names the new end, so a second click adds nothing."""
    value = f"{claim.number} {claim.until + claim.length_s} {node.name}"
    extend = Button(f"Extend by {format_duration(claim.length_s)}", EXTEND, value)
    return extend, Button("Release", RELEASE, value)


def reminder(node: Node, claim: Claim, now: float) -> Notice:
    """Warn the holder that the claim is about to expire."""
    title = f"{_whose(node, claim)} expires in {format_duration(claim.until - now)}"
    line = f"From {time_of_day(claim.until)} others can claim its GPUs. No run will be stopped."
    card = Card(title, lines=(line,), buttons=buttons(node, claim))
    return _to_holder(_reminder_key(node, claim), claim, card)


def reminder_is_over(node: Node, claim: Claim, what: str) -> Notice:
    """Edit the reminder, if it was posted, to say that the claim `what`."""
    card = Card(f"{_whose(node, claim)} {what}")
    return _to_holder(_reminder_key(node, claim), claim, card, if_posted=True)


def ended(node: Node, claim: Claim, what: str, gpus: Iterable[GpuState] | None = None) -> Notice:
    """Tell the holder that the claim, or its part on `gpus`, `what`, as in "has expired"."""
    where = place(node, node.gpus_of(claim) if gpus is None else gpus)
    card = Card(f"{claim.holder.name}'s claim on {where} {what}", lines=("No run was stopped.",))
    return _to_holder(f"claim-ended-{claim.number}-{claim.until}-{where}", claim, card)


def breach(key: str, claim: Claim, user: GpuUser, places: Iterable[str]) -> Notice:
    """Tell the channel that someone is using GPUs that another person has claimed."""
    holder = claim.holder
    who = phrases.whose(user.run) if user.run else f"A process of {user.account}"
    note = (("Note", claim.note),) if claim.note else ()
    card = Card(
        f"{who} is on {phrases.listed(places)}, which {holder.name} has claimed",
        "trouble",
        ("A claim is advice, so nothing was stopped. Please agree who uses these GPUs.",),
        facts=(("Claimed until", time_of_day(claim.until)), *note),
        mention=(user.account,) if holder.person else (user.account, *holder.accounts),
    )
    return Notice(key, card, members=(holder.person,) if holder.person else ())


def _whose(node: Node, claim: Claim) -> str:
    # The holder is named because the message goes to the channel if they are not in the chat.
    return f"{claim.holder.name}'s claim on {place(node, node.gpus_of(claim))}"


def _reminder_key(node: Node, claim: Claim) -> str:
    return f"claim-reminder-{claim.number}-{claim.until}-{node.name}"


def _to_holder(key: str, claim: Claim, card: Card, *, if_posted: bool = False) -> Notice:
    person = claim.holder.person
    account = None if person else claim.holder.account
    return Notice(key, card, "direct", to=account, person=person, if_posted=if_posted, topic=_TOPIC)
