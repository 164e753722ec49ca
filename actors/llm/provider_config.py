"""The providers that shipfold selects by default, and the resolution of a model id to its endpoint."""

import os
from dataclasses import dataclass

from msgspec.structs import replace

from shipfold.actors.host_config import AGENT_MODEL_PREFIX, EndpointSettings, HostSettings

REPLAY_MODEL = "recorded"


@dataclass(frozen=True)
class ProviderConfig:
    """The environment variables and default models of one provider."""

    provider: str  # The name in litellm.
    model_prefixes: tuple[str, ...]
    key_variables: tuple[str, ...]
    base_url_variables: tuple[str, ...]
    default_model: str
    reasoning_model: str  # More expensive; used for the few calls that all later tasks depend on.

    @property
    def key_variable(self) -> str:
        """The first of `key_variables` that is set, or the first of them if none is."""
        return next((name for name in self.key_variables if read_api_key(name)), self.key_variables[0])


_ANTHROPIC_CONFIG = ProviderConfig(
    provider="anthropic",
    model_prefixes=("claude-",),
    key_variables=("ANTHROPIC_API_KEY",),
    base_url_variables=("ANTHROPIC_API_BASE", "ANTHROPIC_BASE_URL"),
    default_model="anthropic/claude-sonnet-5-5",
    reasoning_model="anthropic/claude-opus-5-5",
)
_OPENAI_CONFIG = ProviderConfig(
    provider="openai",
    model_prefixes=("gpt-",),
    key_variables=("OPENAI_API_KEY",),
    base_url_variables=("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    default_model="openai/responses/gpt-6.2-sol",
    reasoning_model="openai/responses/gpt-6.3-astra",
)
_GEMINI_CONFIG = ProviderConfig(
    provider="gemini",
    model_prefixes=("gemini-",),
    key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    base_url_variables=("GEMINI_API_BASE",),
    default_model="gemini/gemini-4-hydrogen",
    reasoning_model="gemini/gemini-4-carbon",
)
PROVIDER_CONFIGS = (_ANTHROPIC_CONFIG, _OPENAI_CONFIG, _GEMINI_CONFIG)


def read_api_key(variable: str) -> str:
    """Return the value of `variable`, stripped: a pasted key often ends in a newline, which is invalid in HTTP."""
    return os.environ.get(variable, "").strip()


def find_provider_config(model: str) -> ProviderConfig | None:
    """Return the configuration of the provider of `model`, or None if it is not in `PROVIDER_CONFIGS`.

    An id with neither a provider nor a recognized prefix denotes a model on an OpenAI-compatible server.
    """
    if model == REPLAY_MODEL or model.startswith(AGENT_MODEL_PREFIX):
        return None
    provider, separator, _ = model.partition("/")
    if separator:
        return next((config for config in PROVIDER_CONFIGS if config.provider == provider), None)
    return next((config for config in PROVIDER_CONFIGS if model.startswith(config.model_prefixes)), _OPENAI_CONFIG)


def resolve_endpoint(model: str, host_settings: HostSettings) -> EndpointSettings:
    """Return the endpoint of `model`, with defaults for its base URL and its API key variable."""
    endpoint = host_settings.endpoints.get(model, EndpointSettings())
    if endpoint.api_base:  # A server configured for one model receives only a key that is configured with it.
        return endpoint
    config = find_provider_config(model)
    if config is None:
        return replace(endpoint, api_base=host_settings.api_base)
    base_urls = [host_settings.api_base, *map(os.environ.get, config.base_url_variables)]
    return replace(endpoint, api_base=next(filter(None, base_urls), ""), key=endpoint.key or config.key_variable)
