"""Measures the memory and disk space that a sandbox uses, from outside it.

Address-space rlimits are unsuitable: Node.js, Go, the JVM and Chromium reserve far more than they touch.
"""

import os
import re
import stat
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from shipfold.events.limits import KIB

SHARED_MEMORY_DIRECTORY = Path("/dev/shm")
INODE_BYTES = 4 * KIB  # The minimum that one file counts for, so that empty files are limited too.

_PROC_FIELD = re.compile(r"^(\w+):\s+(\d+) kB$", re.MULTILINE)
_WRITABLE_TMPFS = re.compile(r"^\d+ \d+ (\d+):(\d+) \S+ (\S+) rw\b.* - tmpfs ", re.MULTILINE)


def list_process_tree(root_pid: int) -> list[int]:
    """Return `root_pid` and then its descendants, or an empty list if it has exited."""
    with suppress(psutil.Error):
        return [root_pid, *(child.pid for child in psutil.Process(root_pid).children(recursive=True))]
    return []


def measure_process_memory(pids: Iterable[int], *, proportional: bool) -> tuple[int, int]:
    """Return the bytes of private memory, swap included, and of mapped shared memory. File caches do not count.

    With `proportional`, a page that several processes share counts once. That is slower: it walks page tables.
    """
    private_bytes = shared_bytes = 0
    for pid in pids:
        if sys.platform != "linux":
            with suppress(psutil.Error):
                private_bytes += psutil.Process(pid).memory_info().rss
            continue
        fields = _read_proc_fields(pid, "smaps_rollup") if proportional else Counter[str]()
        if "Pss_Anon" in fields:
            private_bytes += fields["Pss_Anon"] + fields["SwapPss"]
            shared_bytes += fields["Pss_Shmem"]
        else:  # Also for a process that is not dumpable, whose page tables cannot be read.
            fields = _read_proc_fields(pid, "status")
            private_bytes += fields["RssAnon"] + fields["VmSwap"]
            shared_bytes += fields["RssShmem"]
    return private_bytes, shared_bytes


def find_private_tmpfs(pids: Iterable[int]) -> dict[int, Path]:
    """Return, by device, a path to each writable tmpfs that one of `pids` has mounted and this process has not."""
    host_devices = dict(_list_tmpfs_mounts(os.getpid()))
    mounts: dict[int, Path] = {}
    for pid in pids:
        for device, path in _list_tmpfs_mounts(pid):
            with suppress(OSError):
                if device not in host_devices and path.stat().st_dev == device:
                    mounts.setdefault(device, path)
    return mounts


def measure_file_system(path: Path) -> int:
    """Return the bytes in use on the whole file system of `path`, with INODE_BYTES for each inode."""
    with suppress(OSError):
        status = os.statvfs(path)
        inode_count = status.f_files - status.f_ffree
        return (status.f_blocks - status.f_bfree) * status.f_frsize + inode_count * INODE_BYTES
    return 0


def measure_unlinked_files(pids: Iterable[int]) -> tuple[Counter[int], int]:
    """Return the bytes in deleted files that `pids` hold open, by device, and the bytes in their memfds."""
    bytes_by_device = Counter[int]()
    memfd_bytes = 0
    visited_inodes = set[tuple[int, int]]()
    for entry in (entry for pid in pids for entry in _scan_directory(f"/proc/{pid}/fd")):
        with suppress(OSError):
            target = os.readlink(entry.path)
            if not target.endswith(" (deleted)"):
                continue
            status = entry.stat()
            inode = (status.st_dev, status.st_ino)
            if status.st_nlink or inode in visited_inodes:
                continue
            visited_inodes.add(inode)
            if target.startswith("/memfd:"):
                memfd_bytes += status.st_blocks * 512
            else:
                bytes_by_device[status.st_dev] += status.st_blocks * 512
    return bytes_by_device, memfd_bytes


def measure_written_files(roots: Iterable[Path], since_ns: int, cancelled: threading.Event) -> int:
    """Return the bytes allocated to this user's files under `roots` that have changed since `since_ns`.

    Symlinks are not followed, and hard links count once. The walk ends early when `cancelled` is set.
    """
    total_bytes = 0
    visited_inodes = set[tuple[int, int]]()
    user_id = os.geteuid()
    pending = [os.path.realpath(root) for root in roots]
    while pending and not cancelled.is_set():
        path = pending.pop()
        with suppress(OSError):
            status = os.lstat(path)
            inode = (status.st_dev, status.st_ino)
            if inode in visited_inodes:
                continue
            is_directory = stat.S_ISDIR(status.st_mode)
            if is_directory or status.st_nlink > 1:
                visited_inodes.add(inode)
            if status.st_ctime_ns >= since_ns and status.st_uid == user_id:
                total_bytes += max(status.st_blocks * 512, INODE_BYTES)
            if is_directory:
                pending += (entry.path for entry in _scan_directory(path))
    return total_bytes


def _scan_directory(path: str) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(path) as entries:
        return list(entries)
    return []


def _read_proc_file(pid: int, name: str) -> str:
    with suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    return ""


def _read_proc_fields(pid: int, name: str) -> Counter[str]:
    """Return the sizes in /proc/`pid`/`name`, in bytes by field name."""
    return Counter({key: int(value) * KIB for key, value in _PROC_FIELD.findall(_read_proc_file(pid, name))})


def _list_tmpfs_mounts(pid: int) -> Iterator[tuple[int, Path]]:
    """Yield the device and a path, valid in this process, of each writable tmpfs that `pid` has mounted."""
    for major, minor, mount_point in _WRITABLE_TMPFS.findall(_read_proc_file(pid, "mountinfo")):
        yield os.makedev(int(major), int(minor)), Path(f"/proc/{pid}/root{mount_point}")
