"""The bot's end of the link through NATS JetStream.

nats-py is optional. Only `access` can be imported without it.
"""
