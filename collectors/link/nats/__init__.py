"""The link through NATS JetStream. Only `access` and `wire` import without nats-py."""
