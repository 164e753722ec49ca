"""Waits for the signals that request a graceful shutdown."""

import signal

import anyio


async def wait_for_termination_signal() -> None:
    """Return when this process receives SIGINT or SIGTERM."""
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        await anext(signals)
