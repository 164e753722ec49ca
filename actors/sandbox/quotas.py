"""Decides whether a sandbox has exceeded `sandbox.memory_mb` or `sandbox.disk_mb`."""

import os
import shutil
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from shipfold.actors.sandbox import usage
from shipfold.events.limits import DEFAULT_DISK_BYTES, MIB

_CLOCK_TOLERANCE_NS = 12_000_000  # File timestamps lag the clock by up to one kernel tick.
_MIN_WALK_INTERVAL_SECONDS = 10
_WALK_INTERVAL_FACTOR = 100  # Periodic walks take at most 1% of the time.
_OVER_LIMIT_GROWTH_BYTES = MIB  # Allowed after the limit is exceeded, so that a command can delete files.


class MemoryQuota:
    """The memory of one process tree, with the memory-backed files that it has created."""

    def __init__(self, limit_mb: int | None, root_pid: int) -> None:
        self.limit_bytes = limit_mb * MIB if limit_mb else psutil.virtual_memory().total // 2
        self.headroom_bytes = self.limit_bytes
        self.requires_restart = False  # Only a new sandbox releases the files that exceeded the limit.
        self._root_pid = root_pid
        # No clock tolerance: it would count the file for which the previous sandbox has just been stopped.
        self._start_ns = time.time_ns()
        self._private_tmpfs: dict[int, Path] | None = None

    def check_usage(self, pids: Sequence[int], cancelled: threading.Event) -> str:
        """Return the error message if the limit is exceeded, and an empty string otherwise.

        With no `pids`, only files are measured.
        """
        unlinked_bytes, memfd_bytes = usage.measure_unlinked_files(pids)
        tmpfs_bytes = self._measure_private_tmpfs(pids)
        if tmpfs_bytes is None:
            tmpfs_bytes = self._measure_host_shared_memory(unlinked_bytes, cancelled)
        for proportional in (False, True):  # The first measurement is a cheap upper bound.
            private_bytes, shared_bytes = usage.measure_process_memory(pids, proportional=proportional)
            # Mapped shared memory usually is one of those files, so adding both would count it twice.
            self.headroom_bytes = self.limit_bytes - private_bytes - max(shared_bytes, tmpfs_bytes + memfd_bytes)
            if self.headroom_bytes >= 0:
                return ""
        self.requires_restart |= tmpfs_bytes > self.limit_bytes // 4
        return (
            f"stopped for using more than {self.limit_bytes // MIB} MiB of memory, in-memory files included; "
            "the setting sandbox.memory_mb sets that limit"
        )

    def _measure_private_tmpfs(self, pids: Sequence[int]) -> int | None:
        """Return the bytes in use on the sandbox's private tmpfs mounts, or None if it has none."""
        mounts = self._private_tmpfs
        if mounts is None:
            # The first two processes are the backend's launcher and the supervisor, which outlive all commands.
            mounts = usage.find_private_tmpfs((pids or usage.list_process_tree(self._root_pid))[:2])
            if not pids:  # A command has exited, so the sandbox's mounts are final.
                self._private_tmpfs = mounts
        return sum(map(usage.measure_file_system, mounts.values())) if mounts else None

    def _measure_host_shared_memory(self, unlinked_bytes: dict[int, int], cancelled: threading.Event) -> int:
        """Return the bytes written to the host's /dev/shm since the sandbox started, even to deleted files."""
        directory = usage.SHARED_MEMORY_DIRECTORY
        if not directory.is_dir():
            return 0
        linked_bytes = usage.measure_written_files([directory], self._start_ns, cancelled)
        return linked_bytes + unlinked_bytes.get(directory.stat().st_dev, 0)


class DiskQuota:
    """The files written under `roots` since this object was created.

    Walking `roots` is slow, so it is done only when the file systems have grown by enough to exceed the limit,
    and periodically, because another program's deletions can hide that growth.
    """

    def __init__(self, limit_mb: int | None, roots: Sequence[Path]) -> None:
        self._roots = [root for root in roots if root.is_dir() or root.is_file()]
        self._root_by_device = {os.stat(root).st_dev: root for root in reversed(self._roots)}
        free_bytes = [shutil.disk_usage(root).free for root in self._roots[:1]]
        default_bytes = min([DEFAULT_DISK_BYTES, *(size // 2 for size in free_bytes)])
        self.limit_bytes = limit_mb * MIB if limit_mb else default_bytes
        self._start_ns = time.time_ns() - _CLOCK_TOLERANCE_NS
        self._file_system_bytes = self._measure_file_systems()
        self._walked_bytes = 0
        self._growth_bytes = 0
        self._next_walk_time = time.monotonic() + _MIN_WALK_INTERVAL_SECONDS

    @property
    def headroom_bytes(self) -> int:
        """A lower bound, which takes all growth of the file systems since the last walk to be the sandbox's."""
        return self.limit_bytes - self._walked_bytes - self._growth_bytes

    def check_usage(self, pids: Sequence[int], cancelled: threading.Event) -> str:
        """Return the error message if usage has grown past the limit, and an empty string otherwise."""
        threshold_bytes = self.limit_bytes
        if self._walked_bytes > self.limit_bytes:
            threshold_bytes = self._walked_bytes + _OVER_LIMIT_GROWTH_BYTES
        previous_bytes = self._file_system_bytes
        self._file_system_bytes = self._measure_file_systems()
        for device, used_bytes in self._file_system_bytes.items():
            self._growth_bytes += max(0, used_bytes - previous_bytes[device])
        unlinked_bytes, _ = usage.measure_unlinked_files(pids)
        open_bytes = sum(unlinked_bytes[device] for device in self._root_by_device)
        start_time = time.monotonic()
        if self.headroom_bytes < open_bytes or start_time >= self._next_walk_time:
            walked_bytes = usage.measure_written_files(self._roots, self._start_ns, cancelled)
            if cancelled.is_set():
                return ""
            self._walked_bytes = walked_bytes
            self._growth_bytes = 0
            interval = (time.monotonic() - start_time) * _WALK_INTERVAL_FACTOR
            self._next_walk_time = time.monotonic() + max(interval, _MIN_WALK_INTERVAL_SECONDS)
        if self._walked_bytes + open_bytes <= threshold_bytes:
            return ""
        return (
            f"stopped for writing more than {self.limit_bytes // MIB} MiB to disk; "
            "the setting sandbox.disk_mb sets that limit"
        )

    def _measure_file_systems(self) -> dict[int, int]:
        return {device: usage.measure_file_system(root) for device, root in self._root_by_device.items()}
