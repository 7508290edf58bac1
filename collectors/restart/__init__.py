"""Starts a stopped or failed run again from its last good checkpoint, and verifies the resume.

`restarter` is the entry point, and answers the bot's three requests. The other modules serve it:

- While a run lives, `recorder` keeps what `records` defines and stores. `launch` reads how the run
  was started, with `invocation`, `redirections`, `rights`, `callers` and `shell_scripts`.
- To plan: `resuming` says what makes the run resume, `saves` picks the checkpoint, and
  `duplicates` finds the same training started by hand.
- To start: `hidden_folder` puts checkpoints out of the run's reach, and `starter` runs `child`,
  which becomes the run.
- To verify: `monitor` watches the new attempt, `attempt_log` reads its logs, and `verdict` judges
  them.
"""
