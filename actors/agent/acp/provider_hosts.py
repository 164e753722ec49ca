"""Finds the addresses of an external agent's model provider, which only that agent's sandbox reaches."""

import os
import re

from shipfold.actors.host_config import AgentSettings
from shipfold.actors.network_addresses import Address, find_url_addresses, parse_authority
from shipfold.actors.sandbox.agent_presets import AgentPreset
from shipfold.actors.sandbox.network.allowlist import find_variable_addresses, read_files

_BASE_URL_SETTING = re.compile(r"""(?i)(?:base_?url|api_?base)["']?\s*[:=]\s*["']?([^\s"']+)""")


def find_provider_addresses(agent: AgentSettings, preset: AgentPreset | None) -> list[Address]:
    """Return the hosts of `preset`, and the base URLs in the agent's variables and settings files.

    The agent's command is not searched, because a request can choose it. Nor are its logins, which it can rewrite.
    """
    addresses = [address for host in (preset.hosts if preset else ()) for address in parse_authority(host)]
    addresses += find_variable_addresses(agent.env, os.environ)
    for text in read_files(agent.settings):
        addresses += find_url_addresses(" ".join(_BASE_URL_SETTING.findall(text)))
    return addresses
