"""Prints the status of a run or of a pending request, as text or JSON."""

import shlex
from textwrap import indent

from shipfold.ops.queries.run_status import RequestStatus
from shipfold.ops.terminal import print_json, print_result
from shipfold.projections.formatting import format_count, format_reserved_spend
from shipfold.projections.reports.status import RunStatus

MAX_REASON_LINES = 30
_LABEL_WIDTH = 10


def print_status(status: RunStatus, as_json: bool) -> None:
    """Print `status` to stdout. The text form omits empty rows."""
    if as_json:
        print_json(status)
    else:
        _print_rows(f"{status.run_id} {status.state}: {status.title}", _build_rows(status))


def print_request_status(status: RequestStatus, as_json: bool) -> None:
    """Print `status`, which describes a request whose run has not started, to stdout."""
    if as_json:
        print_json(status)
        return
    state = "cancelled" if status.state == "cancelled" else "requested"
    rows = {
        "reason": status.reason,
        "repo": status.repo,
        "unserved": ", ".join(status.unserved_roles),
        "next": status.next_command,
    }
    _print_rows(f"{status.run_id} {state}", rows)


def _build_rows(status: RunStatus) -> dict[str, str | None]:
    """Return the text of each row by label."""
    spend = status.spend
    met_count = sum(criterion.met is True for criterion in status.criteria)
    retries = [f"{loop} {retry_count}x (cap {cap})" for loop, (retry_count, cap) in status.rounds.items()]
    reservations = [
        f"{holder}: {' '.join(reservation.paths + reservation.resources)}"
        for holder, reservation in status.reservations.items()
    ]
    reason_label = "report" if status.state == "delivered" else "reason"
    return {
        reason_label: _truncate_reason(status.reason or ""),
        "attempts": "\n".join(status.failed_attempts),
        "repo": status.repo,
        "branch": f"{status.branch} at {status.commit[:10]}" if status.branch and status.commit else None,
        "shipped": status.publication.summary if status.publication else None,
        "deployed": status.url,
        "criteria": f"{met_count} of {len(status.criteria)} met" if status.criteria else None,
        "unverified": "\n".join(status.verification_gaps),
        "merged": ", ".join(status.merged_items),
        "running": ", ".join(status.active_tasks) if status.state == "running" else None,
        "retries": ", ".join(retries),
        "held": "\n".join(reservations),
        "waiting": "\n".join(f"{name} for {reason}" for name, reason in status.wait_reasons.items()),
        "spent": (
            f"{spend.formatted_cost} (budget ${status.budget:g}), "
            f"{format_count(spend.call_count, 'model call')}, {format_count(spend.tokens, 'token')}"
        ),
        "reserved": format_reserved_spend(status.reserved),
        "unserved": ", ".join(status.unserved_roles),
        "diff": _format_diff_command(status),
        "evidence": None if status.state in ("running", "waiting") else f"shipfold report {status.run_id}",
        "next": status.next_command,
    }


def _truncate_reason(reason: str) -> str:
    """Return `reason` without its middle lines if it exceeds MAX_REASON_LINES."""
    lines = reason.splitlines()
    if len(lines) > MAX_REASON_LINES:
        half_count = MAX_REASON_LINES // 2
        lines = [*lines[:half_count], "[... truncated; `--json` prints the full text]", *lines[-half_count:]]
    return "\n".join(lines)


def _format_diff_command(status: RunStatus) -> str | None:
    """Return the command that displays the run's branch, or None if there is no branch."""
    if not status.branch:
        return None
    if not status.repo.startswith("/"):  # For a URL, the branch is in no repository until it is fetched.
        return f"shipfold diff {status.run_id}"
    return f"git -C {shlex.quote(status.repo)} log -p {status.base[:10]}..{status.branch}"


def _print_rows(heading: str, rows: dict[str, str | None]) -> None:
    print_result(heading)
    continuation_indent = " " * (_LABEL_WIDTH + 3)
    for label, text in rows.items():
        if text:
            print_result(f"  {label:<{_LABEL_WIDTH}} {indent(text, continuation_indent).lstrip()}")
