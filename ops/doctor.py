"""Checks each prerequisite of a run on this machine by using it as a run would."""

import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import anyio
import httpx
from msgspec import Struct

from shipfold.actors.browser import chromium
from shipfold.actors.git.cli import check_git_version
from shipfold.actors.host_config import HostSettings, SandboxSettings
from shipfold.actors.llm.provider_config import PROVIDER_CONFIGS, ProviderConfig, read_api_key, resolve_endpoint
from shipfold.actors.sandbox import backends, landlock, toolchains
from shipfold.actors.sandbox.policy import Policy
from shipfold.actors.sandbox.shell import Shell
from shipfold.events.errors import InvalidInputError, ShipfoldError
from shipfold.events.settings import Settings
from shipfold.ops import bootstrap
from shipfold.ops.paths import get_home_directory
from shipfold.ops.settings import config, default_models, mcp_file, package_paths, project_directory
from shipfold.ops.settings.config import SettingsLayer
lazy from shipfold.ops.mcp_check import count_server_tools

CHECK_TIMEOUT_SECONDS = 60
NETWORK_TIMEOUT_SECONDS = 10
_SANDBOX_PROBE_COMMAND = ": > file && chmod 600 file && ! : < ../private && ! chmod 777 ../private"

type CheckState = Literal["ok", "warning", "problem"]


class CheckResult(Struct, frozen=True):
    """The result of one check, as `shipfold doctor --json` prints it."""

    check: str
    state: CheckState  # A problem prevents every run; a warning prevents only some.
    detail: str
    fix: str


class _CheckOutcome(NamedTuple):
    """A CheckResult without the name of the check."""

    state: CheckState
    detail: str
    fix: str = ""


async def run_checks(repo: Path, flags: SettingsLayer, *, try_keys: bool) -> AsyncIterator[CheckResult]:
    """Yield the result of each check in order. If `try_keys`, send each API key to its provider to validate it."""
    checker = _HostChecker(repo, flags, merged_layer=flags, try_keys=try_keys)
    # Each entry has the check, and the fix to suggest if it raises an error.
    checks = {
        "git": (checker.check_git, "install git 2.39 or later"),
        "settings": (checker.check_settings, "correct that file"),
        "repository": (checker.check_repository, "correct that error, then run `shipfold doctor` again"),
        "nats": (checker.check_nats, "check NATS_URL, or unset it to use the bundled server"),
        "sandbox": (
            checker.check_sandbox,
            "allow user namespaces, or use Linux 5.19 or later with Landlock enabled",
        ),
        "keys": (checker.check_keys, "set a valid key, or check the network and any proxy"),
        "models": (
            checker.check_models,
            "set a provider's key, or specify a model and its server with --model and --api-base",
        ),
        "mcp": (checker.check_mcp_servers, "correct that server's settings, or set its `roles` to []"),
        "browser": (checker.check_browser, ""),
    }
    for name, (run_check, error_fix) in checks.items():
        try:
            yield CheckResult(name, *await run_check())
        except config.BlankGateError:
            raise
        except (ShipfoldError, OSError) as error:
            yield CheckResult(name, "problem", str(error), error_fix)


@dataclass
class _HostChecker:
    """The checks. Each uses the settings that the checks before it have loaded."""

    repo: Path
    flags: SettingsLayer
    merged_layer: SettingsLayer
    try_keys: bool
    root: Path | None = None
    mcp_notices: tuple[str, ...] = ()

    @property
    def host_settings(self) -> HostSettings:
        return config.convert_layer(self.merged_layer, HostSettings)

    @property
    def run_settings(self) -> Settings:
        return config.convert_layer(self.merged_layer, Settings)

    async def check_git(self) -> _CheckOutcome:
        return _CheckOutcome("ok", await check_git_version())

    async def check_settings(self) -> _CheckOutcome:
        self.merged_layer = config.merge_layers(config.load_user_layer(), self.flags)
        path = config.get_user_config_path()
        return _CheckOutcome("ok", str(path) if path.exists() else f"{path} (does not exist)")

    async def check_repository(self) -> _CheckOutcome:
        try:
            root = await project_directory.find_project_root(self.repo)
        except InvalidInputError, FileNotFoundError:
            detail = f"{self.repo.resolve()} is not a git repository"
            return _CheckOutcome("warning", detail, "pass --repo to check a repository too")
        directory = package_paths.find_package_directory(root, self.repo)
        project_layer, _ = project_directory.load_trusted_layer(root, directory)
        self.root = root
        mcp_layer, self.mcp_notices = mcp_file.load_trusted_servers(root)
        self.merged_layer = config.merge_layers(self.merged_layer, mcp_layer, project_layer, self.flags)
        commands = self.run_settings.gates.test or tuple(
            (await project_directory.detect_project_gates(root, directory)).get("test", ())
        )
        if not commands:
            fix = "pass --gate, or set one in the file that `shipfold init` writes"
            return _CheckOutcome("warning", f"{root} has no test command", fix)
        return _CheckOutcome("ok", f"{root}, tested by: {'; '.join(commands)}")

    async def check_nats(self) -> _CheckOutcome:
        with anyio.move_on_after(CHECK_TIMEOUT_SECONDS):
            async with bootstrap.open_bus():
                if os.environ.get("NATS_URL"):
                    return _CheckOutcome("ok", "external server at NATS_URL")
                return _CheckOutcome("ok", f"bundled, in {get_home_directory()}")
        raise InvalidInputError(f"the NATS server did not respond within {CHECK_TIMEOUT_SECONDS} s")

    async def check_sandbox(self) -> _CheckOutcome:
        settings = self.host_settings.sandbox
        backend = backends.select_backend(settings)
        if not backend:
            detail = "turned off: agents' commands have all of your permissions"
            return _CheckOutcome("warning", detail, "remove sandbox.enabled")
        await _probe_sandbox(backend, settings)
        network = {True: "on", False: "off", "restricted": "restricted"}[settings.network]
        if backend == "sandbox-exec":
            detail = f"{backend}, with the network {network}; commands can reach this machine's loopback services"
            return _CheckOutcome("warning", detail, "stop services that store data, or run shipfold in a Linux VM")
        if backend == "landlock" and landlock.requires_supervisor():
            detail = f"landlock with a supervisor, with the network {network}; no /tmp or pseudo-terminals"
            if settings.network is not True:
                detail += ", and no UDP"
            fix = "if tests need those, allow user namespaces (on Ubuntu, with an AppArmor profile for bwrap)"
            return _CheckOutcome("warning", detail, fix)
        variant = "landlock with namespaces" if backend == "landlock" else backend
        return _CheckOutcome("ok", f"{variant}, with the network {network}")

    async def check_keys(self) -> _CheckOutcome:
        providers = [provider for provider in PROVIDER_CONFIGS if read_api_key(provider.key_variable)]
        if not providers:
            variables = ", ".join(provider.key_variable for provider in PROVIDER_CONFIGS)
            fix = f"export one of {variables}, unless you use a self-hosted server"
            return _CheckOutcome("warning", "no provider's key is set", fix)
        if not self.try_keys:
            variables = ", ".join(provider.key_variable for provider in providers)
            return _CheckOutcome("ok", f"set: {variables} (--try-keys validates them)")
        descriptions = [await _validate_key(provider, self.host_settings) for provider in providers]
        return _CheckOutcome("ok", "; ".join(descriptions))

    async def check_models(self) -> _CheckOutcome:
        models_by_role = default_models.choose_models(self.run_settings.models, self.host_settings)
        primary_models = {role: models[0] for role, models in models_by_role.items() if models}
        urls = {resolve_endpoint(model, self.host_settings).api_base for model in primary_models.values()}
        for url in urls - {""}:
            if not await _is_reachable(url):
                return _CheckOutcome(
                    "problem", f"cannot connect to {url}", "start that server, or correct api_base"
                )
        return _CheckOutcome("ok", "; ".join(f"{role}: {model}" for role, model in primary_models.items()))

    async def check_mcp_servers(self) -> _CheckOutcome:
        tool_counts = await count_server_tools(self.host_settings, self.root) if self.host_settings.mcp else {}
        detail = "; ".join(f"{name}: {count} tools" for name, count in tool_counts.items()) or "no servers"
        if self.mcp_notices:
            return _CheckOutcome("warning", detail, "; ".join(self.mcp_notices))
        return _CheckOutcome("ok", detail)

    async def check_browser(self) -> _CheckOutcome:
        fix = "install chromium, or put its path in the setting `chromium`; only work on web pages needs it"
        executable = chromium.find_chromium(self.host_settings.chromium)
        if not executable:
            return _CheckOutcome("warning", "no Chromium was found", fix)
        try:
            async with chromium.launch_page(self.host_settings.chromium):
                return _CheckOutcome("ok", executable)
        except ShipfoldError as error:
            return _CheckOutcome("warning", str(error).splitlines()[0], fix)


async def _probe_sandbox(backend: str, settings: SandboxSettings) -> None:
    """Raise InvalidInputError unless a sandboxed command can write its workspace, but not a sibling file."""
    home_directory = get_home_directory()
    with tempfile.TemporaryDirectory(dir=home_directory) as directory, open(os.devnull) as unused_lock:
        workspace = Path(directory, "workspace")
        workspace.mkdir()
        Path(directory, "private").touch()
        policy = Policy(toolchains.SYSTEM_PATHS, (workspace,), (home_directory,), settings.network)
        variables = {"PATH": os.pathsep.join(os.get_exec_path())}
        async with aclosing(Shell(settings, policy, workspace, unused_lock.fileno())) as shell:
            result = await shell.run_command(_SANDBOX_PROBE_COMMAND, variables, CHECK_TIMEOUT_SECONDS)
    if result.exit_status != 0:
        raise InvalidInputError(
            f"{backend} failed the isolation check: {result.output.strip() or result.exit_description}"
        )


async def _validate_key(provider: ProviderConfig, host_settings: HostSettings) -> str:
    """List the models of `provider` with its key, and describe the result. Raises InvalidInputError on rejection.

    An error other than an authentication failure is inconclusive, because a key may be restricted to model calls.
    """
    key = read_api_key(provider.key_variable)
    api_base = resolve_endpoint(provider.default_model, host_settings).api_base.rstrip("/")
    url, headers = {
        "anthropic": (
            f"{(api_base or 'https://api.anthropic.com').removesuffix('/v1')}/v1",
            {"x-api-key": key, "anthropic-version": "2023-06-01"},
        ),
        "openai": (api_base or "https://api.openai.com/v1", {"Authorization": f"Bearer {key}"}),
        "gemini": (api_base or "https://generativelanguage.googleapis.com/v1beta", {"x-goog-api-key": key}),
    }[provider.provider]
    try:
        async with httpx.AsyncClient(timeout=NETWORK_TIMEOUT_SECONDS) as client:
            response = await client.get(f"{url}/models", headers=headers)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        # The message of `error` is omitted, because it may contain the key.
        raise InvalidInputError(
            f"{provider.key_variable} could not be sent to {provider.provider}: {type(error).__name__}"
        ) from error
    if response.status_code == 401 or "API_KEY_INVALID" in response.text:
        raise InvalidInputError(f"{provider.provider} rejected the key in {provider.key_variable}")
    if response.is_success:
        return f"{provider.key_variable} works"
    return f"{provider.key_variable} may work (status {response.status_code})"


async def _is_reachable(url: str) -> bool:
    """Return whether the host of `url` accepts a TCP connection, or True if requests to it use a proxy."""
    parts = urlsplit(url)
    hostname = parts.hostname or ""
    if parts.scheme in getproxies() and not proxy_bypass(hostname):
        return True
    with suppress(OSError, ValueError), anyio.move_on_after(NETWORK_TIMEOUT_SECONDS):
        port = parts.port or (443 if parts.scheme == "https" else 80)
        stream = await anyio.connect_tcp(hostname, port)
        await stream.aclose()
        return True
    return False
