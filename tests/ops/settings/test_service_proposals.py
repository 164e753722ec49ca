"""Tests of the `[services]` tables that `shipfold init` proposes."""

import tomllib

import pytest

from shipfold.actors.workspace.workspace import open_workspace
from shipfold.ops.settings.service_proposals import format_proposal, propose_services
from tests.support.prerequisites import require_program
from tests.support.task_fixture import get_command_output, open_task_context

GITHUB_WORKFLOW = """
on: pull_request
env: {SHOP_DATABASE: shop_test}
jobs:
  test:
    services:
      db:
        image: postgres:${{ matrix.version }}
        env: {POSTGRES_USER: shop, POSTGRES_DB: "${{ env.SHOP_DATABASE }}"}
        ports: ["5433:5432"]
      cache: {image: "redis:7-alpine", ports: [6379]}
      search: {image: "elasticsearch:8"}
    steps:
      - run: pytest
        env:
          DATABASE_URL: postgres://reader:password@localhost:5433/${{ env.SHOP_DATABASE }}
          REDIS_PORT: ${{ job.services.cache.ports[6379] }}
          DB_TOKEN: ${{ secrets.TOKEN }}
          UNRELATED: value
"""
GITLAB_WORKFLOW = """
test:
  services: [{name: "postgres:16", alias: db}]
  variables: {POSTGRES_DB: shop, DATABASE_URL: "postgresql://postgres@db/$POSTGRES_DB"}
  script: pytest
"""
COMPOSE_FILE = """
services:
  web:
    build: .
    environment: ["DATABASE_URL=postgresql://postgres@db:5432/${NAME:-shop}"]
  db: {image: "docker.io/postgis/postgis:16-3.4"}
"""


async def list_proposals(files):
    async def read_file(path):
        return files[path].encode()

    return await propose_services(list(files), read_file)


async def test_init_proposes_services_that_start(environment):
    require_program("pg_isready")
    require_program("redis-server")
    environment.commit_files({".github/workflows/ci.yml": GITHUB_WORKFLOW})
    assert environment.run_cli_json("init", "--repo", "repo")["services"] == ["db", "cache"]
    text = (environment.repo / "shipfold.toml").read_text()
    assert "# [services.search]" in text
    services = tomllib.loads(text)["services"]
    assert services["db"]["env"].keys() == {"DATABASE_URL", "SHOP_DATABASE"}
    async with (
        open_task_context(environment) as context,
        open_workspace(context, context.run.start_event.base) as workspace,
    ):
        await workspace.start_services()
        query = "select current_user, current_database(), inet_server_port()"
        command = f'psql "$DATABASE_URL" -Atc "{query}" && redis-cli -p $REDIS_PORT ping'
        assert await get_command_output(workspace, command) == "reader|shop_test|5433\nPONG"


@pytest.mark.parametrize("files", [{".gitlab-ci.yml": GITLAB_WORKFLOW}, {"compose.yaml": COMPOSE_FILE}])
async def test_container_address_becomes_the_local_port(files):
    (proposal,) = await list_proposals(files)
    assert proposal.service.env["DATABASE_URL"] == "postgresql://postgres@127.0.0.1:$PORT/shop"
    assert 'CREATE DATABASE "shop"' in proposal.service.command


async def test_image_variant_with_a_required_password_variable():
    text = COMPOSE_FILE.replace("postgres@", "postgres:${PASSWORD:?not set}@").replace(
        "/postgis:", "/postgres-ssl:"
    )
    (proposal,) = await list_proposals({"compose.yaml": text})
    assert proposal.service.env == {"DATABASE_URL": "postgresql://postgres:unused@127.0.0.1:$PORT/shop"}


async def test_jobs_with_the_same_server_share_one_service_with_all_databases():
    text = GITLAB_WORKFLOW + "other: {services: [postgres], variables: {POSTGRES_DB: reports}, script: make}"
    (proposal,) = await list_proposals({".gitlab-ci.yml": text})
    assert 'CREATE DATABASE "reports"' in proposal.service.command


async def test_workflow_takes_precedence_over_compose_file():
    proposals = await list_proposals({".gitlab-ci.yml": GITLAB_WORKFLOW, "compose.yaml": COMPOSE_FILE})
    assert [proposal.container.source_path for proposal in proposals] == [".gitlab-ci.yml"]


@pytest.mark.parametrize("text", ["[", "services: 1", "services: [a]", "services: {db: [1], web: {image: []}}"])
async def test_malformed_compose_file_has_no_proposal(text):
    assert await list_proposals({"compose.yaml": text}) == []


async def test_repository_text_does_not_become_a_command_or_a_setting():
    text = r"""services: {"d]b": {image: "postgres:1\nbudget = 1", environment: {POSTGRES_DB: "a'; false"}}}"""
    (proposal,) = await list_proposals({"compose.yaml": text})
    assert "false" not in proposal.service.command
    assert "budget" not in tomllib.loads(format_proposal(proposal))
