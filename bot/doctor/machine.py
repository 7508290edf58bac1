"""Checks this machine's state folder and NVIDIA driver."""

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

_LOW_SPACE_BYTES = 100 * 2**20
_DRIVER_FIXES = {
    "hung": "Look for Xid errors in `dmesg`. A GPU reset or a reboot usually clears it.",
    "mismatch": "The driver was upgraded while loaded. Reboot, or reload its kernel modules.",
    "blind": (
        "Check that `nvidia-smi` works for this account. "
        "If a container has lost its GPUs, restart it."
    ),
}


async def check_state(config: Config) -> AsyncIterator[Result]:
    """Check the state folder: a remote collector's own if that is set, or else the bot's."""
    if config.collector.bot_url and config.collector.state_dir:
        folder, setting = config.collector.state_dir, "collector.state_dir"
    else:
        folder, setting = config.server.state_dir, "server.state_dir"
    yield await in_thread(lambda: _check_folder(folder, setting))


def _check_folder(folder: Path, setting: str) -> Result:
    """Check that the folder is writable or can be created, and that its database is usable.

    The check never creates the folder. If root created it, the bot's account could not write there.
    """
    try:
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"\n")
            os.fsync(file.fileno())
        if (database := folder / DATABASE).exists() and not os.access(database, os.W_OK):
            text = f"{database} cannot be written by {user_name(os.geteuid())}."
            return problem("state", text, f"Run as its owner, or set {setting} to another folder.")
        remembered_channels(database)  # raises `StateError` if the database is damaged or too new
        free = shutil.disk_usage(nearest).free
    except OSError as error:
        text = f"Cannot write to {folder}: {error.strerror}."
        return problem("state", text, f"Set {setting} to a writable folder with free space.")
    except StateError as error:
        return problem_from("state", error)
    if free < _LOW_SPACE_BYTES:
        text = f"{folder} has only {free >> 20} MiB free."
        return note("state", text, "Free some space. On a full disk, a restart can repeat alerts.")
    return ok("state", f"{folder} can be {'written' if nearest == folder else 'created'}.")


async def check_collecting(config: Config) -> AsyncIterator[Result]:
    """Check what a collector on this machine needs: the driver, and rights over users' runs."""
    settings = config.collector
    if not (settings.enabled or settings.bot_url):
        yield ok("driver", "Not needed, since collector.enabled is false.")
        return
    source = NvmlSource(watch_xids=False, timeout_s=settings.driver_timeout)
    try:
        sample = await source.sample()
    finally:
        await source.close()
    is_bots_pod = settings.scheduler == "kubernetes" and config.server.listen
    if is_bots_pod and sample.health.state == "absent":
        yield ok("driver", "Not needed here, since the nodes' collectors read the GPUs.")
        return
    yield _check_driver(sample)
    for result in await in_thread(lambda: list(check_rights())):
        if result.status == "problem" and sample.health.state == "absent":
            yield replace(result, status="note")  # a machine with no GPUs does not need the rights
        else:
            yield result


def _check_driver(sample: Sample) -> Result:
    state = sample.health.state
    detail = sample.health.detail.rstrip(".")
    gpus = sample.gpus or []
    if state == "absent":
        return note(
            "driver",
            f"No NVIDIA GPU or driver here ({detail}).",
            "That is fine on a head or login node. A container needs `--gpus all`.",
        )
    if state != "ok":
        return problem("driver", f"The GPUs cannot be read: {detail}.", _DRIVER_FIXES[state])
    if lost := [f"GPU {gpu.index}" for gpu in gpus if gpu.lost]:
        return problem("driver", f"The driver has lost {listed(lost)}.", _DRIVER_FIXES["hung"])
    if due := [f"GPU {gpu.index}" for gpu in gpus if gpu.recovery_action or gpu.reset_required]:
        fix = "`nvidia-smi -q` names the recovery action, which is usually a reset or a reboot."
        return problem("driver", f"The driver asks for the recovery of {listed(due)}.", fix)
    models = Counter(gpu.name or "unnamed" for gpu in gpus)
    text = f"The driver reports {counted(len(gpus), 'GPU')}"
    if gpus:
        text += ": " + listed([f"{count} × {name}" for name, count in models.items()])
    text += "."
    if unlisted := [f"GPU {gpu.index}" for gpu in gpus if gpu.processes is None]:
        text += f" It does not list the processes on {listed(unlisted)}, so runs there are missed."
        return note("driver", text, "With MIG, the collector must run as root.")
    return ok("driver", text)
