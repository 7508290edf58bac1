"""Tiny trainings that save with real libraries, slowed down so that a kill often lands in a save.

Each writer has three methods: `train`, `load`, which returns the steps that a checkpoint's parts
hold, and `newest`, which returns the checkpoint that the program would resume from.
"""
