"""Shows what a run is doing at this moment, in answer to a `DiagnosticsRequest`.

`gather` puts the answer together. `ranks` samples the ranks' states and stacks, `places` makes
stacks comparable, and `flight_recorder` finds PyTorch's own dumps.
"""
