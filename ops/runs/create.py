"""Builds a run's start event from a request: imports the base commit and resolves spec, workflow and settings."""

from functools import partial
from pathlib import Path

from msgspec import to_builtins
from msgspec.structs import replace

from shipfold.actors import planner
from shipfold.actors.delivery import publish
from shipfold.actors.git import repository
from shipfold.actors.git.branch_names import validate_branch_template
from shipfold.actors.git.cli import check_git_version, run_git
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.host_config import Host, HostSettings
from shipfold.actors.sandbox import backends
from shipfold.bus.connection import Bus
from shipfold.events.errors import HaltError, InvalidInputError, WrongHostError
from shipfold.events.project import ProjectRequested
from shipfold.events.run import RunStarted
from shipfold.events.settings import Settings
from shipfold.events.value_objects import Spec, SpecFile
from shipfold.events.workflow import Workflow
from shipfold.ops import bootstrap, host_state
from shipfold.ops.runs import acceptance_files, follow_up, package_scope, run_requirements
from shipfold.ops.runs.base_import import import_run_base
from shipfold.ops.runs.input_secrets import mask_configured_gates, redact_input
from shipfold.ops.settings import config, default_models, mcp_file, project_directory, trust
from shipfold.ops.settings.config import CONFIG_FILE_NAME, SettingsLayer
from shipfold.ops.settings.repaired_gates import apply_stored_repair
from shipfold.ops.specs.reader import parse_spec
from shipfold.ops.text_files import decode_text, parse_toml
from shipfold.ops.workflows import approval_stages, loader, validation
from shipfold.ops.workflows.options import validate_options


async def create_run(bus: Bus, run_id: str, request: ProjectRequested) -> None:
    """Start the run `run_id` from `request` on this host, without the request queue."""
    await planner.start_run(bus, partial(build_start_event, bus, bootstrap.create_host()), run_id, request)


async def build_start_event(
    bus: Bus, host: Host, run_id: str, request: ProjectRequested, traceparent: str
) -> RunStarted:
    """Validate `request`, import its base commit and return the `run.started` event for `run_id`.

    Raises InvalidInputError for an invalid request, and WrongHostError if `host` lacks the repository or a
    required host setting.
    """
    await check_git_version()
    spec = _parse_request_spec(request)
    request_layer = _build_request_layer(request)
    previous_run = None
    if request.follows:
        previous_run = await follow_up.load_previous_run(bus, request.follows)
        spec = follow_up.build_follow_up_spec(previous_run, spec)
        request = await follow_up.resolve_follow_up_base(previous_run, request)

    store = CommitStore(host.get_run_directory(run_id), bus.blobs)
    local_root = None
    if not repository.is_url(request.repo):
        local_root = await _find_or_create_repository(Path(request.repo), must_exist=request.existing)
    base, history_blob = await import_run_base(bus.blobs, host, store, request, local_root)
    repo = str(local_root or request.repo)

    paths = await store.list_files(base.commit)
    package_directory = gate_directory = ""
    if local_root:
        package_directory = package_scope.find_committed_package(local_root, Path(request.repo), paths)
        project_layer, gate_directory = project_directory.load_trusted_layer(local_root, package_directory)
    else:
        project_layer = await _load_committed_layer(store, base.commit)
        trust.require_trust(repo, project_layer)
    mcp_layer, mcp_notices = await _load_mcp_file(local_root, store, base.commit)
    host_state.store_run_settings(run_id, config.merge_layers(mcp_layer, project_layer), from_repository=True)
    requirements = run_requirements.check_request(host, run_id, request, previous_run)
    _require_sandbox(host.load_settings(run_id))

    layer = config.merge_layers(config.load_user_layer(), project_layer, request_layer)
    if previous_run and not layer.get("gates", {}).get("test"):
        layer = config.merge_layers({"gates": to_builtins(previous_run.gates)}, layer)
        if package_directory and previous_run.start_event.package:
            gate_directory = previous_run.start_event.package.gate_directory
    gates, gate_directory = await package_scope.resolve_gates(
        layer.get("gates", {}), package_directory, gate_directory, store, base.commit
    )
    package = None
    if local_root and package_directory:
        package = await package_scope.build_package(
            run_id, local_root, package_directory, gate_directory, store, base.commit
        )
    resolved = apply_stored_repair(repo, gates, layer.get("gates", {}))
    layer["gates"] = await mask_configured_gates(run_id, resolved.gates, store, base.commit)
    spec = await redact_input(spec, run_id, repo, base.commit)

    workflow = _resolve_workflow(
        request.workflow or request_layer.get("workflow"),
        layer.get("workflow"),
        _get_workflow_directory(local_root, project_layer),
    )
    settings = config.convert_layer(layer, Settings)
    config.validate_services(settings)
    config.validate_gates(settings.gates, "the gates inherited with --from")
    base_branch = base.branch or (previous_run.start_event.base_branch if previous_run else "")
    host_settings = host.load_settings(run_id)
    await publish.validate_publish_settings(host_settings, workflow, local_root, base_branch)
    validate_options(workflow, settings.options)
    start_event = RunStarted(
        run_id=run_id,
        repo=repo,
        base=base.commit,
        spec=acceptance_files.attach_visible_files(spec, request),
        workflow=approval_stages.add_approval_stages(workflow, settings),
        settings=replace(settings, models=default_models.choose_models(settings.models, host_settings)),
        pool=request.pool,
        host=host.id if local_root else "",
        base_branch=base_branch,
        previous_run_id=previous_run.id if previous_run else "",
        publishes=bool(host_settings.ship.steps),
        author=base.author,
        history_blob=history_blob,
        traceparent=traceparent,
        package=package,
        notices=(
            *base.notices,
            *mcp_notices,
            *resolved.notices,
            *default_models.list_unused_model_settings(settings, workflow),
        ),
        detected_gate_kinds=resolved.detected_kinds,
        detection_key=resolved.detection_key,
        acceptance=await acceptance_files.store_acceptance_files(bus.blobs, store, base.commit, request),
    )
    await validate_branch_template(settings.branch, start_event)
    return run_requirements.record_at_start(host, start_event, requirements)


def _parse_request_spec(request: ProjectRequested) -> Spec:
    if isinstance(request.spec, Spec):
        return request.spec
    return parse_spec([SpecFile("spec", decode_text(request.spec.encode(), "the spec"))])


def _build_request_layer(request: ProjectRequested) -> SettingsLayer:
    """Return `request.settings`, overridden by the shorthand fields `gates`, `model` and `budget`.

    Raises InvalidInputError if the request contains a host setting.
    """
    if host_layer := config.filter_layer(request.settings, HostSettings):
        raise InvalidInputError(f"a request cannot set {next(iter(host_layer))}, which is a host setting")
    shorthand_fields = {"gates": request.gates, "model": request.model, "budget": request.budget}
    shorthand_table = {key: value for key, value in shorthand_fields.items() if value}
    if request.gates == "":  # A blank command is passed on, so that validation rejects it.
        shorthand_table["gates"] = ""
    return config.merge_layers(
        config.parse_layer(request.settings, "the request"), config.parse_layer(shorthand_table, "the request")
    )


async def _find_or_create_repository(path: Path, *, must_exist: bool) -> Path:
    """Return the root of the repository at `path`, initializing a new one unless `must_exist`."""
    if not path.is_absolute():
        raise InvalidInputError(f"the repository {path} must be an absolute path or a URL")
    if not path.exists() and not path.parent.is_dir():
        raise WrongHostError(f"no planner's host has the repository {path} or its parent directory")
    if root := await repository.find_repository_root(path):
        return root
    if must_exist:
        raise WrongHostError(f"no planner's host has the repository {path}")
    path.mkdir(exist_ok=True)
    await run_git(path, "-c", "init.defaultBranch=main", "init", "--quiet")
    return path


async def _load_committed_layer(store: CommitStore, base_commit: str) -> SettingsLayer:
    """Parse the shipfold.toml of `base_commit`, for a remote repository, which has no working tree."""
    text = decode_text(await store.read_file(base_commit, CONFIG_FILE_NAME) or b"", CONFIG_FILE_NAME)
    return config.parse_layer(parse_toml(text, CONFIG_FILE_NAME), CONFIG_FILE_NAME)


async def _load_mcp_file(
    local_root: Path | None, store: CommitStore, base_commit: str
) -> mcp_file.McpFileSettings:
    """Return the trusted servers of the repository's .mcp.json. A remote repository cannot be trusted."""
    if local_root:
        return mcp_file.load_trusted_servers(local_root)
    if await store.read_file(base_commit, mcp_file.MCP_FILE_NAME) is None:
        return mcp_file.McpFileSettings({})
    notice = f"{mcp_file.MCP_FILE_NAME} is ignored: to use it, clone the repository and run `shipfold trust` there"
    return mcp_file.McpFileSettings({}, (notice,))


def _require_sandbox(host_settings: HostSettings) -> None:
    """Raise InvalidInputError if the sandbox is enabled and no backend is available."""
    try:
        backends.select_backend(host_settings.sandbox)
    except HaltError as error:
        raise InvalidInputError(str(error)) from error


def _get_workflow_directory(local_root: Path | None, project_layer: SettingsLayer) -> Path | None:
    """Return the directory that a configured workflow path is relative to, or None if paths are not allowed."""
    if local_root:
        return local_root
    if "workflow" in project_layer:  # A remote repository must not refer to a file on this host.
        return None
    return config.get_user_config_path().parent


def _resolve_workflow(
    requested: str | Workflow | None, configured: str | None, base_directory: Path | None
) -> Workflow:
    """Return the `requested` workflow, or else the `configured` one, or else the default."""
    if isinstance(requested, Workflow):
        validation.validate_workflow(requested, requested.name)
        return requested
    if requested:  # A name received over the network is never resolved as a path on this host.
        return loader.load_workflow(requested)
    return loader.load_workflow(configured or loader.DEFAULT_WORKFLOW, base_directory)
