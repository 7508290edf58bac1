"""Finds the rank that holds up a stalled run.

`survey` asks the run's collectors to sample its ranks. `suspects` compares the ranks, and `stacks`
lists their code for those who may read it. `diagnoser` does this when an alert fires.
"""
