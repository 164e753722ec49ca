"""Builds the list of addresses that a restricted network reaches.

Only the host's settings, variables and files contribute. A file in the project never does, because an agent or an
untrusted repository can write it.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from shipfold.actors.host_config import SandboxSettings
from shipfold.actors.network_addresses import WEB_PORTS, Address, find_url_addresses, parse_authority
from shipfold.actors.sandbox.network.public_hosts import PUBLIC_HOSTS

# A relative path is in the user's home directory.
_PACKAGE_MANAGER_FILES = (
    *(".config/pip/pip.conf", ".pip/pip.conf", "Library/Application Support/pip/pip.conf", "/etc/pip.conf"),
    *(".config/uv/uv.toml", "/etc/uv/uv.toml", ".condarc", ".gemrc", ".bundle/config"),
    *(".npmrc", "/etc/npmrc", "/usr/local/etc/npmrc", ".yarnrc", ".yarnrc.yml", ".bunfig.toml"),
    *(".cargo/config.toml", ".cargo/config", ".config/go/env", "Library/Application Support/go/env"),
    *(".m2/settings.xml", ".gradle/init.gradle", ".gradle/init.gradle.kts", ".nuget/NuGet/NuGet.Config"),
)
_PACKAGE_MANAGER_VARIABLE = re.compile(
    r"(PIP|UV)_\w*(INDEX(_URL)?|FIND_LINKS|MIRROR)|(?i:npm_config_registry)|(YARN|COREPACK)_\w*REGISTRY\w*"
    r"|GOPROXY|GOSUMDB|CARGO_REGISTRIES_\w+_INDEX|RUSTUP_DIST_SERVER"
)
# A forward proxy reaches every host, so its own address is never allowed implicitly.
_PROXY_SETTING = re.compile(r"""(?im)^[ \t"']*(?:[a-z]+[._-])*(?:https?|all)?proxy["']?[ \t]*[=: ].*$""")
_PROXY_VARIABLE = re.compile(r"(?i)(\w+_)?proxy")
_COMMENT = re.compile(r'(?m)<!--(?s:.*?)-->|(?:^|\s)(?:[#;]|//).*$|(?:xmlns(?::\w+)?|schemaLocation)="[^"]*"')


def build_allowlist(settings: SandboxSettings) -> tuple[Address, ...]:
    """Return the addresses that commands may reach under `settings`: none unless the network is restricted."""
    if settings.network != "restricted":
        return ()
    package_manager_variables = filter(_PACKAGE_MANAGER_VARIABLE.fullmatch, os.environ)
    addresses = [
        *(address for entry in settings.hosts for address in parse_authority(entry)),
        *find_variable_addresses(settings.env, os.environ),
        *find_variable_addresses(package_manager_variables, os.environ),
        *(address for text in read_files(_PACKAGE_MANAGER_FILES) for address in find_settings_addresses(text)),
        *(Address(host, port) for host in PUBLIC_HOSTS for port in WEB_PORTS),
    ]
    return tuple(dict.fromkeys(addresses))


def find_variable_addresses(names: Iterable[str], variables: Mapping[str, str]) -> Iterator[Address]:
    """Yield the addresses of the URLs that the variables `names` hold."""
    for name in names:
        if not _PROXY_VARIABLE.fullmatch(name):
            yield from find_url_addresses(variables.get(name, ""))


def find_settings_addresses(text: str) -> list[Address]:
    """Return the addresses of the URLs in a package manager's settings, outside comments and proxy settings."""
    return find_url_addresses(_PROXY_SETTING.sub("", _COMMENT.sub("", text)))


def read_files(names: Iterable[str]) -> Iterator[str]:
    """Yield the text of each readable file in `names`, which are absolute or relative to the home directory."""
    for name in names:
        try:
            yield (Path.home() / name).read_text(errors="replace")
        except OSError:
            continue


def find_installer_proxy() -> str:
    """Return the URL of a forward proxy that a package manager's settings name, or an empty string."""
    proxy_settings = [
        os.environ.get(name, "") for name in ("npm_config_https_proxy", "CARGO_HTTP_PROXY", "PIP_PROXY")
    ]
    for text in read_files(_PACKAGE_MANAGER_FILES):
        proxy_settings += _PROXY_SETTING.findall(text)
    match = re.search(r"""\w+://[^\s"']+""", "\n".join(proxy_settings))
    return match[0] if match else ""
