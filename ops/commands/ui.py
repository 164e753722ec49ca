"""Defines the `shipfold ui` command and its options."""

import gc

import click

from shipfold.ops.command_options import json_option, wrap_async_command
lazy from shipfold.ops import bootstrap
lazy from shipfold.ops.dashboard.server import serve_dashboard
lazy from shipfold.ops.processes.signals import wait_for_termination_signal
lazy from shipfold.ops.terminal import print_json, print_progress, print_result

_GC_ALLOCATION_THRESHOLD = 100_000


@click.command("ui")
@click.option("--port", type=click.IntRange(0, 65535), help="The port (default: 7447, or else any free port).")
@click.option("--open", "open_browser", is_flag=True, help="Open the dashboard in your browser.")
@json_option
@wrap_async_command
async def command(port: int | None, open_browser: bool, as_json: bool) -> None:
    """Serve a live dashboard of all runs. It listens only on the loopback interface."""
    async with bootstrap.open_bus() as bus, serve_dashboard(bus, port) as url:
        # Folding a long run allocates many long-lived objects, so frequent garbage collection frees nothing.
        gc.freeze()
        gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
        if as_json:
            print_json({"url": url})
        else:
            print_result(url)
        print_progress("Anyone with this URL can control your runs. Ctrl-C stops the dashboard; runs continue.")
        if open_browser:
            click.launch(url)
        await wait_for_termination_signal()
