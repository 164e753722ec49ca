"""Validates the configured models, and selects defaults from the providers whose API keys are set."""

from shipfold.actors.agent.acp.agent_config import resolve_agent_config, suggest_installed_agent
from shipfold.actors.host_config import AGENT_MODEL_PREFIX, HostSettings
from shipfold.actors.llm.provider_config import (
    PROVIDER_CONFIGS,
    ProviderConfig,
    find_provider_config,
    read_api_key,
    resolve_endpoint,
)
from shipfold.events.errors import HaltError, InvalidInputError
from shipfold.events.settings import Settings
from shipfold.events.value_objects import ROLES
from shipfold.events.workflow import Workflow
from shipfold.projections.state.workflow_index import WorkflowIndex

REASONING_ROLES = ("planner", "postmortem")

type ModelTable = dict[str, tuple[str, ...]]  # Model ids in fallback order, by role, stage or alias.


def choose_models(configured_models: ModelTable, host_settings: HostSettings) -> ModelTable:
    """Return `configured_models`, with defaults added if it has no `default` entry.

    Raises InvalidInputError if this host cannot call one of the models, so that the run fails before any spend.
    """
    for fallbacks in configured_models.values():
        for model in fallbacks:
            _validate_model(model, host_settings)
    if configured_models.get("default"):
        return configured_models

    providers = [provider for provider in PROVIDER_CONFIGS if read_api_key(provider.key_variable)]
    if not providers:
        variables = ", ".join(provider.key_variable for provider in PROVIDER_CONFIGS)
        message = (
            f"no model is usable: set one of {variables}, or pass --model (and --api-base for your own server)"
        )
        if suggestion := suggest_installed_agent():
            message += f". {suggestion}"
        raise InvalidInputError(message)

    defaults = {"default": _list_default_models(providers)}
    for role in REASONING_ROLES:
        defaults[role] = (providers[0].reasoning_model, *defaults["default"])
    # Reviews prefer a provider other than the implementer's.
    implementer_provider = find_provider_config((configured_models.get("implementer") or defaults["default"])[0])
    review_providers = sorted(providers, key=lambda provider: provider is implementer_provider)
    if review_providers[0] is not implementer_provider and "reviewer" not in configured_models:
        defaults["second"] = _list_default_models(review_providers)
    return defaults | configured_models


def list_unused_model_settings(settings: Settings, workflow: Workflow) -> tuple[str, ...]:
    """Return a warning for each key of `models` and `effort` that no task of `workflow` reads.

    These are not errors, because the key may belong to another workflow.
    """
    used_keys = {"default", "second", *ROLES}
    for stage in WorkflowIndex(workflow).stages.values():
        used_keys.update((stage.name, stage.model))
    warnings = []
    for table_name, table in (("models", settings.models), ("effort", settings.effort)):
        for key in table:
            if key not in used_keys:
                warnings.append(
                    f"{table_name}.{key} is not used: {key} is neither a role nor a stage of {workflow.name}"
                )
    return tuple(warnings)


def _list_default_models(providers: list[ProviderConfig]) -> tuple[str, ...]:
    return tuple(provider.default_model for provider in providers)


def _validate_model(model: str, host_settings: HostSettings) -> None:
    """Raise InvalidInputError if the id, the server URL or the API key of `model` is invalid or missing."""
    if model.startswith(AGENT_MODEL_PREFIX) and model.removeprefix(AGENT_MODEL_PREFIX).strip():
        try:
            resolve_agent_config(model, host_settings)
        except HaltError as error:
            raise InvalidInputError(str(error)) from error
        return
    if model.strip() in ("", AGENT_MODEL_PREFIX) or any(character.isspace() for character in model):
        raise InvalidInputError(f"invalid model id {model!r}")

    endpoint = resolve_endpoint(model, host_settings)
    if endpoint.api_base and not endpoint.api_base.startswith(("http://", "https://")):
        raise InvalidInputError(f"api_base for {model} must be a URL, such as http://localhost:8080/v1")
    authority = endpoint.api_base.partition("://")[2].partition("/")[0]
    if "@" in authority:
        raise InvalidInputError(f"api_base for {model} contains credentials; set endpoints.ID.key instead")
    if endpoint.key and not read_api_key(endpoint.key) and not endpoint.api_base:
        raise InvalidInputError(
            f"the model {model} needs {endpoint.key}, which is not set (or --api-base, for your own server)"
        )
