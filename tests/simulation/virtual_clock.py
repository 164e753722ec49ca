"""A deterministic event loop whose clock advances directly to the next timer."""

import asyncio
import itertools
import random
import selectors
from contextlib import ExitStack
from unittest.mock import patch

from anyio._backends._asyncio import CancelScope


class _VirtualTimeSelector(selectors.SelectSelector):
    """Advances `current_time` instead of blocking."""

    current_time = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: every task is blocked and no timer is scheduled"
        self.current_time += timeout
        return []


class _VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_VirtualTimeSelector())

    def time(self):
        return self._selector.current_time


def run_deterministically(coroutine_function, seed):
    """Return the result of `coroutine_function()`, with virtual time, sequential ids and `random.seed(seed)`."""
    loop = _VirtualTimeLoop()
    hash_values = itertools.count()
    token_values = itertools.count()
    scope_hashes = {}
    original_enter = CancelScope.__enter__

    # anyio stores tasks and scopes in sets, whose order would otherwise depend on memory addresses.
    class DeterministicTask(asyncio.Task):
        def __init__(self, *arguments, **options):
            self.hash_value = next(hash_values)
            super().__init__(*arguments, **options)

        def __hash__(self):
            return self.hash_value

    def enter_scope(scope):
        scope_hashes[id(scope)] = next(hash_values)
        return original_enter(scope)

    loop.set_task_factory(lambda loop, coroutine, **options: DeterministicTask(coroutine, loop=loop, **options))
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        for patcher in (
            patch.object(CancelScope, "__enter__", enter_scope),
            patch.object(CancelScope, "__hash__", lambda scope: scope_hashes.get(id(scope), 0)),
            patch("time.time", loop.time),
            patch("time.monotonic", loop.time),
            patch("secrets.token_hex", lambda byte_count: f"{next(token_values):0{byte_count * 2}x}"),
        ):
            stack.enter_context(patcher)
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(coroutine_function())
