"""Creates the log and blob streams, and checks that the log has lost no messages."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio

from shipfold.bus.blobs import BUCKET_NAME
from shipfold.bus.jetstream import LOG_STREAM_NAME, JetStreamApiError, JetStreamClient
from shipfold.bus.log import NOTIFICATION_SUBJECT_PREFIX
from shipfold.events import subjects
from shipfold.events.errors import ShipfoldError, StoreCorruptedError

MIN_SERVER_VERSION = (2, 12, 1)
DEFAULT_CLUSTER_REPLICAS = 3
_STREAM_NAME_IN_USE_CODE = 10058
_STREAM_NOT_FOUND_CODE = 10059
_SEQUENCE_BYTES = 8
# The delay after each failed integrity check. A new leader may still be applying the last writes.
_INTEGRITY_CHECK_DELAYS_SECONDS = (0.1, 0.5, 0)

_COMMON_STREAM_CONFIG = {
    "storage": "file",
    "discard": "new",  # A full stream must reject new messages. By default it drops its oldest.
    "allow_direct": True,
    # One second, in nanoseconds: version checks already detect duplicates. With the default, a starting server
    # rereads its last two minutes of messages.
    "duplicate_window": 1_000_000_000,
}
_LOG_STREAM_CONFIG = {
    "name": LOG_STREAM_NAME,
    "subjects": [subjects.ALL_EVENTS_FILTER, subjects.PROJECT_REQUESTED_SUBJECT],
    "deny_delete": True,
    "deny_purge": True,
    "republish": {
        "src": subjects.ALL_EVENTS_FILTER,
        "dest": f"{NOTIFICATION_SUBJECT_PREFIX}.{subjects.ALL_EVENTS_FILTER}",
        "headers_only": True,
    },
}
_BLOB_STREAM_CONFIG = {
    "name": f"OBJ_{BUCKET_NAME}",
    "subjects": [f"$O.{BUCKET_NAME}.C.>", f"$O.{BUCKET_NAME}.M.>"],
    "allow_rollup_hdrs": True,
}


@dataclass(frozen=True)
class LogStreamInfo:
    """When the log stream was created, and whether it or the blob stream has several replicas."""

    creation_timestamp: str
    is_replicated: bool


async def ensure_streams(jetstream: JetStreamClient, replica_count: int | None) -> LogStreamInfo:
    """Create the streams if they are missing, and resize them to `replica_count` replicas.

    If `replica_count` is None, existing streams are unchanged and new streams on a cluster get
    DEFAULT_CLUSTER_REPLICAS. Raise ShipfoldError if the server is too old, lacks JetStream or rejects a stream.
    """
    version = jetstream.client.connected_server_version
    server_version = (version.major, version.minor, version.patch)
    if server_version < MIN_SERVER_VERSION:
        raise ShipfoldError(
            f"unsupported NATS server version {_format_version(server_version)}: "
            f"shipfold requires {_format_version(MIN_SERVER_VERSION)} or later"
        )
    if not jetstream.is_jetstream_enabled and not jetstream.is_clustered:
        raise ShipfoldError("JetStream is disabled on the NATS server: start it with -js")
    log_info = await _ensure_stream(jetstream, _LOG_STREAM_CONFIG, replica_count)
    blob_info = await _ensure_stream(jetstream, _BLOB_STREAM_CONFIG, replica_count)
    is_replicated = any(info["config"]["num_replicas"] > 1 for info in (log_info, blob_info))
    return LogStreamInfo(log_info["created"], is_replicated)


def _format_version(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


async def _ensure_stream(
    jetstream: JetStreamClient, config: dict[str, Any], replica_count: int | None
) -> dict[str, Any]:
    """Create or resize the stream that `config` describes, and return its stream info."""
    name = config["name"]
    requested_count = replica_count or (DEFAULT_CLUSTER_REPLICAS if jetstream.is_clustered else 1)
    config = config | _COMMON_STREAM_CONFIG | {"num_replicas": requested_count}
    try:
        stream_info = (
            await _try_api_call(jetstream, f"STREAM.INFO.{name}", ignored_code=_STREAM_NOT_FOUND_CODE)
            or await _try_api_call(
                jetstream, f"STREAM.CREATE.{name}", config, ignored_code=_STREAM_NAME_IN_USE_CODE
            )
            or await jetstream.call_api(f"STREAM.INFO.{name}")
        )
        if replica_count and stream_info["config"]["num_replicas"] != replica_count:
            updated_config = stream_info["config"] | {"num_replicas": replica_count}
            return await jetstream.call_api(f"STREAM.UPDATE.{name}", updated_config)
    except JetStreamApiError as error:
        message = f"the NATS server rejected stream {name}: {error}"
        if requested_count > 1:
            message += f". SHIPFOLD_REPLICAS sets the number of replicas (requested: {requested_count})"
        raise ShipfoldError(message) from error
    return stream_info


async def _try_api_call(
    jetstream: JetStreamClient, endpoint: str, body: dict[str, Any] | None = None, *, ignored_code: int
) -> dict[str, Any] | None:
    """Return the response of the API `endpoint`, or None if it fails with `ignored_code`."""
    try:
        return await jetstream.call_api(endpoint, body)
    except JetStreamApiError as error:
        if error.code != ignored_code:
            raise
    return None


@dataclass(frozen=True)
class HighWaterMark:
    """A sequence number that the log has reached, stored outside the stream in order to detect truncation.

    It is written after the event is on disk and is never synced, so it may lag the log but cannot be ahead of it.
    """

    path: Path
    _descriptor: int

    def read_sequence(self) -> int:
        return int.from_bytes(os.pread(self._descriptor, _SEQUENCE_BYTES, 0))

    def write_sequence(self, sequence: int) -> None:
        with suppress(OSError):  # On a full disk the mark lags, which is safe.
            os.pwrite(self._descriptor, sequence.to_bytes(_SEQUENCE_BYTES), 0)


@contextmanager
def open_high_water_mark(path: Path) -> Iterator[HighWaterMark]:
    """Yield the mark stored at `path`, creating it with the value 0 if it is missing."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        yield HighWaterMark(path, descriptor)
    finally:
        os.close(descriptor)


async def check_log_integrity(jetstream: JetStreamClient, high_water_mark: HighWaterMark) -> int:
    """Return the log's last sequence number.

    Messages are never deleted, so raise StoreCorruptedError if the message count is below that number or below
    `high_water_mark`.
    """
    recorded_sequence = high_water_mark.read_sequence()
    for delay_seconds in _INTEGRITY_CHECK_DELAYS_SECONDS:
        stream_state = (await jetstream.call_api(f"STREAM.INFO.{LOG_STREAM_NAME}"))["state"]
        actual_count = int(stream_state["messages"])
        expected_count = max(stream_state["last_seq"], recorded_sequence)
        if actual_count >= expected_count:
            return actual_count
        await anyio.sleep(delay_seconds)
    if actual_count < stream_state["last_seq"]:
        alternative = "To start with an empty store, use another SHIPFOLD_HOME or server"
    else:
        alternative = f"To continue with the truncated log, delete {high_water_mark.path}"
    raise StoreCorruptedError(
        f"the store is corrupted: it contains {actual_count} of the {expected_count} events that were written. "
        f"Restore it from a backup. {alternative}"
    )
