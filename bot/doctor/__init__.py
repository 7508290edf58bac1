"""Checking a set-up, without changing it or disturbing a bot that is running."""
