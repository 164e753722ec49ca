"""Derives the web host and the project path of a forge from a git remote."""

import ipaddress
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import anyio

from shipfold.actors.delivery.push import get_remote_url
from shipfold.actors.git.cli import decode_output
from shipfold.actors.git.repository import query_git
from shipfold.events.errors import HaltError

_PATH_PATTERN = r"(?P<path>[^:]+/[^:]+?)(?:\.git)?/?"
_URL = re.compile(rf"(?P<scheme>[\w+]+)://(?:[^/]+@)?(?P<host>\w[\w.-]*)(?::(?P<port>\d+))?/{_PATH_PATTERN}")
_SCP_ADDRESS = re.compile(rf"(?:[^@/]+@)?(?P<host>\w[\w.-]*):/?{_PATH_PATTERN}")
_DEFAULT_PORTS = {"http": "80", "https": "443"}
# These hosts serve only SSH, on port 443.
_WEB_HOST_BY_SSH_HOST = {"ssh.github.com": "github.com", "altssh.gitlab.com": "gitlab.com"}
_SSH_CONFIG_TIMEOUT_SECONDS = 10


async def resolve_remote_project(repo: Path, remote: str) -> tuple[str, str]:
    """Return the web host of `remote`, with its port if that is not the default, and the project's path.

    Raise HaltError if the remote does not exist or is not on a forge.
    """
    match = _match_url(await get_remote_url(repo, remote))
    if not match or "." not in match["host"]:  # It may be an abbreviation that `url.*.insteadOf` expands.
        match = _match_url(await query_git(repo, "remote", "get-url", "--", remote)) or match
    if not match:
        raise HaltError(f"the remote {remote} is not on GitHub or GitLab")
    host = match["host"]
    scheme = match.groupdict().get("scheme", "ssh")
    if "ssh" in scheme:
        host = await _resolve_ssh_alias(repo, host)
    elif scheme in _DEFAULT_PORTS and match["port"] not in (None, _DEFAULT_PORTS[scheme]):
        host = f"{host}:{match['port']}"
    return host, match["path"]


def _match_url(url: str) -> re.Match[str] | None:
    return (_URL if "://" in url else _SCP_ADDRESS).fullmatch(url)


async def _resolve_ssh_alias(repo: Path, alias: str) -> str:
    """Return the host name that the user's SSH configuration gives `alias`. `ssh -G` does not connect."""
    if alias in _WEB_HOST_BY_SSH_HOST.values():
        return alias
    ssh_command = os.environ.get("GIT_SSH_COMMAND") or await query_git(repo, "config", "core.sshCommand") or "ssh"
    host = alias
    with anyio.move_on_after(_SSH_CONFIG_TIMEOUT_SECONDS):
        process = await anyio.run_process(
            ["sh", "-c", f'{ssh_command} -G "$1"', "ssh", alias], stdin=subprocess.DEVNULL, cwd=repo, check=False
        )
        if match := re.search(r"^hostname (\S+)$", decode_output(process.stdout), re.MULTILINE):
            host = match[1]
    with suppress(ValueError):
        ipaddress.ip_address(host)
        if "." in alias:  # A forge's certificate and login are for its domain name.
            return alias
    return _WEB_HOST_BY_SSH_HOST.get(host, host)
