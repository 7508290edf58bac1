"""The terminal in place of Slack: prints notices and takes typed commands."""
