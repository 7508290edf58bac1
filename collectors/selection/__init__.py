"""Chooses which runs a collector follows.

At each sample the agent asks a `Scope` for a `Selection`. `base` defines both, and `NodeScope`,
which selects every run on the node. `single_run` is the scope of `gpuward watch`, which selects one
named run. It uses `competing_jobs` to check that a log found by a glob is not another job's.
"""
