"""The public request API: the message that a NATS client publishes to start a run, and its rejection."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from shipfold.events.base import Event, InvalidMessageSkipped
from shipfold.events.errors import InvalidInputError
from shipfold.events.settings import HostRequirements, PositiveFloat
from shipfold.events.value_objects import Spec, compute_digest
from shipfold.events.workflow import Workflow

TOKEN_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}\Z"
SubjectToken = Annotated[str, Meta(pattern=TOKEN_PATTERN)]


class ProjectRequested(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A run request. `shipfold submit` sends `spec` and `workflow` parsed; other clients send them as text."""

    repo: Annotated[str, Meta(min_length=1)]
    spec: str | Spec
    id: SubjectToken | None = None
    base: str | None = None
    workflow: str | Workflow | None = None
    gates: tuple[str, ...] | str = ()
    model: str | None = None
    budget: PositiveFloat | None = None
    pool: SubjectToken = "default"
    follows: SubjectToken | None = None  # The id of an earlier run whose commits and criteria this run inherits.
    existing: bool = False  # If true, a host that lacks `repo` requeues the request instead of creating it.
    settings: dict[str, Any] = field(default_factory=dict)
    acceptance: dict[str, bytes] = field(default_factory=dict)  # Test files by project path; base64 in JSON.
    hide_acceptance: bool = False
    host_settings: HostRequirements = field(default_factory=dict)  # A host that lacks one rejects the request.


class ProjectRejected(Event, frozen=True, tag="project.rejected"):
    """A request was rejected, and no run was started."""

    run_id: str = field(name="run")
    reason: str
    # The request's stream sequence number, because a corrected request can reuse the run id.
    request_sequence: int = field(default=0, name="request")


ProjectEvent = ProjectRejected | InvalidMessageSkipped


class _RequestHeader(Struct):
    """The `id` field of a request, decodable even if the other fields are invalid."""

    id: SubjectToken


def get_requested_run_id(data: bytes, sequence: int) -> str:
    """Return the run id in the request `data`. If it has no valid id, derive one from `data` and `sequence`."""
    try:
        return msgspec.json.decode(data, type=_RequestHeader).id
    except ValueError, RecursionError:
        return compute_digest(str(sequence), data.hex())[:10]


def decode_request(data: bytes) -> ProjectRequested:
    """Decode `data` as a run request. Raises InvalidInputError if it is malformed."""
    try:
        return msgspec.json.decode(data, type=ProjectRequested)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"invalid run request: {error}") from error
