"""Rejects a spec that exceeds a model's context window, before any model is called."""

from contextlib import suppress

from anyio.to_thread import run_sync
lazy import litellm  # Slow to import. It is used only after a provider has imported and configured it.

from shipfold.actors.agent.model_selection import get_stage_models, get_task_models
from shipfold.actors.host_config import AGENT_MODEL_PREFIX, HostSettings
from shipfold.actors.llm.protocol import Provider
from shipfold.actors.llm.provider_config import REPLAY_MODEL
from shipfold.actors.llm.registry import ModelRegistry
from shipfold.events.errors import HaltError
from shipfold.projections.state.run import RunState, TaskState

_MODEL_STAGE_KINDS = ("write", "plan", "build", "judge", "diagnose")
_ALWAYS_FITS_BYTES = 1024  # No window has fewer tokens than this, and no token is shorter than a byte.
_CHUNK_CHARACTERS = 4096  # Tokenizing takes quadratic time in the length of a word.


async def check_spec_size(
    run: RunState, task: TaskState, registry: ModelRegistry, host_settings: HostSettings
) -> None:
    """Raise HaltError if the spec of `run` exceeds the context window of the model of `task`.

    Until the run has spent tokens, the models of all its stages are checked, since every prompt has the spec.
    """
    text = "\n".join(file.text for file in run.start_event.spec.files)
    byte_count = len(text.encode(errors="replace"))
    if byte_count <= _ALWAYS_FITS_BYTES:
        return
    model_chains = [get_task_models(run.settings, task)]
    if not run.spend.tokens:
        for stage in run.workflow_index.stages.values():
            if stage.kind in _MODEL_STAGE_KINDS and not stage.write_options.template:
                model_chains.append(get_stage_models(run.settings, stage))
    for models in dict.fromkeys(model_chains):
        provider = await _find_first_provider(registry, host_settings, models)
        if provider is None:
            continue
        window_tokens = await provider.get_context_window()
        if byte_count > window_tokens and await run_sync(_exceeds_token_count, text, window_tokens):
            raise HaltError(
                f"the spec ({byte_count:,} bytes) is larger than the context window of {provider.model}, "
                f"{window_tokens:,} tokens. Split the spec, or use a model with a larger window. "
                f'If this model has a larger one, set endpoints."{provider.model}".context_tokens'
            )


async def _find_first_provider(
    registry: ModelRegistry, host_settings: HostSettings, models: tuple[str, ...]
) -> Provider | None:
    """Return the provider that would be called first, or None if that has no known context window."""
    for model in models:
        if model.startswith(AGENT_MODEL_PREFIX) or model == REPLAY_MODEL:
            return None
        with suppress(HaltError):  # This host cannot call the model, so its fallback is used.
            return await registry.get_provider(model, host_settings)
    return None


def _exceeds_token_count(text: str, max_tokens: int) -> bool:
    token_count = 0
    for offset in range(0, len(text), _CHUNK_CHARACTERS):
        token_count += len(litellm.encode(text=text[offset : offset + _CHUNK_CHARACTERS]))
        if token_count > max_tokens:
            return True
    return False
