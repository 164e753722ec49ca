"""Task group helpers that raise plain exceptions, so that callers can catch them by type."""

from collections.abc import Awaitable, Iterator
from contextlib import contextmanager

import anyio


@contextmanager
def unwrap_exception_group() -> Iterator[None]:
    """Catch an exception group and raise its first leaf exception instead."""
    try:
        yield
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from error.__cause__


async def run_until[T](operation: Awaitable[T], *, until: Awaitable[object]) -> T | None:
    """Await `operation` and `until` concurrently, and cancel the other when either completes.

    Return the result of `operation`, or None if it was cancelled.
    """
    result = None
    with unwrap_exception_group():
        async with anyio.create_task_group() as task_group:

            async def cancel_on_completion() -> None:
                await until
                task_group.cancel_scope.cancel()

            task_group.start_soon(cancel_on_completion)
            result = await operation
            task_group.cancel_scope.cancel()
    return result
