"""Everything that the bot keeps on disk. No other package uses SQL."""
