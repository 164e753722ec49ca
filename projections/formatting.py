"""Formats counts, durations and costs for display."""

from shipfold.events.value_objects import Spend


def format_count(number: int, noun: str) -> str:
    """Return `number` followed by `noun`, pluralized unless `number` is 1."""
    suffix = "" if number == 1 else "s"
    return f"{number:,} {noun}{suffix}"


def format_duration(seconds: float) -> str:
    """Format `seconds` with at most two units, such as `1.5s`, `42s`, `3m 07s` or `2h 05m`."""
    if seconds < 10:
        return f"{seconds:.1f}s"
    total_minutes, remaining_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(total_minutes, 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    if minutes:
        return f"{minutes}m {remaining_seconds:02}s"
    return f"{remaining_seconds}s"


def format_reserved_spend(reserved: Spend) -> str:
    """Return the upper bound that `reserved` holds for model calls in flight, or "" if there is none."""
    if not reserved.call_count:
        return ""
    if reserved.unpriced_call_count and reserved.tokens:
        amount = format_count(reserved.tokens, "token")
    else:
        amount = reserved.formatted_cost
    return f"{amount} for {format_count(reserved.call_count, 'call')} in flight"
