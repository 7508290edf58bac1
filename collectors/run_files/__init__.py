"""Finds each run's logs and checkpoints, follows them, and turns their changes into events.

`followed` is the entry point. It gives each run a lane and a `RunWatcher` (`watcher`), which does
the reading. The other modules serve the watcher:

- Where to look: `locations` defines `RunSource`. `locate` implements it for a local process, with
  `streams` and `walk`, and `file_only` implements it for a run that is known only by its files.
- Logs: `logset` follows all of a run's logs, and `merging` reads them as one. `writers` says
  whether their run is still alive. `terminals` and `containers` read output that goes to no file.
- Checkpoints: `folders` decides which are this run's, with `own_saves`, `authorship` and `hydra`.
- Results: `view` summarises the files that a run uses, `blind_spots` words what is missing,
  and `ending` judges how the run ended, with `last_lines` and `outcome`.
"""
