"""The sentences that tell a run's owner what gpuward cannot see, and the fix."""

from pathlib import Path

from collectors.host.files import printable
from collectors.host.masking import mask
from collectors.run_files.file_only import FileSource
from collectors.run_files.locate import ProcessSource
from collectors.run_files.locations import DeadEnd, RunSource

_MAX_NAME_CHARS = 200
NO_LOG = (
    "No log can be read, so it is judged by its GPUs and files. Send its output to a file "
    "(`> train.log 2>&1`, or `2>&1 | tee train.log`), or start it with GPUWARD_LOG set."
)
BARE_TERMINAL = (
    "No log can be read, because it prints to a plain terminal: its steps, loss and errors are not "
    "seen. Next time, start it in tmux or screen, or add `2>&1 | tee train.log`."
)
_DEAD_ENDS = {
    "terminal": BARE_TERMINAL,
    "pane": (
        "No log can be read, because its tmux or screen cannot be asked ({cause}): its steps, loss "
        "and errors are not seen. Next time, add `2>&1 | tee train.log`."
    ),
    "container": (
        "No log can be read, because {cause}: its steps, loss and errors are not seen. Next time, "
        "add `2>&1 | tee train.log` inside the container."
    ),
}
_NO_NAMED_LOG = (
    "{setting} names `{name}`, but no readable file of that name has been written, so the run is "
    "judged by its GPUs and files. Check the name."
)
NO_PROGRESS = (
    "Its log shows no step or epoch yet. If it should, run Python with `-u`, or check the log "
    "with `gpuward inspect`."
)
IN_DOUBT = (
    "Its log could be another job's, so no speed gate acts on it. Name the one file, not a glob."
)
NO_FOLDER = (
    "No checkpoint of its own has been seen. If it saves outside its working folder, start it "
    "with GPUWARD_OUTPUT_DIR set."
)


def missing_log_message(source: RunSource, dead_end: DeadEnd | None = None) -> str:
    """Return the blind spot to show if no log is found. It quotes any name that the owner gave."""
    if isinstance(source, ProcessSource) and (name := source.run.variable("LOG")):
        setting = "GPUWARD_LOG"
    elif isinstance(source, FileSource) and source.hints.log:
        setting, name = "Its log setting", str(source.hints.log)
    else:
        return _DEAD_ENDS[dead_end.kind].format(cause=dead_end.cause) if dead_end else NO_LOG
    shown = mask(printable(Path(name)))[-_MAX_NAME_CHARS:]
    return _NO_NAMED_LOG.format(setting=setting, name=shown)
