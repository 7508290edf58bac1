"""The link through NATS JetStream: the collector's end, and the code that both ends share.

nats-py is optional. Only `access`, `keys` and `wire` can be imported without it.
"""
