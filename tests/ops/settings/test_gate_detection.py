"""Detection in workspaces, mixed repositories, CI workflows and pre-commit configurations."""

import json
import shutil

import pytest

from shipfold.ops.settings.ci_workflows import load_ci_jobs
from shipfold.ops.settings.gate_detection import detect_gates
from tests.support.scripted_model import ScriptedModel

PIP_INSTALL = ".venv/bin/python -m pip install -q"
PYTEST = ".venv/bin/python -m pytest"
PYPROJECT = "[build-system]\n[project]\nname = 'app'\n"
WORKFLOW_PATH = ".github/workflows/ci.yml"


def build_package(scripts=None, **fields):
    return json.dumps({"scripts": scripts or {}, **fields})


def build_workflow(*steps, trigger="pull_request"):
    steps = [{"run": step} if isinstance(step, str) else step for step in steps]
    return json.dumps({"on": trigger, "jobs": {"check": {"steps": steps}}})


def build_reader(files):
    async def read_file(path):
        return files[path].encode()

    return read_file


@pytest.fixture
def detect(monkeypatch):
    """Return a function that detects the gates of `files`, on a host that has only `programs`."""

    async def detect_files(files, programs=()):
        monkeypatch.setattr(shutil, "which", lambda name: f"/bin/{name}" if name in programs else None)
        return await detect_gates(sorted(files), build_reader(files))

    return detect_files


MEMBER = {"packages/a/package.json": build_package({"test": "node --test"}), "packages/a/a.test.js": ""}
WORKSPACE = {**MEMBER, "package.json": build_package(workspaces=["packages/*"])}
PNPM_WORKSPACE = {**MEMBER, "package.json": "{}", "pnpm-workspace.yaml": "packages: ['./packages/**']"}
NPM_MEMBERS_TEST = "npm run test --workspaces --if-present"


@pytest.mark.parametrize(
    ("files", "expected_commands"),
    [
        (WORKSPACE, [NPM_MEMBERS_TEST]),
        (
            WORKSPACE | {"packages/b/package.json": build_package({"test": "playwright test"})},
            ["cd ./packages/a && npm test"],
        ),
        (
            PNPM_WORKSPACE | {"package.json": build_package({"test": "pnpm --filter b test"})},
            ["pnpm --recursive --no-bail run test"],
        ),
        (WORKSPACE | {"yarn.lock": ""}, [NPM_MEMBERS_TEST]),
        (
            WORKSPACE | {"yarn.lock": "", ".yarnrc.yml": ""},
            ["yarn workspaces foreach --all --topological-dev --exclude . run test"],
        ),
        (PNPM_WORKSPACE, ["pnpm --recursive --no-bail run test"]),
        (PNPM_WORKSPACE | {"turbo.json": '{"tasks": {"test": {}}}'}, ["pnpm exec turbo run test --continue"]),
        (
            MEMBER | {"package.json": build_package({"test": "mocha"}, workspaces=["packages/*"])},
            ["npm test", NPM_MEMBERS_TEST],
        ),
        (
            MEMBER | {"package.json": build_package({"test": "turbo run test"}, workspaces=["packages/*"])},
            ["npm test"],
        ),
        (
            WORKSPACE | {"api/pyproject.toml": PYPROJECT, "api/tests/test_api.py": ""},
            [f"cd ./api && {PYTEST}", NPM_MEMBERS_TEST],
        ),
        (
            MEMBER | {"pyproject.toml": PYPROJECT, "tests/test_app.py": ""},
            [PYTEST, "cd ./packages/a && npm test"],
        ),
        (MEMBER | {"requirements.txt": "mkdocs"}, ["cd ./packages/a && npm test"]),
        (
            {"setup.py": "", "test_app.py": "", "plugins/a/setup.py": "", "plugins/a/test_a.py": ""},
            [f"{PYTEST} --ignore=plugins/a", f"cd ./plugins/a && {PYTEST}"],
        ),
        (
            dict.fromkeys(
                ["go.mod", "a_test.go", "sdk/v2/go.mod", "sdk/v2/b_test.go", "cli/go.mod", "cli/main.go"], ""
            )
            | {"testdata/x/go.mod": "", "testdata/x/x_test.go": ""},
            ["go test ./...", "cd ./sdk/v2 && go test ./..."],
        ),
        (
            {"rust/Cargo.toml": "[workspace]", "rust/a/Cargo.toml": "", "rust/a/src/lib.rs": "#[test]"},
            ["cd ./rust && cargo test --workspace"],
        ),
        (
            {"pom.xml": "", "a/pom.xml": "", "a/src/test/java/ATest.java": ""},
            ["mvn --batch-mode --fail-at-end test"],
        ),
        ({"pom.xml": "", "mvnw": ""}, ["./mvnw --batch-mode --fail-at-end test"]),
        ({"settings.gradle.kts": "", "gradlew": ""}, ["./gradlew --no-daemon --continue test"]),
        ({"Gemfile": "", "spec/a_spec.rb": ""}, ["bundle exec rspec"]),
        ({"ci/test.sh": "", WORKFLOW_PATH: build_workflow("./ci/test.sh -v", "./test.sh")}, ["./ci/test.sh -v"]),
    ],
)
async def test_every_package_is_tested_once(detect, files, expected_commands):
    programs = ["pnpm", "yarn"]
    assert (await detect(files, programs))["test"] == expected_commands


@pytest.mark.parametrize(
    ("declaration", "lock_files", "expected_command"),
    [
        ("pnpm@9.1.0+sha512.ab", {"pnpm-lock.yaml": ""}, "npx --yes pnpm@9.1.0 install --frozen-lockfile"),
        ("", {"pnpm-lock.yaml": "lockfileVersion: '6.0'"}, "npx --yes pnpm@8 install --frozen-lockfile"),
        ("yarn@4.5.0", {}, "npx --yes --package=@yarnpkg/cli-dist@4.5.0 yarn install --no-immutable"),
        ("", {"yarn.lock": ""}, "npx --yes yarn@1 install --frozen-lockfile"),
        ("yarn@4.5.0", {"yarn.lock": ""}, "npx --yes --package=@yarnpkg/cli-dist@4.5.0 yarn install --immutable"),
    ],
)
async def test_missing_package_manager_runs_through_npx(detect, declaration, lock_files, expected_command):
    files = {"package.json": build_package({"test": "jest"}, packageManager=declaration), **lock_files}
    assert (await detect(files))["setup"] == [expected_command]


async def test_uv_workspace_members_share_one_environment(detect):
    files = {"pyproject.toml": "[tool.uv.workspace]\nmembers = ['libs/*']\n# pytest"}
    files |= {"libs/a/pyproject.toml": PYPROJECT, "libs/a/tests/test_a.py": "", "libs/b/pyproject.toml": PYPROJECT}
    assert await detect(files, ["uv"]) == {
        "setup": ["uv sync --all-packages"],
        "test": [f"cd ./libs/a && ../../{PYTEST}"],
    }
    assert (await detect(files))["setup"][-1] == f"{PIP_INSTALL} -e ./libs/a -e ./libs/b pytest"


async def test_requirements_are_installed_before_the_project(detect):
    gates = await detect({"pyproject.toml": PYPROJECT, "requirements-dev.txt": "app==1.0"})
    assert gates["setup"][1:] == [f"{PIP_INSTALL} -r requirements-dev.txt", f"{PIP_INSTALL} -e . pytest"]


async def test_only_local_read_only_linters_are_taken_from_ci(detect):
    workflow = build_workflow(
        "uv run --frozen mypy --strict src  # Types\nruff check --fix .\nblack .",
        "flake8 ${{ matrix.path }}",
        "if true; then\n  pylint app\nfi",
        {"run": "pyright", "continue-on-error": True},
        "twine upload dist/*",
    )
    files = {"pyproject.toml": PYPROJECT, WORKFLOW_PATH: workflow}
    files[".github/workflows/release.yml"] = build_workflow("isort --check .", trigger="release")
    files[".gitlab-ci.yml"] = ".base: {script: [ruff format --check app]}\nstyle: {extends: .base}"
    gates = await detect(files)
    assert gates["optional"] == [".venv/bin/mypy --strict src", ".venv/bin/ruff format --check app"]
    assert gates["setup"][-1] == f"{PIP_INSTALL} mypy ruff || true"


async def test_pre_commit_hooks_run_in_check_mode_at_their_version(detect):
    config = "repos:\n- rev: v0.9.1\n  hooks:\n  - {id: ruff, args: [--fix]}\n  - id: other\n"
    config += "- hooks: [{id: ruff-format, entry: make, args: [format]}]"
    gates = await detect({"pyproject.toml": PYPROJECT, ".pre-commit-config.yaml": config})
    assert gates["optional"] == [".venv/bin/ruff check .", ".venv/bin/ruff format --check ."]
    assert gates["setup"][-1] == f"{PIP_INSTALL} ruff==0.9.1 || true"


async def test_package_scripts_that_modify_files_are_not_gates(detect):
    scripts = {"test": "jest", "lint": "npm run style", "style": "eslint --fix .", "typecheck": "tsc"}
    scripts |= {"lint:css": "stylelint .", "lint:unused": "knip", "format-fix": "rewrite ."}
    gates = await detect(
        {
            "package.json": build_package(scripts),
            WORKFLOW_PATH: build_workflow("npm run lint:css", "npm run format-fix"),
        }
    )
    assert gates["optional"] == ["npm run typecheck", "npm run lint:css"]


@pytest.mark.parametrize(
    "text", ["[", "- a", "jobs: 1", "jobs: {[a]: b}", "\0", pytest.param("[" * 2000, id="deep")]
)
async def test_malformed_workflow_has_no_jobs(text):
    files = {WORKFLOW_PATH: text, ".gitlab-ci.yml": text}
    assert await load_ci_jobs(files, build_reader(files)) == []


async def test_optional_gate_is_enforced_only_if_it_passes_on_the_base(environment):
    environment.commit_files({"shipfold.toml": "gates.optional = ['test -d .', 'test -e missing']"})
    run = await environment.execute_run(ScriptedModel("one"))
    assert run.state == "delivered"
    assert [gate.command for gate in run.delivery.gates if gate.kind == "format"] == ["test -d ."]
    assert run.baseline.failure_count == 0
    assert run.baseline.summary.endswith("dropped for failing on the base commit: `test -e missing`")
