"""The environment variables that make a CUDA program use the claimed GPUs."""

from collections.abc import Sequence

from bot.state.node import GpuState, Node

# CUDA numbers the fastest GPU first by default. With this setting it numbers as the driver does.
DEVICE_ORDER = "CUDA_DEVICE_ORDER=PCI_BUS_ID"


def visible_devices(node: Node, gpus: Sequence[GpuState]) -> str:
    """Return the value of `CUDA_VISIBLE_DEVICES` for these GPUs, given `DEVICE_ORDER`.

    It holds indexes, which every framework accepts. If the node has a broken GPU it holds UUIDs,
    because CUDA may leave that GPU out of its numbering.
    """
    if any(gpu.is_broken for gpu in node.gpus) and all(gpu.has_uuid for gpu in gpus):
        return ",".join(gpu.uuid for gpu in gpus)
    return ",".join(str(gpu.index) for gpu in gpus)
