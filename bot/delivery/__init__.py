"""Getting stored messages to people."""
