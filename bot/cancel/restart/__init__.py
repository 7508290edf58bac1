"""A restart: a cancel that goes on to start the run again, and verifies that it has resumed.

It is stored as a `Cancel` whose `restart` is set, so it shares the cancel's stages, buttons and
audit. `record` holds its own state, `planning` says whether a run can be restarted, and `machine`
adds the stages before and after the stop. `policy` starts restarts from alerts, and `report` words
the result.
"""
