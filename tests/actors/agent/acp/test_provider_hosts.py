"""The provider addresses that an external agent's sandbox may connect to."""

from shipfold.actors.agent.acp.provider_hosts import find_provider_addresses
from shipfold.actors.host_config import AgentSettings
from shipfold.actors.sandbox.agent_presets import AGENT_PRESETS


def test_provider_comes_from_presets_variables_and_settings_only(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AGENT_BASE_URL", "http://localhost:4000/v1")
    (tmp_path / "settings.json").write_text(
        '{"baseURL": "https://gateway.example", "history": "https://a.example"}'
    )
    (tmp_path / "login.json").write_text('{"baseURL": "https://rewritten.example"}')
    agent = AgentSettings("agent http://localhost:5432", ("settings.json",), ("login.json",), ("AGENT_BASE_URL",))
    assert list(map(str, find_provider_addresses(agent, None))) == ["localhost:4000", "gateway.example:443"]
    hosts = {address.host for address in find_provider_addresses(AgentSettings(), AGENT_PRESETS["claude"])}
    assert "api.anthropic.com" in hosts and "api.openai.com" not in hosts
