"""The bot's HTTP server and outgoing heartbeat, and the client that the command line uses."""
