"""Connects to an external or embedded NATS server and assembles the Bus."""

import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import anyio
import nats.errors

from shipfold.bus.blobs import BlobStore
from shipfold.bus.config import BusConfig, parse_url_credentials
from shipfold.bus.jetstream import JetStreamClient
from shipfold.bus.log import EventLog
from shipfold.bus.queues import QueueManager
from shipfold.bus.server import EmbeddedServer
from shipfold.bus.streams import check_log_integrity, ensure_streams, open_high_water_mark
from shipfold.events.errors import BusUnavailableError, ShipfoldError
from shipfold.events.value_objects import compute_digest

logger = logging.getLogger(__name__)

CONNECT_TIMEOUT_SECONDS = 5
MAX_REPORTED_ERRORS = 5
ELECTION_TIMEOUT_SECONDS = 30  # While connecting, how long a cluster that has lost a server may take to be ready.


@dataclass(frozen=True)
class Bus:
    """The log, blob store and queues of one connection."""

    log: EventLog
    blobs: BlobStore
    queues: QueueManager
    url: str


@asynccontextmanager
async def connect_bus(directory: Path, config: BusConfig, *, server_executable: str = "") -> AsyncIterator[Bus]:
    """Yield a Bus connected to `config.url`, and close the connection on exit.

    If `config.url` is empty, use the embedded server in `directory` and restart it whenever it exits.
    Raise BusUnavailableError if the connection fails, and StoreCorruptedError if the log has lost messages.
    """
    with ExitStack() as stack:
        server = None if config.url else EmbeddedServer(directory, server_executable)
        jetstream = JetStreamClient(min(ELECTION_TIMEOUT_SECONDS, config.outage_timeout_seconds))
        if server:
            stack.enter_context(server.hold_client_lock())
            url = await anyio.to_thread.run_sync(server.ensure_running)
            config = replace(config, url=url, client_options=parse_url_credentials(url))
            jetstream.recover_server = partial(anyio.to_thread.run_sync, server.restart_if_unresponsive)
        try:
            await _connect_client(jetstream, config, server)
            stream_info = await ensure_streams(jetstream, config.replica_count)
            mark_filename = (
                "high-water" if server else f"high-water-{compute_digest(stream_info.creation_timestamp)}"
            )
            high_water_mark = stack.enter_context(open_high_water_mark(directory / mark_filename))
            last_sequence = await check_log_integrity(jetstream, high_water_mark)
            jetstream.timeout_seconds = config.outage_timeout_seconds
            is_replicated = stream_info.is_replicated
            blobs = BlobStore(jetstream, is_replicated=is_replicated)
            log = EventLog(
                jetstream, blobs, is_replicated=is_replicated, record_sequence=high_water_mark.write_sequence
            )
            yield Bus(log, blobs, QueueManager(jetstream, log, last_sequence), config.url)
        finally:
            with anyio.move_on_after(2, shield=True), suppress(nats.errors.Error, OSError):
                await jetstream.client.close()


def _filter_tls_eof_warning(record: logging.LogRecord) -> bool:
    """Drop the harmless warning that asyncio logs when a server closes a connection upgraded to TLS by nats-py."""
    return "eof_received" not in str(record.msg)


async def _connect_client(jetstream: JetStreamClient, config: BusConfig, server: EmbeddedServer | None) -> None:
    """Connect `jetstream` to `config.url` with unlimited reconnection. Raise BusUnavailableError on failure."""
    client = jetstream.client
    error_messages: list[str] = []

    async def handle_client_error(error: Exception) -> None:
        logger.debug("NATS: %r", error)
        # The last error is not enough: a server that rejects a login closes the connection, and some attempts
        # report only that.
        if str(error) not in error_messages and len(error_messages) < MAX_REPORTED_ERRORS:
            error_messages.append(str(error))
        if server and (client.is_reconnecting or not client.stats["in_msgs"]):
            with suppress(ShipfoldError, OSError):  # The next failed connection attempt calls this handler again.
                await anyio.to_thread.run_sync(server.ensure_running)

    logging.getLogger("asyncio").addFilter(_filter_tls_eof_warning)
    urls = config.url.split(",")
    try:
        with anyio.fail_after(CONNECT_TIMEOUT_SECONDS + len(urls) * 2):
            await client.connect(
                urls,
                error_cb=handle_client_error,
                disconnected_cb=jetstream.handle_disconnect,
                reconnected_cb=jetstream.handle_reconnect,
                max_reconnect_attempts=-1,
                reconnect_time_wait=0.05 if server else 0.2,  # type: ignore[arg-type]
                ping_interval=3,
                max_outstanding_pings=3,
                **config.client_options,
            )
    except (TimeoutError, OSError, ValueError, nats.errors.Error) as error:
        addresses = ", ".join(url.rpartition("@")[2] for url in urls)
        reason = "; ".join(filter(None, error_messages or [str(error)])) or "timed out"
        raise BusUnavailableError(
            f"cannot connect to NATS at {addresses} ({reason}): check NATS_URL, the credentials and NATS_CA"
        ) from error
