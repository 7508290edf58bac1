"""The variable that tells where a restarted run's output begins in the logs that it appends to."""

import re
from collections.abc import Mapping

LOG_STARTS = "GPUWARD_RESTART_LOGS"


def format_log_starts(offsets: Mapping[int, int]) -> str:
    """Return the variable's value for these offsets, which are given by each log's inode."""
    return ",".join(f"{inode}:{offset}" for inode, offset in offsets.items())


def log_starts(environ: Mapping[str, str]) -> dict[int, int]:
    """Return the offsets by inode. There are none unless gpuward has restarted the run."""
    pairs = re.findall(r"\b([0-9]{1,20}):([0-9]{1,18})\b", environ.get(LOG_STARTS, ""))
    return {int(inode): int(offset) for inode, offset in pairs}
