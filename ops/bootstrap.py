"""The composition root: builds the bus, the host, commit stores and pool names from the environment."""

import os
import secrets
from contextlib import AbstractAsyncContextManager

from shipfold.actors.host_config import Host, HostSettings
from shipfold.bus.config import load_bus_config
from shipfold.bus.connection import Bus, connect_bus
from shipfold.events.workflow import Stage
from shipfold.ops.paths import get_home_directory
from shipfold.ops.settings import config
from shipfold.ops.settings.config import SettingsLayer
from shipfold.projections.state.run import RunState
lazy from shipfold.actors.git.commit_store import CommitStore
lazy from shipfold.ops import host_state
lazy from shipfold.ops.host_validation import describe_missing_settings

PRIVATE_POOL_PREFIX = "private-"


def open_bus() -> AbstractAsyncContextManager[Bus]:
    """Connect to the server at NATS_URL, or to the bundled server in SHIPFOLD_HOME, starting it if necessary."""
    executable = config.load_user_layer().get("nats_server", "")
    return connect_bus(get_home_directory() / "nats", load_bus_config(os.environ), server_executable=executable)


def create_host(flags: SettingsLayer | None = None) -> Host:
    """Return this host. `flags`, the flags of this process, apply to each run that does not override them."""
    flag_layer = flags or {}
    home_directory = get_home_directory()
    process_layer = config.merge_layers(config.load_user_layer(), flag_layer)

    def load_settings(run_id: str) -> HostSettings:
        return host_state.resolve_host_settings(run_id, process_layer, flag_layer)

    def check_settings(run: RunState, stage: Stage) -> str | None:
        return describe_missing_settings(run, process_layer, {}, publishing=stage.destination == "out")

    return Host(host_state.read_host_id(home_directory), home_directory, load_settings, check_settings)


def open_commit_store(bus: Bus, run_id: str) -> CommitStore:
    """Return this host's git store for `run_id`, which fetches missing commits from the blobs of `bus`."""
    return CommitStore(create_host().get_run_directory(run_id), bus.blobs)


def generate_private_pool_name() -> str:
    """Return a unique name for a pool that one process serves for one run."""
    return PRIVATE_POOL_PREFIX + secrets.token_hex(6)


def is_private_pool(pool: str) -> bool:
    """Return whether `pool` was named by `generate_private_pool_name`."""
    return pool.startswith(PRIVATE_POOL_PREFIX)
