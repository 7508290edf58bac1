"""Gives access to the local machine: its processes, its users' files and child processes."""
