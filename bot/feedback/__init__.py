"""Keeps alerts' events with the answers to "Was this right?", and replays them with other settings.

A *case* is one alert's description and its events. Rules learn from days of a run's past, so the
events start from a snapshot of what had been learnt. Nothing is kept of a run that looks healthy.
"""
