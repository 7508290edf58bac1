"""Cancelling a run, as a pure state machine."""
