"""The exit statuses of the `shipfold` command."""

lazy from shipfold.projections.reports.status import RunStatus

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_INVALID_INPUT = 2
EXIT_INTERRUPTED = 130

EXIT_STATUS_BY_STATE = {
    "delivered": EXIT_SUCCESS,
    "halted": 3,
    "cancelled": 3,
    "waiting": 4,
    "unverified": 5,
    "running": EXIT_INTERRUPTED,
}


def get_exit_status(status: RunStatus) -> int:
    """Return the exit status of a command that leaves its run in `status`."""
    if status.is_bug and status.state == "halted":
        return EXIT_FAILURE
    return EXIT_STATUS_BY_STATE[status.state]
