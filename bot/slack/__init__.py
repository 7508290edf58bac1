"""The Slack integration: posts notices, takes commands and looks up members."""
