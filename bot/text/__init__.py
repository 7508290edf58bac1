"""The text that the bot shows: cards, and phrases that several messages share."""
