"""Finds the dumps of PyTorch's Flight Recorder. They are pickles, so they are never opened."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from collectors.host.files import as_seen_by, printable
from collectors.host.masking import mask
from collectors.host.processes import live_stat
from collectors.runs.local import LocalRun

_PREFIX_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
_OLD_DEFAULT_PREFIX = "/tmp/nccl_trace_rank_"


def find_dumps(run: LocalRun, ranks: Collection[int]) -> str | None:
    """Return a pattern for the dumps, if one of these ranks' was written since the run began.

    Call this in the run's lane, so that it looks with the owner's rights.
    """
    live = next((each for each in (*run.ranks, run.root) if live_stat(each.id)), None)
    for prefix in _prefixes(run.main.environ):
        folder, slash, stem = prefix.rpartition("/")
        if live:
            found = as_seen_by(live.pid, folder or slash or ".")
        else:  # the working folder of a run that has ended is not known
            found = Path(folder or slash) if prefix.startswith("/") else None
        for rank in ranks:
            with suppress(OSError):
                if found and (found / f"{stem}{rank}").stat().st_mtime >= run.started:
                    return mask(printable(found / f"{stem}*"))
    return None


def _prefixes(environ: dict[str, str]) -> list[str]:
    """Where PyTorch may write. It appends the rank's number to the prefix."""
    if chosen := next(filter(None, map(environ.get, _PREFIX_VARIABLES)), None):
        return [chosen]
    cache = environ.get("XDG_CACHE_HOME") or f"{environ.get('HOME', '/tmp')}/.cache"
    return [f"{cache}/torch/comm_lib_trace_rank_", _OLD_DEFAULT_PREFIX]
