"""What the bot knows about nodes and runs, folded from events into fixed-size summaries."""
