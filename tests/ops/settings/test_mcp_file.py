"""A repository's .mcp.json: trust, notices and `doctor`."""

import json

import pytest

from shipfold.events.errors import InvalidInputError
from shipfold.events.project import ProjectRequested
from shipfold.ops import bootstrap
from shipfold.ops.runs.create import build_start_event
from shipfold.ops.settings import config, mcp_file, trust
from tests.support.task_fixture import open_task_context


def write_servers(environment, **servers):
    environment.commit_files({".mcp.json": json.dumps({"mcpServers": servers})})


def trust_servers(root):
    trust.set_file_trust(str(root), ".mcp.json", mcp_file.read_mcp_file(root).layer)


async def test_untrusted_file_is_ignored_with_a_notice(environment):
    write_servers(environment, docs={"command": "docs-server"})
    async with open_task_context(environment) as context:
        assert context.host_settings.mcp == {}
        assert any("shipfold trust" in notice for notice in context.run.start_event.notices)


def test_trust_covers_exact_values_and_the_users_server_takes_precedence(environment):
    root = environment.repo
    docs = {"command": "docs-server", "env": {"KEY": "${DOCS_KEY}"}}
    write_servers(
        environment,
        docs=docs | {"hosts": ["example.com"]},
        tracker={"type": "http", "url": "https://example.com/mcp"},
        legacy={"type": "sse", "url": "https://example.com/sse"},
        unused={"command": "unused", "disabled": True},
    )
    config.get_user_config_path().write_text("mcp.tracker.url = 'https://example.org/mcp'")
    trust_servers(root)
    layer, (notice,) = mcp_file.load_trusted_servers(root)
    assert layer == {"mcp": {"docs": docs}}
    assert "'legacy'" in notice
    write_servers(environment, docs=docs | {"args": ["--other"]})
    assert mcp_file.load_trusted_servers(root).layer == {}


@pytest.mark.parametrize("text", ["", "[]", '{"mcpServers": {"a": {"args": 1}}}'])
def test_invalid_file_results_in_a_notice(tmp_path, text):
    (tmp_path / ".mcp.json").write_text(text)
    layer, (notice,) = mcp_file.load_trusted_servers(tmp_path)
    assert layer == {} and "it is invalid" in notice


async def test_request_cannot_set_a_server(environment):
    request = ProjectRequested(repo=str(environment.repo), spec="Do it", settings={"mcp": {"a": {"command": "a"}}})
    with pytest.raises(InvalidInputError, match="a request cannot set mcp"):
        await build_start_event(None, bootstrap.create_host(), "run", request, "")


def test_doctor_starts_servers_in_a_copy_of_the_repository(environment):
    environment.commit_files({"server.sh": "echo the database is missing >&2; exit 1"})
    write_servers(environment, docs={"command": "sh", "args": ["server.sh"]})
    trust_servers(environment.repo)
    arguments = ("doctor", "--repo", "repo", "--set", "chromium=/no/such/browser")
    checks = {check["check"]: check for check in environment.run_cli_json(*arguments, expected_status=1)["checks"]}
    assert checks["mcp"]["state"] == "problem"
    assert "the database is missing" in checks["mcp"]["detail"]
