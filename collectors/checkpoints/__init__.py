"""Finds a run's checkpoints and decides whether each is complete, without loading any.

`scan` drives these steps at each poll:

- `search` walks the output folders and yields each `Save`: a folder, or a group of files, that may
  be one checkpoint. It goes by the file and folder names, which `names` interprets.
- `contents` lists the save's files and tracks how long they have stayed unchanged.
- `layouts` recognises the framework and looks for its sign of completion, with the help of
  `formats` (is a file truncated?), `overwrite` (is that sign left from the previous save?), `dcp`,
  `accelerate` and `trainer_state`.
- `scan` turns the result into a `Checkpoint` (defined in `checkpoint`).

`disk` caches what these steps read. `resume` (how to resume), `space` (free disk space) and
`final_metrics` (a finished run's results) are called separately.
"""
