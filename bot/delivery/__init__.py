"""Delivers stored notices to a receiver, such as Slack or the terminal."""
