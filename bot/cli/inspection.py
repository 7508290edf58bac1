"""`gpuward inspect`: shows what a collector would read from a log, a folder or a process."""

import asyncio
import json
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from bot.cli.errors import UsageError, plain_errors
from bot.config import load_config
from bot.terminal.text import as_text
from bot.text.cards import Card
from collectors.checkpoints import names
from collectors.checkpoints.final_metrics import read_final_metrics
from collectors.checkpoints.scan import Checkpoint, CheckpointScanner
from collectors.common.units import MIB, format_mib
from collectors.config import CollectorSettings
from collectors.events import Gpu, GpuProcess
from collectors.host.files import open_regular, printable
from collectors.host.lanes import in_thread
from collectors.host.processes import descendants, read_process
from collectors.logs.follow import read_file
from collectors.logs.lines import decoder_for
from collectors.logs.reading import Reading
from collectors.run_files.locate import ProcessSource
from collectors.run_files.locations import log_at
from collectors.run_files.walk import event_files, logs_in
from collectors.run_files.watcher import RunWatcher
from collectors.runs import commands
from collectors.runs.tracker import RunTracker

Json = dict[str, Any]

_MAX_LOGS = 8  # read in one folder
_HEAD_BYTES = 4096  # read to decide whether a file is text
_MAX_LIST_ITEMS = 10


def show(target: str, config_file: Path | None, *, as_json: bool) -> None:
    """Print what is known of `target`: a log, a checkpoint file, an output folder or a pid."""
    path = Path(target).expanduser()
    with plain_errors():
        settings = load_config(config_file).collector
        try:
            if path.is_dir():
                found = _describe_folder(path.absolute(), settings.log_patterns)
            elif target.isdecimal() and not path.exists():
                found = asyncio.run(_describe_process(int(target), settings))
            elif names.extension(path.name):
                found = _describe_checkpoint_file(path.absolute())
            else:
                found = _describe_reading(read_file(path, settings.log_patterns))
            shown = json.dumps(found, indent=2) if as_json else as_text(_card(target, path, found))
        except OSError as error:
            raise UsageError(
                f"{target}: {error.strerror}. Name a log file, an output folder or a pid."
            ) from None
    print(shown)


def _describe_reading(reading: Reading) -> Json:
    whole_run = not reading.within_epoch
    earlier_error = reading.recovery.error if reading.recovery and not reading.error else None
    return {
        "step": reading.step if whole_run else None,
        "total_steps": reading.total_steps if whole_run else None,
        "epoch": _json_number(reading.epoch),
        "loss": _json_number(reading.loss),
        "epoch_seconds": [_json_number(seconds) for _, seconds in reading.epoch_times] or None,
        "error": reading.error.kind if reading.error else None,
        "error_text": reading.error.text if reading.error else None,
        # Steps after a traceback may mean that the run recovered, or may be buffered output that
        # was flushed as it died. The file alone does not show which.
        "error_before_last_steps": earlier_error.text if earlier_error else None,
        "step_in_epoch": None if whole_run else reading.step,
        "total_epochs": reading.total_epochs,
        "finished": reading.finished,
        "metrics": {name: _json_number(value) for name, value in reading.metrics.items()},
    }


def _describe_folder(folder: Path, patterns: Sequence[str]) -> Json:
    """Describe the folder's checkpoints, and the first of its logs that shows progress."""
    checkpoints = CheckpointScanner().scan([folder])
    nested_paths = [*event_files([folder]), *folder.glob("wandb/latest-run/files/output.log")]
    nested_logs = [log for path in nested_paths for log in log_at(path)]
    nested_logs.sort(key=lambda log: -log.written)
    logs = [*logs_in(folder), *nested_logs][:_MAX_LOGS]
    readings = []
    for log in logs:
        with suppress(OSError):  # one unreadable log must not hide the rest of the folder
            readings.append(read_file(log.path, patterns))
    with_progress = (reading for reading in readings if reading.shows_progress)
    found = _describe_reading(next(with_progress, Reading())) | _describe_checkpoints(checkpoints)
    saved = [save for save in checkpoints if save.complete and save.step is not None]
    if found["step"] is None and saved:
        found |= {"step": saved[-1].step, "total_steps": saved[-1].total_steps}
    if (final := read_final_metrics([folder], 0)) is not None:
        found["metrics"] = {name: _json_number(value) for name, value in final.items()}
    return found | {"logs": [printable(log.name) for log in logs]}


def _describe_checkpoint_file(file: Path) -> Json:
    open_regular(file).close()  # raises OSError if the file is missing or unreadable
    if file.is_symlink():  # such as Composer's `latest-rank0.pt`
        file = file.resolve()
    saves = CheckpointScanner().scan([file.parent], only=lambda path: path in (file, file.parent))
    return _describe_reading(Reading()) | _describe_checkpoints(saves)


async def _describe_process(pid: int, settings: CollectorSettings) -> Json:
    """Describe the run that a process belongs to, reading its files with its owner's rights."""
    if (process := read_process(pid)) is None:
        raise UsageError(f"There is no file, folder or running process {pid}.")
    ranks = [pid]
    if commands.is_launcher(process):
        children = filter(None, (read_process(child.id.pid) for child in descendants(pid)))
        rank_pids = [child.pid for child in children if commands.rank_number(child) is not None]
        ranks = rank_pids or ranks
    # The tracker finds runs among a GPU's processes, so the ranks are put on a made-up GPU.
    as_if_on_gpu = Gpu(index=0, processes=[GpuProcess(pid=rank_pid) for rank_pid in ranks])
    tracker = RunTracker(settings.node, in_jobs=settings.scheduler != "none")
    run = next(iter(tracker.update([as_if_on_gpu], time.time()).runs.values()), None)
    if run is None:
        raise UsageError(f"Process {pid} cannot be a training run. Name a rank or a launcher.")
    if not run.owner.can_impersonate:
        raise UsageError(f"Process {pid} is {run.user}'s. Inspect it as {run.user}, or as root.")
    watcher = RunWatcher(settings.node, settings.log_patterns)
    for _ in range(2):  # some output folders are recognised only on the second poll
        await in_thread(lambda: watcher.poll(ProcessSource(run), time.time()), run.owner)
    return {
        "name": run.name,
        "user": run.user,
        "job": run.job.job if run.job else None,
        "command": run.command,
        "ranks": [rank.pid for rank in run.ranks],
        "interactive": run.interactive,
        "on_sigterm": run.on_sigterm,
        **_describe_reading(watcher.reading),
        "logs": list(watcher.view.logs.values()),
        "output_dirs": [printable(folder) for folder in watcher.view.output_dirs],
        "blind_spots": list(watcher.view.blind_spots),
        **_describe_checkpoints(watcher.checkpoints),
    }


def _describe_checkpoints(checkpoints: Sequence[Checkpoint]) -> Json:
    listed = [
        {
            "path": printable(checkpoint.path),
            "step": checkpoint.step,
            "size_bytes": checkpoint.size_bytes,
            "layout": checkpoint.layout,
            "complete": checkpoint.complete,
            "state": _checkpoint_state(checkpoint),
        }
        for checkpoint in checkpoints
    ]
    return {"checkpoints": listed}


def _checkpoint_state(checkpoint: Checkpoint) -> str:
    if checkpoint.complete:
        return "complete"
    return "abandoned" if checkpoint.abandoned else "growing"


def _json_number(value: float | None) -> float | str | None:
    """Return a whole number as an int, and NaN or infinity as text, since JSON has neither."""
    if value is None:
        return None
    if not math.isfinite(value):
        return str(value)
    return int(value) if value == int(value) else value


def _card(target: str, path: Path, found: Json) -> Card:
    """Lay out a description for the terminal. This removes some entries from `found`."""
    rows = [
        (
            checkpoint["state"],
            "-" if checkpoint["step"] is None else str(checkpoint["step"]),
            format_mib(checkpoint["size_bytes"] / MIB),
            checkpoint["path"],
        )
        for checkpoint in found.pop("checkpoints", [])
    ]
    lines = found.pop("blind_spots", [])
    facts = [
        (name.replace("_", " ").capitalize(), _format_value(value))
        for name, value in found.items()
        if value is not None and value is not False and value not in ([], {})
    ]
    if not facts and not rows:
        lines = [_explain_empty_result(path)]
    table = (("CHECKPOINT", "STEP", "SIZE", "PATH"), *rows) if rows else ()
    return Card(target, lines=tuple(lines), facts=tuple(facts), table=table)


def _explain_empty_result(path: Path) -> str:
    """Return the likely reason why nothing was read from this path, and what to try."""
    if path.is_dir():
        return "No log or checkpoint was found. Name a run's output folder, its log or its pid."
    if names.extension(path.name):
        return "This file is no checkpoint by itself. Name its folder to see the checkpoints there."
    with open_regular(path) as file:
        head = file.read(_HEAD_BYTES)
    if not head:
        return "It is empty. If a run is writing to it, start Python with `-u`."
    if "tfevents" in path.name:
        return "It holds no training scalars yet."
    if "\0" in decoder_for(head).decode(head).lstrip("\0"):
        return "It is not text. Name a log file, an output folder or a pid."
    return "No progress was recognised. If this is a log, add a pattern to collector.log_patterns."


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {item}" for name, item in value.items())
    if isinstance(value, list):
        last_items = ", ".join(map(str, value[-_MAX_LIST_ITEMS:]))
        return f"…, {last_items}" if len(value) > _MAX_LIST_ITEMS else last_items
    return "yes" if value is True else str(value)
