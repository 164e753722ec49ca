"""The expected errors, one class for each way in which they are handled. Any other exception is a bug."""


class ShipfoldError(Exception):
    """Base class. The message states the cause and the remedy, so it is printed without a traceback."""


class InvalidInputError(ShipfoldError):
    """The user's spec, repository, settings or command line is invalid."""


class TransientError(ShipfoldError):
    """An external dependency failed. The task is retried after a backoff, without using a round."""

    def __init__(self, reason: str, retry_after_seconds: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after_seconds = retry_after_seconds


class HaltError(ShipfoldError):
    """The run cannot continue without user action. `resume_flags` are the suggested `shipfold resume` flags."""

    def __init__(self, reason: str, resume_flags: str = "") -> None:
        super().__init__(reason)
        self.resume_flags = resume_flags


class AppendConflictError(ShipfoldError):
    """A conditional append failed because another writer appended to the history first."""


class ClaimLostError(ShipfoldError):
    """Another worker has claimed the task."""


class WrongHostError(ShipfoldError):
    """The task requires a repository that is on another host."""


class BusUnavailableError(TransientError):
    """The event log is temporarily unreadable or unwritable."""


class StoreCorruptedError(ShipfoldError):
    """Stored events or blobs are missing or corrupted."""


class UnsupportedFormatError(ShipfoldError):
    """An event has a format version that is newer than this release supports."""
