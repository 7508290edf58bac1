"""Telling people when the GPUs that they wait for are free."""

from collections.abc import Iterator

from bot.alerts.board import Board
from bot.cards import Card, Notice
from bot.state.availability import free_gpus
from bot.state.cluster import Cluster
from collectors.units import plural


def grant_wishes(board: Board, cluster: Cluster, now: float) -> Iterator[Notice | Board]:
    if not board.wishes:
        return
    free = {model: free_gpus(cluster, now, model) for model in {w.model for w in board.wishes}}
    for wish in list(board.wishes):
        node, gpus = max(free[wish.model].items(), key=lambda each: len(each[1]), default=("", []))
        if len(gpus) >= wish.count:
            indexes = ",".join(str(gpu.index) for gpu in gpus)
            title = f"{plural(len(gpus), 'GPU')} free on {node}: {indexes} ({gpus[0].name})"
            card = Card(title, "good", ("Nothing is reserved for you.",))
        elif now >= wish.until:
            card = Card(f"Gave up waiting for {plural(wish.count, 'free GPU')} on one node")
        else:
            continue
        board.wishes.remove(wish)
        yield Notice(f"wish-{wish.name}-{wish.until}", card, "direct", person=wish.person)
        yield board
