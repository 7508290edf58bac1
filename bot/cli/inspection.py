"""`gpuward inspect`: what the collector would make of a log, a folder or a process."""

import asyncio
import json
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bot.cards import Card
from bot.cli.errors import UsageError, plain_errors
from bot.config import load_config
from bot.terminal.text import as_text
from collectors.checkpoints import names
from collectors.checkpoints.final_metrics import read_final_metrics
from collectors.checkpoints.scan import Checkpoint, CheckpointScanner
from collectors.config import CollectorSettings
from collectors.events import Gpu, GpuProcess
from collectors.host.files import open_regular, printable
from collectors.host.lanes import in_thread
from collectors.host.processes import descendants, read_process
from collectors.logs.follow import read_file
from collectors.logs.lines import decoder_for
from collectors.logs.reading import Reading
from collectors.runs import commands
from collectors.runs.clues import log_at
from collectors.runs.locate import ProcessSubject
from collectors.runs.tracker import RunTracker
from collectors.runs.walk import event_files, logs_in
from collectors.runs.watcher import RunWatcher
from collectors.units import MIB, format_mib

Json = dict[str, Any]

_MOST_LOGS = 8
_HEAD_BYTES = 4096
_SHOWN_OF_A_LIST = 10


def show(target: str, config_file: Path | None, *, as_json: bool) -> None:
    path = Path(target).expanduser()
    with plain_errors():
        settings = load_config(config_file).collector
        try:
            if path.is_dir():
                found = _of_folder(path.absolute(), settings.log_patterns)
            elif target.isdecimal() and not path.exists():
                found = asyncio.run(_of_process(int(target), settings))
            elif names.extension(path.name):
                found = _of_save(path.absolute())
            else:
                found = _of_reading(read_file(path, settings.log_patterns))
            shown = json.dumps(found, indent=2) if as_json else as_text(_card(target, path, found))
        except OSError as error:
            raise UsageError(
                f"{target}: {error.strerror}. Name a log file, an output folder or a pid."
            ) from None
    print(shown)


def _of_reading(reading: Reading) -> Json:
    whole_run = not reading.within_epoch
    cleared = reading.recovery and reading.recovery.error
    return {
        "step": reading.step if whole_run else None,
        "total_steps": reading.total_steps if whole_run else None,
        "epoch": _number(reading.epoch),
        "loss": _number(reading.loss),
        "epoch_seconds": [_number(seconds) for _, seconds in reading.epoch_times] or None,
        "error": reading.error and reading.error.kind,
        "error_text": reading.error and reading.error.text,
        # Buffered steps can land after a traceback, and a file alone does not show when.
        "error_before_last_steps": cleared.text if cleared and not reading.error else None,
        "step_in_epoch": None if whole_run else reading.step,
        "total_epochs": reading.total_epochs,
        "finished": reading.finished,
        "metrics": {name: _number(value) for name, value in reading.metrics.items()},
    }


def _of_folder(folder: Path, patterns: Sequence[str]) -> Json:
    checkpoints = CheckpointScanner().scan([folder])
    others = [*event_files([folder]), *folder.glob("wandb/latest-run/files/output.log")]
    below = sorted((log for path in others for log in log_at(path)), key=lambda log: -log.written)
    logs = [*logs_in(folder), *below][:_MOST_LOGS]
    readings = [read_file(log.path, patterns) for log in logs]
    telling = (each for each in readings if each.shows_progress)
    found = _of_reading(next(telling, Reading())) | _of_checkpoints(checkpoints)
    saved = [each for each in checkpoints if each.complete and each.step is not None]
    if found["step"] is None and saved:
        found |= {"step": saved[-1].step, "total_steps": saved[-1].total_steps}
    if (final := read_final_metrics([folder], 0)) is not None:
        found["metrics"] = {name: _number(value) for name, value in final.items()}
    return found | {"logs": [printable(log.name) for log in logs]}


def _of_save(file: Path) -> Json:
    open_regular(file).close()  # for the usual error, if it is not there
    saves = CheckpointScanner().scan([file.parent], only=lambda path: path in (file, file.parent))
    return _of_reading(Reading()) | _of_checkpoints(saves)


async def _of_process(pid: int, settings: CollectorSettings) -> Json:
    if (process := read_process(pid)) is None:
        raise UsageError(f"There is no file, folder or running process {pid}.")
    ranks = [pid]
    if commands.is_launcher(process):
        below = filter(None, (read_process(each.id.pid) for each in descendants(pid)))
        ranks = [each.pid for each in below if commands.rank_number(each) is not None] or ranks
    as_if_on_gpu = Gpu(index=0, processes=[GpuProcess(pid=each) for each in ranks])
    tracker = RunTracker(settings.node, in_jobs=settings.scheduler != "none")
    run = next(iter(tracker.count([as_if_on_gpu], time.time()).runs.values()), None)
    if run is None:
        raise UsageError(f"Process {pid} is not one that could be a run.")
    if not run.owner.within_reach:
        raise UsageError(f"Process {pid} is {run.user}'s. Inspect it as {run.user}, or as root.")
    watcher = RunWatcher(settings.node, settings.log_patterns)
    for _ in range(2):  # a folder is adopted at the second look
        await in_thread(lambda: watcher.poll(ProcessSubject(run), time.time()), run.owner)
    return {
        "name": run.name,
        "user": run.user,
        "job": run.job and run.job.job,
        "command": run.command,
        "ranks": [rank.pid for rank in run.ranks],
        "interactive": run.interactive,
        "on_sigterm": run.on_sigterm,
        **_of_reading(watcher.reading),
        "logs": list(watcher.view.logs.values()),
        "output_dirs": [printable(folder) for folder in watcher.view.output_dirs],
        "blind_spots": list(watcher.view.blind_spots),
        **_of_checkpoints(watcher.checkpoints),
    }


def _of_checkpoints(checkpoints: Sequence[Checkpoint]) -> Json:
    listed = [
        {
            "path": printable(each.path),
            "step": each.step,
            "size_bytes": each.size_bytes,
            "layout": each.layout,
            "complete": each.complete,
            "state": "complete" if each.complete else "abandoned" if each.abandoned else "growing",
        }
        for each in checkpoints
    ]
    return {"checkpoints": listed}


def _number(value: float | None) -> float | str | None:
    if value is None or not math.isfinite(value):
        return None if value is None else str(value)
    return int(value) if value == int(value) else value


def _card(target: str, path: Path, found: Json) -> Card:
    rows = [
        (
            each["state"],
            str(each["step"] or "-"),
            format_mib(each["size_bytes"] / MIB),
            each["path"],
        )
        for each in found.pop("checkpoints", [])
    ]
    lines = found.pop("blind_spots", [])
    facts = [
        (name.replace("_", " ").capitalize(), _in_words(value))
        for name, value in found.items()
        if value is not None and value is not False and value not in ([], {})
    ]
    if not facts and not rows:
        lines = [_why_nothing(path)]
    table = (("CHECKPOINT", "STEP", "SIZE", "PATH"), *rows) if rows else ()
    return Card(target, lines=tuple(lines), facts=tuple(facts), table=table)


def _why_nothing(path: Path) -> str:
    if path.is_dir():
        return "No log or checkpoint was found. Name a run's output folder, its log or its pid."
    if names.extension(path.name):
        return "It is no log, and no checkpoint by itself. Name its folder to see the saves there."
    with open_regular(path) as file:
        head = file.read(_HEAD_BYTES)
    if not head:
        return "It is empty. If a run is writing to it, start Python with `-u`."
    if "tfevents" in path.name:
        return "It holds no training scalars yet."
    if "\0" in decoder_for(head).decode(head).lstrip("\0"):
        return "It is not text. Name a log file, an output folder or a pid."
    return "Nothing was understood. For a log, add a pattern to collector.log_patterns."


def _in_words(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {each}" for name, each in value.items())
    if isinstance(value, list):
        earlier = ["…"] * (len(value) > _SHOWN_OF_A_LIST)
        return ", ".join([*earlier, *map(str, value[-_SHOWN_OF_A_LIST:])])
    return "yes" if value is True else str(value)
