"""Finds a process that is doing the same training as a run that is about to be started again."""

import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from collectors.host.processes import Process, list_folder, read_link, read_process
from collectors.restart.records import Command, RunRecord
from collectors.restart.resuming import Resuming, without_options, without_resume_words
from collectors.run_files.locate import OUTPUT_OPTIONS
from collectors.runs import commands
from collectors.runs.family import family

_RESUME_OPTION = re.compile(r"[\w.+-]*(resum|ckpt.path|restore)[\w.-]*")


def find_duplicate(record: RunRecord, command: Command, resuming: Resuming) -> Process | None:
    """Return a process of the owner's, outside the run, with its command or its output folder.

    The runs of a sweep may differ only in a variable, or share a folder. So one that began while
    this run was alive must match in more than one way.
    """
    own = {each.pid for each in family(record.processes, record.owner.uid)}
    argv = without_resume_words(command, resuming)
    essence = _essence(argv, resuming.options)
    output = _output_folder(argv, command.environ, command.folder)
    for process in _processes_of(record.owner.uid, without=own):
        if commands.program(process.argv) != commands.program(argv):
            continue
        folder = read_link(process.pid, "cwd") or ""
        in_same_folder = folder in (command.folder, command.working_folder)
        their_output = _output_folder(process.argv, process.environ, folder)
        same_command = in_same_folder and _essence(process.argv, resuming.options) == essence
        same_output = output is not None and their_output == output
        if time.time() - process.age_s >= record.seen_at:
            is_duplicate = same_output or (same_command and their_output == output)
        else:
            is_duplicate = same_command and (same_output or process.environ == command.environ)
        if is_duplicate:
            return process
    return None


def _processes_of(uid: int, without: Collection[int]) -> list[Process]:
    pids = (int(name) for name in list_folder("/proc") if name.isdecimal())
    found = (read_process(pid) for pid in pids if pid not in without and _may_be_of(uid, pid))
    return [process for process in found if process and process.uid == uid]


def _may_be_of(uid: int, pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}").stat().st_uid == uid
    except OSError:
        return False


def _essence(argv: Sequence[str], resume_options: set[str]) -> list[str]:
    """Return the program's own arguments, without any that make it resume."""
    own = commands.own_arguments(argv)
    keys = (word.partition("=")[0] for word in own if word.startswith("-") or "=" in word)
    return without_options(own, resume_options | set(filter(_RESUME_OPTION.fullmatch, keys)))


def _output_folder(argv: Sequence[str], environ: Mapping[str, str], folder: str) -> str | None:
    named = environ.get("GPUWARD_OUTPUT_DIR") or commands.option(argv, OUTPUT_OPTIONS)
    return os.path.normpath(Path(folder, named)) if named else None
