"""The bot: it learns from events, decides alerts, tells people and takes their commands."""
