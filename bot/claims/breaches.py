"""Reports the people who use GPUs that someone else has claimed."""

from collections.abc import Iterator

from bot.claims import messages
from bot.claims.users import GpuUser, GpuUsers
from bot.state.claim import Claim, Holder
from bot.state.cluster import Cluster
from bot.state.node import Node
from bot.state.run import Run
from bot.text.cards import Notice
from collectors.common.units import HOUR

# An account is reported again only after it has stayed off the claim for this long, so a loop of
# short runs gives one message.
_FORGET_AFTER_S = HOUR


def new_breaches(cluster: Cluster, users: GpuUsers, node: Node, claim: Claim) -> Iterator[Notice]:
    """Yield a notice for each account on the claim's GPUs that has not been reported."""
    now_s, holder = node.sampled_for_s, claim.holder
    found = [(g, user) for g in node.gpus_of(claim) for user in users.others_on(node, g, holder)]
    for _, user in found:
        if user.account not in claim.reported_s:
            gpus = {gpu.uuid: gpu for gpu, each in found if each.account == user.account}
            places = [messages.place(node, gpus.values())]
            if user.run:
                places = list(_places_of(user.run, holder, cluster)) or places
            yield messages.breach(_key(node, claim, user), claim, user, places)
        claim.reported_s[user.account] = now_s
    recent = claim.reported_s.items()
    claim.reported_s = {account: at for account, at in recent if now_s - at < _FORGET_AFTER_S}


def _key(node: Node, claim: Claim, user: GpuUser) -> str:
    """Return the notice's key. One run on several claims of one holder gives one message."""
    if user.run:
        who = claim.holder.account or claim.holder.name
        return f"claim-breach-{who}-{user.run.id}-{user.run.started}"
    return f"claim-breach-{claim.number}-{node.name}-{user.account}-{node.heard_at}"


def _places_of(run: Run, holder: Holder, cluster: Cluster) -> Iterator[str]:
    """Yield, node by node, the GPUs that the run is on and `holder` has claimed."""
    for node in (cluster.nodes[name] for name in run.nodes):
        claimed = (g for g in node.gpus if (c := node.claim_on(g)) and c.holder.is_same_as(holder))
        if gpus := [gpu for gpu in claimed if any(each.run == run.id for each in gpu.workers)]:
            yield messages.place(node, gpus)
