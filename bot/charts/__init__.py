"""Charts of a run. The event loop takes a snapshot of the run, and a child process draws it."""
