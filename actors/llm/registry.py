"""The providers of one process, and the cooldown of each model after a failed call."""

import importlib
import logging
import random

import anyio

from shipfold.actors.host_config import EndpointSettings, HostSettings
from shipfold.actors.llm.protocol import Provider
from shipfold.actors.llm.provider_config import REPLAY_MODEL, resolve_endpoint
from shipfold.actors.llm.replay_provider import ReplayProvider
from shipfold.events.limits import FALLBACK_THRESHOLD_SECONDS, MAX_BACKOFF_SECONDS, MAX_RETRY_AFTER_SECONDS

logger = logging.getLogger(__name__)


class ModelRegistry:
    """Caches providers and tracks cooldowns. All callers in a process share it, so they back off together."""

    def __init__(self) -> None:
        self.responsive_models: set[str] = set()  # Those that have replied at least once.
        self._providers: dict[tuple[str, EndpointSettings], Provider] = {}
        self._cooldown_deadlines: dict[str, float] = {}
        self._logged_warnings: set[str] = set()

    async def get_provider(self, model: str, host_settings: HostSettings) -> Provider:
        """Return the provider of `model`. Raises HaltError if this host cannot call it."""
        if model == REPLAY_MODEL:
            return ReplayProvider()
        endpoint = resolve_endpoint(model, host_settings)
        if (model, endpoint) not in self._providers:
            # The import takes seconds, and must not block the event loop.
            module = await anyio.to_thread.run_sync(
                importlib.import_module, "shipfold.actors.llm.litellm_provider"
            )
            self._providers.setdefault((model, endpoint), module.LiteLLMProvider(model, endpoint))
        return self._providers[model, endpoint]

    def apply_backoff(self, model: str, failure_count: int, retry_after_seconds: float | None) -> float:
        """Start a cooldown for `model` and return its duration: `retry_after_seconds`, or exponential if None."""
        if retry_after_seconds is None:
            delay_seconds = min(2.0**failure_count / 2, MAX_BACKOFF_SECONDS)
        else:
            delay_seconds = min(retry_after_seconds, MAX_RETRY_AFTER_SECONDS)
        self.start_cooldown(model, delay_seconds)
        return delay_seconds

    def start_cooldown(self, model: str, seconds: float) -> None:
        """Delay calls to `model` for at least `seconds`. A longer cooldown is not shortened."""
        deadline = anyio.current_time() + seconds
        self._cooldown_deadlines[model] = max(deadline, self._cooldown_deadlines.get(model, 0))

    def get_cooldown_seconds(self, model: str) -> float:
        """Return the remaining cooldown of `model`, which is not positive if it can be called."""
        return self._cooldown_deadlines.get(model, 0) - anyio.current_time()

    async def wait_until_available(self, model: str) -> None:
        """Sleep until the cooldown of `model` ends, with jitter so that callers do not all retry at once."""
        while (cooldown_seconds := self.get_cooldown_seconds(model)) > 0:
            jitter_seconds = random.uniform(0, min(cooldown_seconds / 4, FALLBACK_THRESHOLD_SECONDS))
            await anyio.sleep(cooldown_seconds + jitter_seconds)

    def warn_once(self, message: str) -> None:
        """Log `message` as a warning, unless this registry has already logged it."""
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            logger.warning("%s", message)
