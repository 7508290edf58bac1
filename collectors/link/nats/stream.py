"""Creates the JetStream stream, as large as the servers and the account allow."""

from dataclasses import replace

from nats.js import JetStreamContext, api
from nats.js.errors import APIError

from collectors.common.units import DAY, MIB

FULL_SIZE_BYTES = 1024 * MIB
# The settings of nats-server that limit a stream. JetStream's errors do not say which one applied.
STORAGE_SETTINGS = (
    "the servers' max_file_store, or the account's max_file or disk_max_stream_bytes "
    "(to NATS, 1G is less than 1GB)"
)

_MIN_SIZE_BYTES = 32 * MIB
_MAX_AGE_S = 7 * DAY
# JetStream's error codes.
_NOT_CLUSTERED = 10074  # "replicas > 1 not supported"
_NO_STORAGE = (10047, 10122)  # too little is free; the account allows no stream so large
_NO_PEERS = 10005  # too few servers of a cluster are up, or too few have the storage


class NoStorageError(ConnectionError):
    """JetStream has no room for even the smallest stream."""

    def __init__(self) -> None:
        super().__init__(
            f"JetStream has under {_MIN_SIZE_BYTES // MIB} MiB for it. Raise {STORAGE_SETTINGS}"
        )


async def create_stream(jetstream: JetStreamContext, name: str, subject: str) -> api.StreamInfo:
    """Create a stream of `FULL_SIZE_BYTES`, or halve that size until JetStream accepts it.

    JetStream reserves a stream's whole size at once. Raises `NoStorageError` if no size fits.
    """
    config = api.StreamConfig(
        name=name,
        subjects=[subject],
        storage=api.StorageType.FILE,
        max_age=_MAX_AGE_S,
    )
    size_bytes, replicas = FULL_SIZE_BYTES, 3
    while size_bytes >= _MIN_SIZE_BYTES:
        try:
            return await jetstream.add_stream(
                replace(config, max_bytes=size_bytes, num_replicas=replicas)
            )
        except APIError as error:
            if error.err_code == _NOT_CLUSTERED and replicas > 1:
                size_bytes, replicas = FULL_SIZE_BYTES, 1
            elif _is_too_large(error):
                size_bytes //= 2
            else:
                raise
    raise NoStorageError


def reduced_size(stream: api.StreamInfo) -> str | None:
    """Return the stream's size limit, such as "512 MiB", if that is less than the full size."""
    size_bytes = stream.config.max_bytes or 0
    return f"{size_bytes / MIB:.4g} MiB" if 0 < size_bytes < FULL_SIZE_BYTES else None


def _is_too_large(error: APIError) -> bool:
    if error.err_code == _NO_PEERS:
        return "insufficient storage" in (error.description or "")
    return error.err_code in _NO_STORAGE
