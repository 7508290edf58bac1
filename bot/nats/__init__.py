"""The bot's end of NATS JetStream. Only `access` imports without nats-py."""
