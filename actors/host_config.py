"""The identity and settings of the machine on which an actor runs. No request or event can change them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from shipfold.actors.delivery_config import DeploySettings, NotificationSettings, PublishSettings
from shipfold.actors.mcp_config import McpServerSettings
from shipfold.actors.network_addresses import parse_authority
from shipfold.events.settings import PositiveFloat, PositiveInt
from shipfold.events.workflow import Stage
from shipfold.projections.state.run import RunState

AGENT_MODEL_PREFIX = "agent:"  # In a model id, it precedes the name of an external agent.

HomeRelativePath = Annotated[str, Meta(pattern=r"^(?![/~]|(.*/)?\.\.(/|$)).+")]
Price = Annotated[float, Meta(ge=0, le=1e6)]


class SandboxSettings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The `[sandbox]` table: the isolation, resource limits and grants of commands."""

    enabled: bool = True
    backend: Literal["auto", "bubblewrap", "landlock", "sandbox-exec"] = "auto"
    network: bool | Literal["restricted"] = "restricted"
    hosts: tuple[str, ...] = ()  # HOST or HOST:PORT entries that extend the restricted network's allowlist.
    processes: PositiveInt = 512  # Concurrent processes per command.
    memory_mb: PositiveInt | None = None  # Per workspace. None means half of the machine's memory.
    disk_mb: PositiveInt | None = None  # Written per task. None means `limits.DEFAULT_DISK_BYTES`.
    read: tuple[str, ...] = ()  # Readable paths, in addition to the system and toolchain directories.
    write: tuple[str, ...] = ()
    env: tuple[str, ...] = ()  # Names of the environment variables that commands inherit.

    def __post_init__(self) -> None:
        for authority in self.hosts:
            parse_authority(authority)

    @property
    def is_offline(self) -> bool:
        """Whether commands have no network. `network` is only enforced if the sandbox is enabled."""
        return self.enabled and not self.network


class EndpointSettings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The server of one model, and the metadata that litellm's tables do not have."""

    api_base: str = ""
    # The name of the API key's environment variable. The suffix ensures that its value is redacted.
    key: Annotated[str, Meta(pattern=r"^(\w+_API_KEY)?$")] = ""
    context_tokens: Annotated[int, Meta(ge=1024)] | None = None
    prices: tuple[Price, Price] | None = None  # USD per million input tokens and per million output tokens.


class AgentSettings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The command of an external agent, and the files and variables that only that agent receives."""

    command: str = ""
    settings: tuple[HomeRelativePath, ...] = ()  # Files that are copied into its home directory.
    logins: tuple[HomeRelativePath, ...] = ()  # Credential files, which it may update.
    env: tuple[str, ...] = ()


class HostSettings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The settings that are read on the host and never stored in the log."""

    api_base: str = ""
    endpoints: dict[str, EndpointSettings] = field(default_factory=dict)  # By model id.
    agents: dict[str, AgentSettings] = field(default_factory=dict)  # By name. Only these receive credentials.
    mcp: dict[str, McpServerSettings] = field(default_factory=dict)  # By name.
    sandbox: SandboxSettings = field(default_factory=SandboxSettings)
    silence_seconds: PositiveFloat = 300.0  # The timeout between two chunks of a model's reply.
    reply_seconds: PositiveFloat = 1800.0  # The timeout of a whole reply.
    command_secrets: dict[str, str] = field(default_factory=dict)  # Passwords in gate commands, by placeholder.
    recording: str = ""  # The file that the model `recorded` replays.
    nats_server: str = ""
    chromium: str = ""
    fetch_allow: tuple[str, ...] = ()  # Private or local HOST or HOST:PORT entries that `fetch` may access.
    ship: PublishSettings = field(default_factory=PublishSettings)
    deploy: DeploySettings = field(default_factory=DeploySettings)
    notify: NotificationSettings = field(default_factory=NotificationSettings)


@dataclass(frozen=True)
class Host:
    """A machine with a shipfold home directory."""

    id: str
    home: Path
    load_settings: Callable[[str], HostSettings]  # Takes a run id.
    # Returns an error message if this host lacks a setting that the run requires for the stage.
    check_settings: Callable[[RunState, Stage], str | None] = lambda run, stage: None

    def get_run_directory(self, run_id: str) -> Path:
        return self.home / "runs" / run_id
