"""Admits events from other machines: size and rate limits, and the connected collectors."""
