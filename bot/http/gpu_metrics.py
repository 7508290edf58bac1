"""The per-GPU series of `/metrics`. They name nodes and GPUs, but no user or run."""

import asyncio
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from prometheus_client.utils import floatToGoString

from bot.engine import Engine
from bot.http.metric_text import header, quoted
from bot.state.node import GpuState, Node
from collectors.common.units import MIB

_NODES_AT_ONCE = 128


class _Reading(NamedTuple):
    name: str
    help_text: str
    read: Callable[[GpuState], float | None]
    scale: float = 1  # converts what is read to the unit in the name


_READINGS = (
    _Reading("utilization_ratio", "Share of time in which a kernel ran.", lambda g: g.util, 0.01),
    _Reading(
        "memory_utilization_ratio",
        "Share of time in which memory was read or written.",
        lambda g: g.mem_util,
        0.01,
    ),
    _Reading("memory_used_bytes", "Memory in use.", lambda g: g.mem_used_mib, MIB),
    _Reading("memory_total_bytes", "Memory in all.", lambda g: g.mem_total_mib, MIB),
    _Reading("power_watts", "Power drawn.", lambda g: g.power_w),
    _Reading("temperature_celsius", "Temperature.", lambda g: g.temperature_c),
)
_HELP_TEXTS = {"info": "Always 1.", "faulty": "1 while unfit for work."} | {
    reading.name: reading.help_text for reading in _READINGS
}


async def gpu_metrics(engine: Engine) -> list[bytes]:
    """Return the series in Prometheus's format, in pieces. What is unknown or stale is left out.

    Other work runs between the pieces. A GPU's series are all from one sample.
    """
    nodes = [node for node in engine.cluster.nodes.values() if node.is_current(engine.now)]
    families = [[header(f"gpuward_gpu_{name}", text)] for name, text in _HELP_TEXTS.items()]
    for start in range(0, len(nodes), _NODES_AT_ONCE):
        pieces = _series(nodes[start : start + _NODES_AT_ONCE])
        for family, lines in zip(families, pieces, strict=True):
            family.append("".join(lines).encode())
        await asyncio.sleep(0)
    return [piece for family in families for piece in family]


def _series(nodes: list[Node]) -> Iterator[list[str]]:
    """Yield the lines about these nodes' GPUs, for each metric of `_HELP_TEXTS` in turn."""
    gpus, info = [], []
    for node in nodes:
        name = quoted(node.name)
        for gpu in node.gpus:
            first = f'gpu="{gpu.index}"'
            last = f"node={name},uuid={quoted(gpu.uuid if gpu.has_uuid else '')}"
            gpus.append((f"{{{first},{last}}}", gpu))
            info.append(f"gpuward_gpu_info{{{first},model={quoted(gpu.name)},{last}}} 1.0\n")
    yield info
    yield [f"gpuward_gpu_faulty{labels} {gpu.is_faulty:d}.0\n" for labels, gpu in gpus]
    for name, _, read, scale in _READINGS:
        yield [
            f"gpuward_gpu_{name}{labels} {_number(value * scale)}\n"
            for labels, gpu in gpus
            if not gpu.lost and (value := read(gpu)) is not None
        ]


@lru_cache(maxsize=4096)  # most readings take few distinct values
def _number(value: float) -> str:
    return str(floatToGoString(round(value, 4)))  # type: ignore[no-untyped-call]
