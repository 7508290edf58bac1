"""Makes, checks and ends claims."""

import math
from collections.abc import Iterable, Iterator, Sequence

from bot.claims import messages
from bot.claims.breaches import new_breaches
from bot.claims.users import GpuUsers
from bot.config import Config
from bot.state.claim import Claim, Holder
from bot.state.cluster import Cluster
from bot.state.node import GpuState, Node
from bot.text.cards import Notice
from collectors.common.units import format_duration

Changes = list[Node | Notice]


class ClaimManager:
    """Changes the claims. Its methods return the changes, which the caller must store.

    The caller has checked that the person may make the change. It must not wait between that check
    and the change, or two people could get the same GPU.
    """

    def __init__(self, config: Config, cluster: Cluster, links: dict[str, str]) -> None:
        self._settings, self._cluster = config.claims, cluster
        self.users = GpuUsers(config, cluster, links)
        # By node with claims: the time before which none of them needs a reminder or expires.
        self._due_at = {name: 0.0 for name, node in cluster.nodes.items() if node.claims}
        self._next_due_at = 0.0

    def __iter__(self) -> Iterator[tuple[Node, Claim]]:
        nodes = filter(None, map(self._cluster.nodes.get, self._due_at))
        return ((node, claim) for node in nodes for claim in node.claims)

    def claim(
        self,
        node: Node,
        gpus: Sequence[GpuState],
        holder: Holder,
        length_s: float,
        note: str,
        now: float,
    ) -> tuple[Claim, Changes]:
        """Claim GPUs. Any that the holder has already claimed move to the new claim."""
        node.claims_made += 1
        uuids = [gpu.uuid for gpu in gpus]
        claim = Claim(node.claims_made, holder, uuids, now + length_s, length_s, node.sampled_for_s)
        for earlier in filter(None, map(node.claim_on, gpus)):
            claim.note = claim.note or earlier.note
            claim.reported_s |= earlier.reported_s
        claim.note = note or claim.note
        changes = self.release(node, gpus, "was renewed")
        node.claims.append(claim)
        self._schedule(node)
        return claim, changes

    def extend(self, node: Node, claim: Claim, until: float) -> Changes:
        """Move the claim's end to `until`."""
        changes: Changes = [node, *self._close_reminder(node, claim, "was extended")]
        claim.until, claim.since_s, claim.reminded = until, node.sampled_for_s, False
        self._schedule(node)
        return changes

    def release(self, node: Node, gpus: Sequence[GpuState], what: str = "was released") -> Changes:
        """Take these GPUs out of their claims. `what` goes in the reminder of one that ends."""
        changes: Changes = [node]
        released = {gpu.uuid for gpu in gpus}
        for claim in list(node.claims):
            if kept := [uuid for uuid in claim.uuids if uuid not in released]:
                claim.uuids = kept
            else:
                changes += self._close_reminder(node, claim, what)
                node.claims.remove(claim)
        return changes

    def tick(self, now: float, changed: Iterable[Node] = ()) -> Iterator[Node | Notice]:
        """Act on deadlines, and check the claims of the nodes that have had new events."""
        if now >= self._next_due_at:
            for name in [name for name, due_at in self._due_at.items() if now >= due_at]:
                del self._due_at[name]
                if node := self._cluster.nodes.get(name):
                    yield from self._with_node(node, self._check_deadlines(node, now))
                    self._schedule(node)
            self._next_due_at = min(self._due_at.values(), default=math.inf)
        for node in changed:
            if node.claims and node.sampled_s is not None:
                yield from self._with_node(node, self._check_use(node))

    def _check_deadlines(self, node: Node, now: float) -> Iterator[Notice]:
        for claim in list(node.claims):
            if now >= claim.until:
                yield from self._end(node, claim, "has expired")
            elif now >= self._next_deadline(claim):
                claim.reminded = True
                yield messages.reminder(node, claim, now)

    def _check_use(self, node: Node) -> Iterator[Notice]:
        limit_s = self._settings.unused_after
        for claim in list(node.claims):
            if not (gpus := node.gpus_of(claim)):
                yield from self._end(node, claim, "has ended, because its GPUs are gone")
                continue
            claim.uuids = [gpu.uuid for gpu in gpus]  # one may have been replaced or retired
            yield from new_breaches(self._cluster, self.users, node, claim)
            # Anyone's use counts, since a holder cannot use a GPU that someone else has taken.
            unused_s = min(node.sampled_for_s - claim.since_s, *map(node.free_for_s, gpus))
            if limit_s and unused_s >= limit_s:
                why = f"was released, after going unused for {format_duration(limit_s)}"
                yield from self._end(node, claim, why)

    def _end(self, node: Node, claim: Claim, what: str) -> Iterator[Notice]:
        node.claims.remove(claim)
        yield from self._close_reminder(node, claim, "is over")
        yield messages.ended(node, claim, what)

    @staticmethod
    def _close_reminder(node: Node, claim: Claim, what: str) -> list[Notice]:
        return [messages.reminder_is_over(node, claim, what)] if claim.reminded else []

    @staticmethod
    def _with_node(node: Node, notices: Iterator[Notice]) -> Changes:
        """Store the node with its notices. Otherwise a restart would send them again."""
        changes: Changes = [*notices]
        return [node, *changes] if changes else []

    def _next_deadline(self, claim: Claim) -> float:
        """Return the time of the claim's reminder, or of its end if it has had one."""
        if claim.reminded:
            return claim.until
        # A short claim would otherwise get its reminder as soon as it is made.
        return claim.until - min(self._settings.remind_before, claim.length_s / 4)

    def _schedule(self, node: Node) -> None:
        if node.claims:
            due_at = self._due_at[node.name] = min(map(self._next_deadline, node.claims))
            self._next_due_at = min(self._next_due_at, due_at)
