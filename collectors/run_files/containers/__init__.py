"""Reads a container's output: `find` locates the runtime's log, and `records` reads it."""
