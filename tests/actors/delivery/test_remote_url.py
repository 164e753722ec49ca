"""The forge's host is derived from the remote, and checked before a run starts."""

import pytest

from shipfold.actors.delivery.remote_url import resolve_remote_project
from shipfold.events.errors import InvalidInputError
from tests.support.environment import run_git
from tests.support.mock_forge import write_short_workflow
from tests.support.prerequisites import require_program
from tests.support.scripted_model import ScriptedModel

SSH_CONFIG = """Host work github.com-work
    HostName github.com
Host firewall
    HostName ssh.github.com
Host git.example.com
    HostName 192.0.2.1
"""
HOST_BY_URL = {
    "git@work:shop/hats.git": "github.com",
    "github.com-work:shop/hats": "github.com",
    "ssh://git@firewall:443/shop/hats.git": "github.com",
    "ssh://git@git.example.com:2222/shop/hats": "git.example.com",
    "https://git.example.com:8443/shop/hats.git": "git.example.com:8443",
    "https://user@git.example.com:443/shop/hats/": "git.example.com",
    "short:shop/hats": "gitlab.com",
}


async def test_remote_resolves_to_the_web_host(tmp_path, monkeypatch):
    require_program("ssh")
    monkeypatch.delenv("GIT_SSH_COMMAND", raising=False)
    (tmp_path / "ssh_config").write_text(SSH_CONFIG)
    run_git(tmp_path, "init", "-q")
    run_git(tmp_path, "config", "core.sshCommand", f"ssh -F {tmp_path}/ssh_config")
    run_git(tmp_path, "config", "url.https://gitlab.com/.insteadOf", "short:")
    for url, host in HOST_BY_URL.items():
        run_git(tmp_path, "config", "remote.origin.url", url)
        assert await resolve_remote_project(tmp_path, "origin") == (host, "shop/hats"), url


async def test_inaccessible_project_is_refused_before_any_model_call(environment, monkeypatch):
    require_program("gh")
    environment.commit_files({"notes.txt": ""})
    run_git(environment.repo, "remote", "add", "origin", "http://github.localhost/shop/hats.git")
    monkeypatch.setenv("GH_CONFIG_DIR", str(environment.directory / "gh"))
    for name in ("GH_TOKEN", "GITHUB_TOKEN", "GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"):
        monkeypatch.setenv(name, environment.model.url)
    with pytest.raises(InvalidInputError, match=r"cannot access github\.localhost/shop/hats"):
        await environment.execute_run(ScriptedModel("a"), *write_short_workflow(), "--ship", "pr")
    assert not environment.model.requests
