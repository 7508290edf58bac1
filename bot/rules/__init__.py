"""The alert rules, one per file. A rule reads state and returns a `Finding`; it does no I/O."""
