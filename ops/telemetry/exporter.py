"""Exports telemetry of running runs by reading the log. Actors create no spans, so a crash loses none.

One process at a time exports a run: its foreground process, or the process that received the message that
started or resumed it. The export position is stored in the log, so a successor sends only the remainder.
"""

import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any

import anyio

from shipfold.actors.concurrency import unwrap_exception_group
from shipfold.actors.runtime.actor import consume_queue
from shipfold.actors.runtime.run_cache import open_run_log
from shipfold.bus.connection import Bus
from shipfold.bus.log import EventLog
from shipfold.bus.queues import QueueMessage
from shipfold.events import subjects
from shipfold.events.errors import BusUnavailableError, ShipfoldError
from shipfold.ops.telemetry import otel_settings
from shipfold.ops.telemetry.trace_reader import ExportCursor, TraceReader
from shipfold.projections.traces.spans import Signal, TraceIds
lazy from shipfold.ops.telemetry.otlp import OtlpClient

logger = logging.getLogger(__name__)

BATCH_INTERVAL_SECONDS = 0.5
RETRY_INTERVAL_SECONDS = 5
RETRY_TIMEOUT_SECONDS = 3600  # Measured from the time at which the run stopped.
DRAIN_TIMEOUT_SECONDS = 15  # On exit, the maximum wait for a collector that is still accepting exports.
RESPONSE_TIMEOUT_SECONDS = 3  # On exit, an export that has been pending for this long is abandoned.
FIRST_RESPONSE_TIMEOUT_SECONDS = 1.5  # The same, until the first export succeeds.
DRAIN_POLL_INTERVAL_SECONDS = 0.02
TRIGGER_EVENT_TYPES = ("run.started", "run.resumed", "run.cancelled")


class TelemetryExporter:
    """Exports any number of runs through one OtlpClient, which is created for the first batch."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._start_time = time.time()
        self._client: OtlpClient | None = None
        self._send_lock = anyio.Lock()
        self._pending_since: float | None = None  # The start of the first export after the last success.
        self._has_export_succeeded = False
        self._has_last_export_failed = False
        self._has_warned = False
        self._active_run_ids: set[str] = set()
        self._shutdown_requested = anyio.Event()

    async def export_run(self, run_id: str, pool: str | None = None) -> bool:
        """Export `run_id` until shutdown or, if `pool` is given, until the run stops or moves to another pool.

        Return False if the export is incomplete and should be retried.
        """
        if run_id in self._active_run_ids:
            return False
        self._active_run_ids.add(run_id)
        try:
            return await self._export_until_stopped(run_id, pool)
        except BusUnavailableError:
            return False
        except Exception as error:  # A telemetry failure must not stop an actor.
            is_unexpected = not isinstance(error, ShipfoldError)
            logger.warning("run=%s telemetry export failed: %s", run_id, error, exc_info=is_unexpected)
            return True
        finally:
            self._active_run_ids.remove(run_id)

    async def shut_down(self) -> None:
        """Flush the remaining spans, metrics and logs, waiting only while the collector is responsive."""
        self._shutdown_requested.set()
        await self._wait_while_responsive(lambda: bool(self._active_run_ids))
        for run_id in self._active_run_ids:
            self._warn_once(run_id)
        if self._client and not self._pending_since:
            self._pending_since = time.monotonic()
            shutdown_thread = self._client.start_shutdown()
            await self._wait_while_responsive(shutdown_thread.is_alive)

    async def _export_until_stopped(self, run_id: str, pool: str | None) -> bool:
        """Acquire the cursor of `run_id` and export its new signals in batches. Return as `export_run` does."""
        cursor = ExportCursor(self._log, run_id)
        position = await cursor.read_position()
        if pool and not await self._should_pool_export(run_id, pool, has_cursor=bool(cursor.version)):
            return True
        if not await cursor.store_position(position):
            return False
        reader = TraceReader(
            self._log, run_id, position, capture_content=otel_settings.is_content_capture_enabled()
        )
        run = reader.trace.run
        while True:
            is_last_batch = self._shutdown_requested.is_set()
            signals = await reader.read_new_signals()
            if pool and run.state != "running":
                # The reader reads the journals first, so they may have grown before the run stopped.
                signals += await reader.read_new_signals()
            is_stopped = bool(pool) and run.state != "running"
            if pool and run.pool != pool:
                return True
            if signals:
                if not await cursor.is_owner():
                    return True
                deadline = run.update_time + RETRY_TIMEOUT_SECONDS if is_stopped else None
                if not await self._send_with_retry(reader.trace.trace_ids, signals, deadline):
                    return not self._shutdown_requested.is_set()
                if not await cursor.store_position(reader.position):
                    return True
            if is_stopped or is_last_batch:
                return is_stopped
            await self._sleep_unless_shutdown(BATCH_INTERVAL_SECONDS)

    async def _should_pool_export(self, run_id: str, pool: str, *, has_cursor: bool) -> bool:
        """Return whether `run_id` is in `pool`, excluding a never-exported run that stopped before start-up."""
        run_log = open_run_log(self._log, run_id)
        await run_log.apply_new_events()
        run = run_log.state
        stopped_before_start = run.state != "running" and run.update_time < self._start_time
        return run.pool == pool and (has_cursor or not stopped_before_start)

    async def _send_with_retry(self, trace_ids: TraceIds, signals: list[Signal], deadline: float | None) -> bool:
        """Send all of `signals`. Return False if an export fails during shutdown or after Unix time `deadline`."""
        while True:
            sent_count = await self._send_signals(trace_ids, signals)
            signals = signals[sent_count:]
            if not signals:
                return True
            if self._shutdown_requested.is_set() or (deadline is not None and time.time() > deadline):
                return False
            await self._sleep_unless_shutdown(RETRY_INTERVAL_SECONDS)

    async def _send_signals(self, trace_ids: TraceIds, signals: list[Signal]) -> int:
        """Send `signals` in a worker thread, and return the length of the exported prefix."""

        def send_in_thread() -> int:
            # The first use of OtlpClient imports the SDK, which is too slow for the event loop.
            self._client = self._client or OtlpClient()
            self._pending_since = self._pending_since or time.monotonic()
            return self._client.send_signals(trace_ids, signals)

        async with self._send_lock:
            sent_count = await anyio.to_thread.run_sync(send_in_thread, abandon_on_cancel=True)
        self._has_last_export_failed = sent_count < len(signals)
        if self._has_last_export_failed:
            self._warn_once(trace_ids.start_event.run_id)
        else:
            self._pending_since = None
            self._has_export_succeeded = True
        return sent_count

    async def _sleep_unless_shutdown(self, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            await self._shutdown_requested.wait()

    def _warn_once(self, run_id: str) -> None:
        if not self._has_warned:
            logger.warning("cannot export spans to the OTLP collector; run `shipfold trace %s` later", run_id)
        self._has_warned = True

    async def _wait_while_responsive(self, is_busy: Callable[[], bool]) -> None:
        """Wait until `is_busy()` is false, the collector is unavailable or DRAIN_TIMEOUT_SECONDS elapses."""
        with anyio.move_on_after(DRAIN_TIMEOUT_SECONDS):
            while is_busy() and not self._is_collector_unavailable():
                await anyio.sleep(DRAIN_POLL_INTERVAL_SECONDS)  # No event signals the absence of a response.

    def _is_collector_unavailable(self) -> bool:
        """Return whether the last export failed, or the pending export has exceeded its response timeout."""
        if self._pending_since is None:
            return False
        timeout_seconds = (
            RESPONSE_TIMEOUT_SECONDS if self._has_export_succeeded else FIRST_RESPONSE_TIMEOUT_SECONDS
        )
        return self._has_last_export_failed or time.monotonic() - self._pending_since > timeout_seconds


def _check_export_settings() -> bool:
    """Return whether any signal type is enabled. If its protocol is invalid, log a warning and return False."""
    enabled_types = list(filter(otel_settings.is_export_enabled, otel_settings.SIGNAL_TYPES))
    try:
        for signal_type in enabled_types:
            otel_settings.get_otlp_protocol(signal_type)
    except ShipfoldError as error:
        logger.warning("telemetry is disabled: %s", error)
        return False
    return bool(enabled_types)


@asynccontextmanager
async def _run_exporter(
    bus: Bus, export_task: Callable[[TelemetryExporter], Coroutine[Any, Any, object]]
) -> AsyncIterator[None]:
    """If telemetry is enabled, run `export_task` in the background for the duration of the context."""
    if not _check_export_settings():
        yield
        return
    exporter = TelemetryExporter(bus.log)
    with unwrap_exception_group():
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(export_task, exporter)
            yield
            await exporter.shut_down()
            task_group.cancel_scope.cancel()


def export_run_telemetry(bus: Bus, run_id: str) -> AbstractAsyncContextManager[None]:
    """Return a context manager that exports `run_id` in the background."""
    return _run_exporter(bus, lambda exporter: exporter.export_run(run_id))


def export_pool_telemetry(bus: Bus, pool: str) -> AbstractAsyncContextManager[None]:
    """Return a context manager that exports the runs of `pool`, sharing them with the pool's other processes."""

    async def handle_message(exporter: TelemetryExporter, message: QueueMessage) -> None:
        run_id = subjects.parse_run_id(message.subject)
        if not message.subject.endswith(TRIGGER_EVENT_TYPES) or await exporter.export_run(run_id, pool):
            await message.ack()
        else:
            await message.nak(RETRY_INTERVAL_SECONDS)

    async def consume_run_events(exporter: TelemetryExporter) -> None:
        subject_filter = subjects.get_event_type_filter("run.*")
        await consume_queue(bus, f"traces-{pool}", subject_filter, partial(handle_message, exporter))

    return _run_exporter(bus, consume_run_events)
