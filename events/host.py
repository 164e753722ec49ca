"""The events of a host's history, which records the ports and named resources held by the tasks of all runs."""

from msgspec import field

from shipfold.events.base import Event, InvalidMessageSkipped


class ResourcesRequested(Event, frozen=True, tag="resources.wanted"):
    """A claim. Ports are granted immediately; named resources, when no earlier active claim includes any."""

    run_id: str = field(name="run")
    task_id: str = field(name="task")
    pid: int
    process_start_time: float = field(name="born")  # Detects reuse of `pid`.
    ports: tuple[int, ...]
    resource_names: tuple[str, ...] = field(default=(), name="names")


class ResourcesReleased(Event, frozen=True, tag="resources.released"):
    """Ends a claim."""

    claim_id: str = field(name="claim")  # The id of a ResourcesRequested event.
    is_host_idle: bool = field(default=False, name="idle")  # No claim remains, so a fold can start here.


HostEvent = ResourcesRequested | ResourcesReleased | InvalidMessageSkipped
