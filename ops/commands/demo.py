"""Defines the `shipfold demo` command and its options."""

import sys
from pathlib import Path
lazy import secrets
lazy import shlex
lazy import tempfile

import click

from shipfold.events.errors import InvalidInputError
from shipfold.ops.command_options import json_option, wrap_async_command
from shipfold.ops.exit_status import EXIT_SUCCESS
lazy from shipfold.actors.llm.provider_config import REPLAY_MODEL
lazy from shipfold.actors.sandbox import backends
lazy from shipfold.events.project import ProjectRequested
lazy from shipfold.ops import bootstrap, host_state
lazy from shipfold.ops.processes import foreground
lazy from shipfold.ops.specs.sources import load_spec
lazy from shipfold.ops.terminal import print_progress

DEMO_DIRECTORY = Path(__file__).parent.parent / "demo"


@click.command("demo")
@click.option(
    "--dir", "output_directory", type=click.Path(path_type=Path), help="An empty or new directory to build in."
)
@json_option
@wrap_async_command
async def command(output_directory: Path | None, as_json: bool) -> int:
    """Execute a sample run, with no API key or network."""
    repo = (output_directory or Path(tempfile.mkdtemp(prefix="shipfold-demo-"))).resolve()
    if repo.exists() and (not repo.is_dir() or any(repo.iterdir())):
        raise InvalidInputError(f"--dir {repo} is not an empty directory: pass an empty or new one")
    repo.mkdir(parents=True, exist_ok=True)
    print_progress("The model's replies in this demo are recorded, and were written by a model.")
    print_progress("The bus, the five actors, git and the gates are real.\n")

    run_id = secrets.token_hex(4)
    python_executable = Path(sys.executable).resolve()
    # All commands are recorded, so it is safe to run them without a sandbox on a machine that has none.
    sandbox_layer = {"enabled": backends.is_backend_available(), "network": False, "read": [sys.base_prefix]}
    host_state.store_run_settings(
        run_id, {"recording": str(DEMO_DIRECTORY / "replies.toml"), "sandbox": sandbox_layer}
    )
    request = ProjectRequested(
        repo=str(repo),
        spec=load_spec([str(DEMO_DIRECTORY / "spec.md")]),
        workflow="slices",
        gates=f"{shlex.quote(str(python_executable))} -m unittest",
        model=REPLAY_MODEL,
        pool=bootstrap.generate_private_pool_name(),
    )
    async with bootstrap.open_bus() as bus:
        exit_status = await foreground.start_in_foreground(bus, run_id, request, as_json)
    if exit_status == EXIT_SUCCESS:
        print_progress(f"\nPrint the event log:  shipfold events {run_id}")
        print_progress("Open the dashboard:   shipfold ui --open")
        print_progress("To run on a real model, set ANTHROPIC_API_KEY, OPENAI_API_KEY or GEMINI_API_KEY, then:")
        print_progress('  shipfold run spec.md --repo . --gate "pytest -q"')
    return exit_status
