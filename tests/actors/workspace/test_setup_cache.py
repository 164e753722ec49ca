"""Which changes to a commit invalidate a cached setup."""

import json
from functools import partial
from pathlib import PurePosixPath

import pytest

from shipfold.actors.git.objects import DIRECTORY_MODE, FILE_MODE, SYMLINK_MODE, GitObject
from shipfold.actors.workspace.setup_cache.inputs import find_setup_inputs
from shipfold.actors.workspace.setup_cache.key import compute_setup_key
from shipfold.ops.settings.gate_detection import detect_gates
from tests.support.user_home import write_executables

SOURCE_FILES = {"src/app/__init__.py": "", "src/app/core.py": "", "README.md": ""}
PYPROJECT = '[project]\nname = "app"\nversion = "1"\nreadme = "README.md"\n'
BUILD_SYSTEM = '[build-system]\nrequires = ["{0}>=1"]\nbuild-backend = "{1}"\n'
HATCH_PYPROJECT = BUILD_SYSTEM.format("hatchling", "hatchling.build") + PYPROJECT
DYNAMIC_PYPROJECT = HATCH_PYPROJECT.replace('version = "1"', 'dynamic = ["version"]')


def build_listing(files):
    listing = {}
    for path, text in sorted(files.items()):
        for parent in reversed(PurePosixPath(path).parents[:-1]):
            listing[str(parent)] = (DIRECTORY_MODE, "")
        listing[path] = (FILE_MODE, GitObject("blob", text.encode()).object_id)
    return listing


def is_setup_invalidated(root, commands, files, changed_path="src/app/core.py", outputs=None):
    """Return whether a setup that ran on `files` and created `outputs` reruns after `changed_path` is written."""
    files = SOURCE_FILES | files
    outputs = outputs or {}
    write_executables(root, files | outputs)
    inputs = find_setup_inputs(commands, root, build_listing(files), outputs)
    compute_key = partial(compute_setup_key, inputs, commands=commands, host_inputs=())
    return compute_key(build_listing(files)) != compute_key(build_listing(files | {changed_path: "changed"}))


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": HATCH_PYPROJECT + '[project.optional-dependencies]\ntest = ["a"]\n'},
        {"pyproject.toml": PYPROJECT + 'dependencies = ["a"]\n[dependency-groups]\ndev = ["b"]\n'},
        {"requirements.txt": "a[b]>=1 ; os_name == 'posix'  # note\nc==2 \\\n  --hash=sha256:00\n"},
        {"package.json": '{"scripts": {"test": "node --test"}}', "package-lock.json": "{}"},
        {"package.json": '{"scripts": {"test": "node --test"}}', "yarn.lock": ""},
        {"web/package.json": '{"scripts": {"test": "node --test"}}', "api/pyproject.toml": PYPROJECT},
        {"package.json": '{"scripts": {"test": "jest"}, "packageManager": "yarn@4.5.0"}', "yarn.lock": ""},
        {"package.json": '{"scripts": {"test": "jest"}}', "pnpm-lock.yaml": ""},
        {"pyproject.toml": HATCH_PYPROJECT + "\n[tool.ruff]\n"},
        {"go.mod": "module app"},
        {"Cargo.toml": "[package]"},
    ],
)
async def test_detected_setup_depends_on_manifests_and_not_on_source(tmp_path, files):
    async def read_file(path):
        return files[path].encode()

    commands = (await detect_gates(list(files), read_file))["setup"]
    assert not is_setup_invalidated(tmp_path, commands, files)
    for manifest in files:
        assert is_setup_invalidated(tmp_path, commands, files, manifest)


@pytest.mark.parametrize("command", ["uv sync --extra=test --group dev", "poetry install --no-interaction"])
def test_lock_file_installers_do_not_depend_on_source(tmp_path, command):
    files = {"pyproject.toml": HATCH_PYPROJECT}
    assert not is_setup_invalidated(tmp_path, [command], files)
    assert is_setup_invalidated(tmp_path, [command], files, "uv.lock")


@pytest.mark.parametrize(
    ("command", "files"),
    [
        ("make deps", {}),
        ("npm ci && npm run build", {"package.json": "{}"}),
        ("npm ci | cat src/app/core.py", {"package.json": "{}"}),
        ("pip install $(cat src/app/core.py)", {}),
        ("pip install a || cp -r src copy", {}),
        ("pip install 'unterminated", {}),
        ("bin/npm ci", {"bin/npm": ""}),
        ("python -m pip install a", {"pip.py": ""}),
        ("pip install .", {"pyproject.toml": PYPROJECT}),
        ("pip install --find-links wheels a", {}),
        ("pip install -r a.txt", {"a.txt": "-r b.txt", "b.txt": "./src"}),
        ("pip install -r a.txt", {"a.txt": "app @ file:src"}),
        ("pip install -r a.txt", {"a.txt": "-r a.txt"}),
        ("pip install -r generated.txt", {}),
        ("pip install -e .", {"pyproject.toml": PYPROJECT, "setup.py": ""}),
        ("pip install -e .", {"pyproject.toml": PYPROJECT, "setup.cfg": "[options]"}),
        ("pip install -e .", {"pyproject.toml": BUILD_SYSTEM.format("maturin", "maturin") + PYPROJECT}),
        ("pip install -e .", {"pyproject.toml": BUILD_SYSTEM.format("cython", "setuptools.build_meta")}),
        ("pip install -e .", {"pyproject.toml": HATCH_PYPROJECT + "[tool.hatch.build.hooks.custom]"}),
        ("pip install -e .", {"pyproject.toml": DYNAMIC_PYPROJECT}),
        ("pip install -e .", {"pyproject.toml": "not toml"}),
        ("uv sync --no-editable", {"pyproject.toml": PYPROJECT}),
        ("uv sync", {"pyproject.toml": PYPROJECT + '[tool.uv.sources]\na = {path = "a"}'}),
        ("poetry install --no-root", {"pyproject.toml": '[tool.poetry.dependencies]\na = {path = "a"}'}),
        ("npm ci", {"package.json": '{"scripts": {"prepare": "tsc"}}'}),
        ("npm ci", {"package.json": "{}", "lib/package.json": '{"scripts": {"postinstall": "tsc"}}'}),
        ("npm ci", {"package.json": "{}", "binding.gyp": ""}),
        ("yarn install", {"package.json": '{"dependencies": {"a": "file:src"}}'}),
        ("yarn install", {"package.json": '{"dependencies": {"a": "./src"}}'}),
        ("pnpm install", {"package.json": "{}", "pnpm-workspace.yaml": "patchedDependencies:"}),
    ],
)
def test_setup_with_undeclared_inputs_depends_on_whole_tree(tmp_path, command, files):
    assert is_setup_invalidated(tmp_path, [command], files)


@pytest.mark.parametrize(("name", "expected"), [("@prisma/client", True), ("esbuild", False)])
def test_unknown_dependency_hook_makes_setup_depend_on_whole_tree(tmp_path, name, expected):
    outputs = {f"node_modules/{name}/package.json": json.dumps({"scripts": {"postinstall": "node install.js"}})}
    files = {"package.json": "{}"}
    assert is_setup_invalidated(tmp_path, ["npm ci"], files, outputs=outputs) == expected
    assert not is_setup_invalidated(tmp_path, ["npm ci --ignore-scripts"], files, outputs=outputs)


@pytest.mark.parametrize(
    ("changed_path", "expected"),
    [("deps/base.in", True), ("deps/pins.in", True), ("a.whl", True), ("deps/unused.in", False)],
)
def test_files_named_by_requirements_are_inputs(tmp_path, changed_path, expected):
    files = {"deps/base.in": "-c pins.in\na.whl", "deps/pins.in": "b==1", "deps/unused.in": "", "a.whl": ""}
    assert is_setup_invalidated(tmp_path, ["pip install -r deps/base.in"], files, changed_path) == expected


@pytest.mark.parametrize(
    ("changed_path", "expected"),
    [
        ("src/other/__init__.py", True),
        ("src/module.py", True),
        ("module.py", True),
        ("setup.py", True),
        ("README.md", True),
        ("src/app/version.py", True),
        ("src/app/new.py", False),
        ("src/app/__init__.py", False),
    ],
)
def test_editable_install_depends_on_package_layout_and_metadata_files(tmp_path, changed_path, expected):
    pyproject = DYNAMIC_PYPROJECT + '[tool.hatch.version]\npath = "src/app/version.py"'
    files = {"pyproject.toml": pyproject, "src/app/version.py": ""}
    assert is_setup_invalidated(tmp_path, ["pip install -e '.[test]'"], files, changed_path) == expected


def test_symlinked_manifest_makes_setup_depend_on_whole_tree(tmp_path):
    assert find_setup_inputs(["go mod download"], tmp_path, {"go.mod": (SYMLINK_MODE, "")}, ()).scope == "tree"
