"""Builds a run request from command-line options."""

import secrets
from pathlib import Path
from typing import Any

from shipfold.actors.git import repository
from shipfold.events.project import ProjectRequested
from shipfold.events.settings import Settings
from shipfold.ops import bootstrap, host_state, host_validation
from shipfold.ops.runs import acceptance_files, follow_up
from shipfold.ops.runs.input_secrets import mask_gates
from shipfold.ops.settings import config, host_requirements
from shipfold.ops.settings.flags import build_flag_layer
from shipfold.ops.specs.trackers import load_spec_with_issues
from shipfold.ops.workflows import loader


async def build_request(options: dict[str, Any], pool: str) -> tuple[str, ProjectRequested]:
    """Return a new run id and the request for `options`, the values of the flags in `add_request_flags`.

    Host settings among the flags are stored on this host, and are not part of the request.
    """
    repo = options["repo"]
    previous_run_id = options["follows"]
    flags = build_flag_layer(options)
    if previous_run_id:
        async with bootstrap.open_bus() as bus:
            previous_run = await follow_up.load_previous_run(bus, previous_run_id)
        previous_run_id = previous_run.id
        if repo == "." and previous_run.start_event.host:
            package = previous_run.start_event.package
            repo = str(Path(previous_run.start_event.repo, package.directory if package else ""))
        host_validation.require_settings(previous_run, flags)
        flags = config.merge_layers(host_state.read_follow_up_settings(previous_run.id), flags)
    flags = mask_gates(flags)
    if repository.is_url(repo):
        # The planner validates the URL too, but `submit` stores the request before a planner reads it.
        repository.validate_url(repo)
    spec = await load_spec_with_issues(options["specs"], options["messages"], repo, options["attached_paths"])
    workflow_name = options["workflow"] or flags.get("workflow")
    workflow = loader.load_workflow(workflow_name, Path.cwd()) if workflow_name else None

    local_path = None
    root = None
    if not repository.is_url(repo):
        local_path = Path(repo).expanduser().resolve()
        root = await repository.find_repository_root(local_path)
        if not root:
            local_path.parent.mkdir(parents=True, exist_ok=True)
    acceptance = acceptance_files.read_acceptance_files(options["acceptance"], root or local_path)

    run_id = secrets.token_hex(4)
    host_state.store_run_settings(run_id, flags)
    host_state.mark_run_as_owned(run_id, {"ship": {"ways": ["merge"]}} if options["autonomous"] else {})
    return run_id, ProjectRequested(
        repo=str(local_path or repo),
        spec=spec,
        id=run_id,
        base=options["base"],
        workflow=workflow,
        pool=pool,
        existing=bool(root),
        follows=previous_run_id,
        settings=config.filter_layer(flags, Settings),
        acceptance=acceptance,
        hide_acceptance=options["hide_acceptance"],
        host_settings=host_requirements.describe_layer(flags, options["gates"]),
    )
