"""The terminal as the chat."""
