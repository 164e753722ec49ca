"""Gate detection, `init`, `trust` and `doctor`, and end-to-end runs on Node.js and Go projects."""

import json
import shutil
import tomllib
from unittest.mock import ANY

import pytest

from shipfold.events.errors import InvalidInputError
from shipfold.ops.settings import config, gate_detection, project_directory
from tests.support.mock_llm import call_tool
from tests.support.prerequisites import require_program
from tests.support.scripted_model import ScriptedModel, build_finish_call
from tests.support.task_fixture import open_task_context

CREATE_VENV = "python3 -m venv .venv"
PIP_INSTALL = ".venv/bin/python -m pip install -q"
PYTEST = ".venv/bin/python -m pytest"
PACKAGE = json.dumps({"name": "it", "version": "1.0.0", "scripts": {"test": "node --test"}})


def make_project(files):
    async def read_file(name):
        return files[name].encode()

    return list(files), read_file


@pytest.mark.parametrize(
    ("files", "setup", "test"),
    [
        (
            {
                "pyproject.toml": "\ufeff[project]\r\noptional-dependencies = {test = [], docs = []}\r\n",
                "src/a.py": "",
            },
            [CREATE_VENV, f"{PIP_INSTALL} -e '.[test]' pytest"],
            [PYTEST],
        ),
        (
            {"requirements.txt": "", "manage.py": ""},
            [CREATE_VENV, f"{PIP_INSTALL} -r requirements.txt pytest"],
            [".venv/bin/python manage.py test"],
        ),
        ({"pyproject.toml": "[project]\ndependencies = ['pytest']", "uv.lock": ""}, ["uv sync"], [PYTEST]),
        (
            {"pyproject.toml": "[project]\noptional-dependencies.dev = ['a>1']", "main.py": "", "shop.py": ""},
            [CREATE_VENV, ANY, f"{PIP_INSTALL} -r .venv/dependencies.txt 'a>1' pytest"],
            [PYTEST],
        ),
        (
            {"pyproject.toml": "[build-system]\n[tool.poetry.group.dev.dependencies]\na = '^1'\nb.path = '../b'"},
            [CREATE_VENV, f"{PIP_INSTALL} -e . a pytest"],
            [PYTEST],
        ),
        (
            {"setup.py": "setup(extras_require={'test': []})"},
            [CREATE_VENV, f"{PIP_INSTALL} -e '.[test]' pytest"],
            [PYTEST],
        ),
        ({"tests/test_it.py": ""}, None, ["python3 -m pytest"]),
        ({"package.json": PACKAGE, "package-lock.json": ""}, ["npm ci"], ["npm test"]),
        ({"package.json": PACKAGE, "pnpm-lock.yaml": ""}, ["pnpm install --frozen-lockfile"], ["pnpm test"]),
        ({"go.mod": "", "Makefile": "test:\n"}, ["go mod download"], ["go test ./..."]),
        ({"Cargo.toml": "[workspace]"}, ["cargo fetch"], ["cargo test --workspace"]),
        ({"Makefile": "test := no\nall check: it\n"}, None, ["make check"]),
        (
            {"my app/go.mod": "", "docs/package.json": PACKAGE},
            ["cd './my app' && go mod download"],
            ["cd './my app' && go test ./..."],
        ),
        ({"package.json": '{"scripts": {"test": "echo Error: no test specified"}}'}, None, None),
        ({"package.json": "[", "pyproject.toml": "=", "README.md": ""}, None, None),
    ],
)
async def test_gates_are_detected_from_manifests(monkeypatch, files, setup, test):
    monkeypatch.setattr(shutil, "which", lambda name: f"/bin/{name}")
    gates = await gate_detection.detect_gates(*make_project(files))
    assert (gates.get("setup"), gates.get("test")) == (setup, test)


async def test_user_gate_gets_only_the_setup_that_it_needs(monkeypatch):
    project = make_project({"requirements.txt": "", "package.json": PACKAGE, "package-lock.json": ""})
    assert await gate_detection.detect_setup_commands(["pytest -q"], *project) == []
    assert await gate_detection.detect_setup_commands(["npx vitest run"], *project) == ["npm ci"]
    monkeypatch.setenv("PATH", "")
    assert (await gate_detection.detect_setup_commands(["pytest -q"], *project))[0] == CREATE_VENV
    assert await gate_detection.detect_setup_commands(["pytest -q"], *make_project({})) == [
        CREATE_VENV,
        f"{PIP_INSTALL} pytest",
    ]


def test_init_writes_loadable_settings_and_does_not_overwrite(environment):
    environment.commit_files({"requirements.txt": ""})
    output = environment.run_cli_json("init", "--repo", "repo")
    text = (environment.repo / config.CONFIG_FILE_NAME).read_text()
    assert config.parse_layer(tomllib.loads(text), "") == {"gates": output["gates"]}
    assert output["gates"]["test"] == [PYTEST]
    assert "--force" in environment.run_cli_json("init", "--repo", "repo", expected_status=2)["error"]


async def test_malformed_manifest_is_reported(environment):
    environment.commit_files({"package.json": '{"scripts": {"test": "jest",}}'})
    with pytest.raises(InvalidInputError, match=r"package\.json is not valid JSON.*line 1"):
        await project_directory.detect_project_gates(environment.repo)


async def test_repository_host_settings_require_trust(environment):
    environment.commit_files({config.CONFIG_FILE_NAME: "sandbox.network = false"})
    async with open_task_context(environment) as context:
        assert not context.host_settings.sandbox.network
    environment.commit_files(
        {config.CONFIG_FILE_NAME: 'api_base = "http://localhost:9"\nsandbox.read = ["~/project"]\n'}
    )
    with pytest.raises(InvalidInputError, match=r"api_base.*sandbox\.read.*is not trusted.*shipfold trust"):
        await environment.execute_run(ScriptedModel("one"))
    environment.run_cli_json("trust", "--repo", "repo")
    async with open_task_context(environment, "--set", 'sandbox.read=["~/flag"]', gate="true") as context:
        assert context.host_settings.sandbox.read == ("~/project", "~/flag")
        assert context.host_settings.api_base == environment.model.url
    environment.commit_files({config.CONFIG_FILE_NAME: "sandbox.enabled = false"})
    with pytest.raises(InvalidInputError, match="has changed since you trusted it"):
        await environment.execute_run(ScriptedModel("one"))


def test_doctor_reports_a_fix_for_each_failed_check(environment):
    environment.commit_files({"go.mod": ""})
    arguments = ("doctor", "--repo", "repo", "--set", "chromium=/no/such/browser")
    checks = {check["check"]: check for check in environment.run_cli_json(*arguments, expected_status=1)["checks"]}
    failed_checks = {
        name: check["state"] for name, check in checks.items() if check["state"] != "ok" and check["fix"]
    }
    assert failed_checks == {"keys": "warning", "models": "problem", "browser": "warning"}
    assert "go test" in checks["repository"]["detail"]
    assert {"git", "nats", "sandbox"} < set(checks)
    assert environment.run_cli_json(*arguments, "--model", "local", "--api-base", environment.model.url)["ok"]


NODE_PROJECT = (
    {"package.json": PACKAGE, "it.test.js": "require('node:test')('old', () => {})"},
    {
        "one.js": "exports.name = () => 'one'",
        "one.test.js": "require('node:test')('name', t => require('assert')(require('./one').name() == 'one'))",
    },
)
GO_PROJECT = (
    {
        "go.mod": "module it\n\ngo 1.19\n",
        "it_test.go": 'package it\nimport "testing"\nfunc TestOld(*testing.T) {}\n',
        "it.go": "package it\n",
    },
    {
        "one.go": 'package it\nfunc Name() string { return "one" }\n',
        "one_test.go": 'package it\nimport "testing"\nfunc TestName(t *testing.T) {\n'
        'if Name() != "one" { t.Fail() } }\n',
    },
)


@pytest.mark.parametrize(
    ("tool", "base_files", "new_files"), [("npm", *NODE_PROJECT), ("go", *GO_PROJECT)], ids=["node", "go"]
)
async def test_node_and_go_projects_run_without_settings(environment, tool, base_files, new_files):
    require_program(tool)
    environment.commit_files(base_files)
    script = ScriptedModel("one")
    tests = ["one.test.js::name" if tool == "npm" else "it::TestName"]
    evidence = [{"criterion": "C1", "met": True, "reason": "read", "files": list(new_files), "tests": tests}]
    script.overrides = {
        "build/*": [
            [call_tool("write", path=path, content=text) for path, text in new_files.items()],
            build_finish_call(),
        ],
        "*": lambda request: (
            script.build_verdict(request, evidence=evidence) if "evidence" in request.finish_fields else None
        ),
    }
    run = await environment.execute_run(script, gate=None)
    assert run.state == "delivered"
    assert run.delivery.gates[-1].command.startswith(f"{tool} test")
