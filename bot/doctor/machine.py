"""This machine: the state folder and the driver."""

import os
import shutil
import tempfile
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from bot.config import Config
from bot.doctor.result import Result, counted, listed, note, ok, problem, problem_from
from bot.doctor.rights import check_rights
from bot.store.database import DATABASE, StateError
from bot.store.messages import remembered_channels
from collectors.gpus.source import NvmlSource, Sample
from collectors.host.lanes import in_thread
from collectors.host.owners import user_name

_LOW_BYTES = 100 * 2**20
_DRIVER_MENDS = {
    "hung": "Look for Xid errors in `dmesg`. A GPU reset or a reboot usually clears it.",
    "mismatch": "The driver was upgraded while loaded. Reboot, or reload its kernel modules.",
    "blind": "Check that `nvidia-smi` works for this account. Restart a container that lost them.",
}


async def check_state(config: Config) -> AsyncIterator[Result]:
    own = config.collector.state_dir if config.collector.bot_url else None
    setting = "collector.state_dir" if own else "server.state_dir"
    yield await in_thread(lambda: _state(own or config.server.state_dir, setting))


def _state(folder: Path, setting: str) -> Result:
    """It creates no folder: one made by root would shut out the account that runs the bot."""
    try:
        nearest = next(each for each in (folder, *folder.parents) if each.exists())
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"\n")
            os.fsync(file.fileno())
        if (database := folder / DATABASE).exists() and not os.access(database, os.W_OK):
            text = f"{database} cannot be written by {user_name(os.geteuid())}."
            return problem("state", text, f"Run as its owner, or set {setting} to another folder.")
        remembered_channels(database)
        free = shutil.disk_usage(nearest).free
    except OSError as error:
        text = f"Cannot write to {folder}: {error.strerror}."
        return problem("state", text, f"Set {setting} to a folder of yours that has room.")
    except StateError as error:
        return problem_from("state", error)
    if free < _LOW_BYTES:
        text = f"{folder} has only {free >> 20} MiB free."
        return note("state", text, "Make room: on a full disk, a restart can repeat alerts.")
    return ok("state", f"{folder} can be {'written' if nearest == folder else 'created'}.")


async def check_collecting(config: Config) -> AsyncIterator[Result]:
    settings = config.collector
    if not (settings.enabled or settings.bot_url):
        yield ok("driver", "Not needed, since collector.enabled is false.")
        return
    source = NvmlSource(watch_xids=False, timeout_s=settings.driver_timeout)
    try:
        sample = await source.sample()
    finally:
        await source.close()
    yield _driver(sample)
    for result in await in_thread(lambda: list(check_rights())):
        is_moot = result.status == "problem" and sample.health.state == "absent"
        yield replace(result, status="note") if is_moot else result


def _driver(sample: Sample) -> Result:
    state, detail, gpus = sample.health.state, sample.health.detail.rstrip("."), sample.gpus or []
    if state == "absent":
        return note(
            "driver",
            f"No NVIDIA GPU or driver here ({detail}).",
            "That is fine on a head or login node. A container needs `--gpus all`.",
        )
    if state != "ok":
        return problem("driver", f"The GPUs cannot be read: {detail}.", _DRIVER_MENDS[state])
    if lost := [f"GPU {gpu.index}" for gpu in gpus if gpu.lost]:
        return problem("driver", f"The driver has lost {listed(lost)}.", _DRIVER_MENDS["hung"])
    models = Counter(gpu.name or "unnamed" for gpu in gpus)
    text = f"It sees {counted(len(gpus), 'GPU')}"
    text += f": {listed([f'{count} × {name}' for name, count in models.items()])}." if gpus else "."
    if shut := [f"GPU {gpu.index}" for gpu in gpus if gpu.processes is None]:
        text += f" It does not list the processes on {listed(shut)}, so runs there are not seen."
        return note("driver", text, "With MIG, the collector must run as root.")
    return ok("driver", text)
