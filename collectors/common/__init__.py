"""Code that both the bot and the collector use: settings, units, clocks and service start-up."""
