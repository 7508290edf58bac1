"""Grouping processes into runs, and following each one."""
