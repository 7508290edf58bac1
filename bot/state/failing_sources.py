"""Lists the sources that collectors keep failing to read, and judges how much that matters."""

import errno
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from bot.state.cluster import Cluster
from bot.state.node import Node
from collectors.common.units import plural

# The sources that are a collector's own polls. Only a fault in gpuward or its host makes them fail.
_POLLS = {
    "sampling": "The collector's sampling",
    "heartbeat": "The collector's heartbeat",
    "jobs": "The collector's poll of the scheduler",
}
_READINGS = {"gpus": "Reading the GPUs", "scheduler": "Reading the scheduler"}
_NODE_SOURCES = _POLLS | _READINGS
_NO_ANSWER = "no answer"
_ERROR_TYPE = re.compile(r"[A-Za-z]{0,40}(Error|Exception)")
_PUBLIC_TEXTS = frozenset({_NO_ANSWER, *map(os.strerror, errno.errorcode)})
_MAX_CAUSES = 3


@dataclass(frozen=True)
class FailingSource:
    """One thing that one node's collector keeps failing to read."""

    node: str
    source: str  # a key of `_NODE_SOURCES`, or `files` for a run's files
    cause: str  # from the collector, so it may name a user or a path
    run: str | None = None  # the run's address
    user: str | None = None

    @property
    def text(self) -> str:
        """A sentence for an admin, which names the node and the run."""
        task = _NODE_SOURCES.get(self.source, f"Reading the files of {self.run}")
        return f"{task} keeps failing on {self.node} ({self.cause.rstrip('.')})."


def failing_sources(cluster: Cluster, nodes: Iterable[Node]) -> Iterator[FailingSource]:
    """Yield the failing sources of these nodes, as of each node's latest heartbeat."""
    for node in nodes:
        causes = node.failing_sources
        # A collector whose sampling fails also reports that as a failure to read its GPUs and runs.
        if "sampling" in causes:
            yield FailingSource(node.name, "sampling", causes["sampling"])
            continue
        yield from (FailingSource(node.name, x, causes[x]) for x in _NODE_SOURCES if x in causes)
        for run in cluster.runs_on(node):
            for part in run.live_parts_on(node.name):
                cause = causes.get(f"run:{part.id}", _NO_ANSWER if part.unreadable else None)
                if cause is not None:
                    yield FailingSource(node.name, "files", cause, run.address, run.user)


def is_serious(failing: Sequence[FailingSource], live_runs: int) -> bool:
    """Whether the failures are the operator's to fix, rather than one user's.

    That is so if a collector's own poll fails, or if files fail for several users or for every run.
    Files that their owner may not read never count: any user can arrange that.
    """
    if any(each.source in _POLLS for each in failing):
        return True
    files = [x for x in failing if x.run and not x.cause.startswith("PermissionError")]
    users, runs = {each.user for each in files}, {each.run for each in files}
    return len(users) > 1 or 0 < live_runs <= len(runs)


def summary(failing: Sequence[FailingSource]) -> str:
    """Describe the failures without naming a user, run or node."""
    sentences = []
    for source, task in (*_NODE_SOURCES.items(), ("files", "Reading files")):
        if group := [each for each in failing if each.source == source]:
            if source == "files":
                where = f"for {plural(len({each.run for each in group}), 'run')}"
            else:
                where = f"on {plural(len(group), 'node')}"
            causes = sorted({_public_cause(each.cause) for each in group} - {""})[:_MAX_CAUSES]
            because = f" ({'; '.join(causes)})" if causes else ""
            sentences.append(f"{task} keeps failing {where}{because}.")
    return " ".join(sentences)


def _public_cause(cause: str) -> str:
    """Reduce a cause to what can name nobody: an error's type, or the system's text for it."""
    kind, _, text = cause.partition(": ")
    if (text or kind) in _PUBLIC_TEXTS:
        return text or kind
    return kind if _ERROR_TYPE.fullmatch(kind) else ""
