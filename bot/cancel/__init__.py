"""The bot's side of a cancel, as a stored state machine that does no I/O.

`planning` works out how a run can be stopped. `record` holds a cancel's state, `machine` moves it
between stages, and `manager` owns the cancels in progress. `policy` starts cancels from alerts, and
`report` words the result.
"""
