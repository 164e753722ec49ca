"""Polls one sandbox's memory and disk quotas, and stops its commands when either is exceeded."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from shipfold.actors.sandbox import usage
from shipfold.actors.sandbox.quotas import DiskQuota, MemoryQuota
from shipfold.events.limits import MIB

_MIN_INTERVAL_SECONDS = 0.1
_MAX_INTERVAL_SECONDS = 1.0
_MAX_GROWTH_BYTES_PER_SECOND = 4096 * MIB  # The allocation rate that the polling interval assumes.


class ResourceMonitor:
    """Enforces a sandbox's quotas. Each has a thread, so that a directory walk cannot delay the memory check."""

    def __init__(self, root_pid: int, memory_quota: MemoryQuota, disk_quota: DiskQuota) -> None:
        self.memory_quota = memory_quota
        self._root_pid = root_pid
        self._closed = threading.Event()
        self._stop_callbacks: set[Callable[[str], None]] = set()
        self._callback_lock = threading.Lock()
        self._quota_locks: dict[MemoryQuota | DiskQuota, threading.Lock] = {
            memory_quota: threading.Lock(),
            disk_quota: threading.Lock(),
        }
        for quota in self._quota_locks:
            threading.Thread(target=self._poll_quota, args=[quota], daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    @contextmanager
    def watch_command(self, stop_callback: Callable[[str], None]) -> Iterator[None]:
        """Call `stop_callback` with the error message, from any thread, if a quota is exceeded in the block."""
        with self._callback_lock:
            self._stop_callbacks.add(stop_callback)
        try:
            yield
        finally:
            with self._callback_lock:
                self._stop_callbacks.discard(stop_callback)

    def check_files(self) -> None:
        """Check the files that a command has left, since it may have exited between two polls. This blocks."""
        for quota in self._quota_locks:
            self._enforce_quota(quota, pids=())

    def _poll_quota(self, quota: MemoryQuota | DiskQuota) -> None:
        """Enforce `quota` until `close` is called, polling more often as its headroom shrinks."""
        check_seconds = 0.0
        while True:
            seconds_to_limit = quota.headroom_bytes / _MAX_GROWTH_BYTES_PER_SECOND
            interval = max(_MIN_INTERVAL_SECONDS, seconds_to_limit, check_seconds)
            if self._closed.wait(min(interval, _MAX_INTERVAL_SECONDS)):
                return
            if self._stop_callbacks:
                start_time = time.monotonic()
                self._enforce_quota(quota, usage.list_process_tree(self._root_pid))
                check_seconds = time.monotonic() - start_time

    def _enforce_quota(self, quota: MemoryQuota | DiskQuota, pids: Sequence[int]) -> None:
        """Call every stop callback if `quota` is exceeded."""
        with self._quota_locks[quota]:
            if error_message := quota.check_usage(pids, self._closed):
                with self._callback_lock:
                    for stop_callback in self._stop_callbacks:
                        stop_callback(error_message)
