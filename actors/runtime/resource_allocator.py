"""Allocates ports and named resources to tasks, across all runs and processes of a host."""

import os
import random
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import anyio
import psutil

from shipfold.bus.history import History
from shipfold.bus.log import EventLog
from shipfold.events import subjects
from shipfold.events.errors import BusUnavailableError, TransientError
from shipfold.events.host import HostEvent, ResourcesRequested
from shipfold.events.limits import PORTS_PER_TASK, TASK_PORT_RANGE
from shipfold.projections.state.host_resources import HostResourceState, apply_host_event

RELEASE_TIMEOUT_SECONDS = 2

type HostHistory = History[HostEvent, HostResourceState]


async def read_host_resources(log: EventLog, host_id: str) -> HostResourceState:
    """Return the claims of live processes on `host_id`, which must be this host. Appends no events."""
    claims = (await _load_history(log, host_id)).state.active_claims
    return HostResourceState({claim_id: claim for claim_id, claim in claims.items() if is_claimant_alive(claim)})


def is_claimant_alive(claim: ResourcesRequested) -> bool:
    """Return whether the process that made `claim` is running. The start time detects a reused pid."""
    try:
        process = psutil.Process(claim.pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        return abs(_get_process_start_time(process) - claim.process_start_time) < 1
    except psutil.NoSuchProcess:
        return False


@dataclass
class _ClaimRequest:
    """One task's request for resources, from before it is appended until it is released."""

    history: HostHistory
    run_id: str
    task_id: str
    resource_names: tuple[str, ...]
    ports: tuple[int, ...] = ()
    claim: ResourcesRequested | None = None

    async def append_claim(self) -> ResourcesRequested:
        await self.history.append_with_retry(self._build_event)
        self.claim = self._find_claim()
        assert self.claim
        return self.claim

    async def release_claim(self) -> None:
        if self.claim is None:  # The append was interrupted, but the server may have stored the event.
            await self.history.apply_new_events()
        if claim := self.claim or self._find_claim():
            await _append_release(self.history, claim)

    def _build_event(self, state: HostResourceState) -> ResourcesRequested:
        self.ports = _find_free_ports(state)
        start_time = _get_process_start_time(psutil.Process())
        return ResourcesRequested(
            self.run_id, self.task_id, os.getpid(), start_time, self.ports, self.resource_names
        )

    def _find_claim(self) -> ResourcesRequested | None:
        expected = (self.run_id, self.task_id, os.getpid(), self.ports)
        for claim in self.history.state.active_claims.values():
            if (claim.run_id, claim.task_id, claim.pid, claim.ports) == expected:
                return claim
        return None


class ResourceAllocator:
    """Claims and releases resources for the tasks of this process."""

    def __init__(self, log: EventLog, host_id: str) -> None:
        self._log = log
        self._host_id = host_id
        self._history: HostHistory | None = None
        self._history_lock = anyio.Lock()
        self._pending_releases: list[_ClaimRequest] = []
        self._pending_release_count = anyio.Semaphore(0)

    @asynccontextmanager
    async def acquire_resources(
        self,
        run_id: str,
        task_id: str,
        resource_names: tuple[str, ...],
        before_waiting: Callable[[], Awaitable[None]],
    ) -> AsyncIterator[tuple[int, ...]]:
        """Hold `resource_names` and a range of ports for the duration of the block, and yield the ports.

        If an earlier claim has any of `resource_names`, call `before_waiting` and wait for its release.
        """
        history = await self._get_history()
        request = _ClaimRequest(history, run_id, task_id, resource_names)
        try:
            claim = await request.append_claim()
            if history.state.list_blocking_claims(claim):
                await before_waiting()
                await self._wait_until_granted(history, claim)
            yield claim.ports
        finally:
            is_released = False
            with anyio.move_on_after(RELEASE_TIMEOUT_SECONDS, shield=True), suppress(BusUnavailableError):
                await request.release_claim()
                is_released = True
            if not is_released:
                self._pending_releases.append(request)
                self._pending_release_count.release()

    async def retry_pending_releases(self) -> None:
        """Retry releases that failed during a bus outage, until cancelled.

        Other processes honour a claim for as long as its process is alive, so no release may be lost.
        """
        while True:
            await self._pending_release_count.acquire()
            request = self._pending_releases.pop(0)
            while True:
                with suppress(BusUnavailableError):
                    await request.release_claim()
                    break
                await anyio.sleep(1)

    async def _get_history(self) -> HostHistory:
        """Return the host's history. The first call loads it and releases the claims of dead processes."""
        async with self._history_lock:
            if self._history is None:
                history = await _load_history(self._log, self._host_id)
                await _release_stale_claims(history, list(history.state.active_claims.values()))
                self._history = history
            return self._history

    async def _wait_until_granted(self, history: HostHistory, claim: ResourcesRequested) -> None:
        async with self._log.subscribe_to_changes(history.subject_filter) as notifier:
            await history.apply_new_events()
            while blocking_claims := history.state.list_blocking_claims(claim):
                if not await _release_stale_claims(history, blocking_claims):
                    await notifier.wait_for_change()
                    await history.apply_new_events()


async def _load_history(log: EventLog, host_id: str) -> HostHistory:
    """Fold the host's events since it was last idle, so that finished runs add no cost."""
    address = subjects.get_host_address(host_id)
    history = History(log, address, HostResourceState(), apply_host_event)
    if idle_message := await log.find_last_message(subjects.get_host_idle_subject(host_id)):
        idle_entry, *_ = await log.read_messages(idle_message.subject, idle_message.sequence - 1)
        history.version = idle_entry.sequence
        history.event_count = address.decode_event(idle_entry.data).position
    await history.apply_new_events()
    return history


async def _release_stale_claims(history: HostHistory, claims: list[ResourcesRequested]) -> bool:
    """Release each of `claims` whose process is dead. Return whether there was any."""
    stale_claims = [claim for claim in claims if not is_claimant_alive(claim)]
    for claim in stale_claims:
        await _append_release(history, claim)
    return bool(stale_claims)


async def _append_release(history: HostHistory, claim: ResourcesRequested) -> None:
    await history.append_with_retry(lambda state: state.build_release_event(claim.id))


def _get_process_start_time(process: psutil.Process) -> float:
    """Return the start time in seconds since boot, which is unaffected by changes to the system clock."""
    return process.create_time() - psutil.boot_time()


def _find_free_ports(state: HostResourceState) -> tuple[int, ...]:
    """Return a range of ports that is neither claimed nor bound. Raises TransientError if there is none.

    The search starts at a random offset, because other home directories on this machine use the same range.
    """
    claimed_start_ports = {claim.ports[0] for claim in state.active_claims.values()}
    start_ports = TASK_PORT_RANGE[::PORTS_PER_TASK]
    offset = random.randrange(len(start_ports))
    for start_port in (*start_ports[offset:], *start_ports[:offset]):
        ports = tuple(range(start_port, start_port + PORTS_PER_TASK))
        if start_port not in claimed_start_ports and all(map(_is_port_free, ports)):
            return ports
    raise TransientError(f"no free ports in the range {TASK_PORT_RANGE.start}-{TASK_PORT_RANGE.stop - 1}")


def _is_port_free(port: int) -> bool:
    with socket.socket() as probe_socket:
        try:
            probe_socket.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
