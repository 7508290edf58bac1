"""The collector's side of a cancel: it signals a run's processes and verifies the run's save.

The bot drives a cancel through the requests `Prepare`, `Signal`, `Verify` and `End`, and `stopper`
carries out each of them. `plans` stores what `Prepare` found, so that the later steps act on the
same processes even after a restart. `script_pause` holds the job's script still in the meantime.

`reader` gathers the run's checkpoints, its `open_files` and its log. From those, `evidence`
decides whether the run has saved, using `shapes` (what a save looks like), `observations` (how it
changes) and `resemblance` (how it compares with earlier saves). `status` sums up the result, and
`wrappers` keeps a paused shell's parents running.
"""
