"""The link through NATS JetStream. Only `access`, `keys` and `wire` import without nats-py."""
