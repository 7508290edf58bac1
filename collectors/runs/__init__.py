"""Groups the processes on this node's GPUs into runs.

`tracker` is the entry point: it turns each sample of the GPUs into a `RunSnapshot`. It uses
`grouping` to find each run's root and ranks, `local` to describe the run as a `LocalRun`, and
`tree` to list its other processes. `cpu` and `writes` measure their work, and `waiting` finds a
rank that waits for a person. `commands` classifies a process by its command line and environment.
`scripts` finds the shell scripts that wait for a run, which a cancel must know about.

A run's logs and checkpoints are the job of `collectors.run_files`.
"""
