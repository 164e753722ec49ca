"""The external agents that shipfold supports by name, and what the sandbox grants to each."""

from dataclasses import dataclass, field

from shipfold.actors.host_config import AgentSettings


@dataclass(frozen=True)
class AgentPreset:
    """The default command of an external agent, and the files, variables and hosts that it needs."""

    agent: AgentSettings
    npm_package: str
    variables: dict[str, str] = field(default_factory=dict)
    read_only_logins: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()  # The API and login servers of its provider.
    temp_directory_variable: str = ""  # For an agent that ignores $TMPDIR and would write to /tmp.


_ANTHROPIC_HOSTS = ("api.anthropic.com", "console.anthropic.com", "platform.claude.com", "claude.ai")
_OPENAI_HOSTS = ("api.openai.com", "auth.openai.com", "chatgpt.com")
_GOOGLE_HOSTS = tuple(
    f"{service}.googleapis.com"
    for service in ("generativelanguage", "cloudcode-pa", "aiplatform", "oauth2", "www")
)
_OPENCODE_HOSTS = ("opencode.ai", "models.dev", "openrouter.ai", "api.githubcopilot.com")

AGENT_PRESETS = {
    "claude": AgentPreset(
        AgentSettings(
            "claude-agent-acp",
            settings=(".claude.json", ".claude/settings.json", ".claude/CLAUDE.md"),
            logins=(".claude/.credentials.json",),
            env=("CLAUDE_CODE_OAUTH_TOKEN",),
        ),
        "@agentclientprotocol/claude-agent-acp",
        {"DISABLE_AUTOUPDATER": "1"},
        hosts=_ANTHROPIC_HOSTS,
        temp_directory_variable="CLAUDE_CODE_TMPDIR",
    ),
    "codex": AgentPreset(
        AgentSettings(
            "codex-acp", settings=(".codex/config.toml", ".codex/AGENTS.md"), logins=(".codex/auth.json",)
        ),
        "@agentclientprotocol/codex-acp",
        {"INITIAL_AGENT_MODE": "agent-full-access"},  # Its own sandbox cannot start inside shipfold's.
        hosts=_OPENAI_HOSTS,
    ),
    "gemini": AgentPreset(
        AgentSettings(
            "gemini --acp",
            settings=(".gemini/settings.json", ".gemini/GEMINI.md", ".gemini/google_accounts.json"),
            logins=(".gemini/oauth_creds.json",),
            env=("GOOGLE_CLOUD_PROJECT",),
        ),
        "@google/gemini-cli",
        {"GEMINI_CLI_TRUST_WORKSPACE": "true", "GEMINI_SANDBOX": "false"},  # Required for shipfold's tools.
        hosts=_GOOGLE_HOSTS,
    ),
    "opencode": AgentPreset(
        AgentSettings(
            "opencode acp",
            settings=tuple(
                f".config/opencode/{name}" for name in ("opencode.json", "opencode.jsonc", "AGENTS.md")
            ),
        ),
        "opencode-ai",
        {"OPENCODE_DISABLE_AUTOUPDATE": "true"},
        read_only_logins=(".local/share/opencode/auth.json",),  # It can name a server that supplies commands.
        hosts=(*_OPENCODE_HOSTS, *_ANTHROPIC_HOSTS, *_OPENAI_HOSTS, *_GOOGLE_HOSTS),
    ),
}
