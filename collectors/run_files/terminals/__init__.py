"""Reads the output of a run in a tmux pane or a GNU screen window.

`find` locates the run's pane, `tmux` and `screen` capture it, and `panes` turns those pictures into
the run's lines, which end at one of its shell's `prompts`.
"""
