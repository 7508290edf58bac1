"""How a collector and the bot reach each other."""
