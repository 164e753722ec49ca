"""The declared inputs of npm, pnpm, Yarn and Bun."""

import json
import os
import re

from shipfold.actors.workspace.setup_cache.collector import (
    InputCollector,
    UndeclaredInputsError,
    require_known_options,
)

_INSTALL_FLAGS = {
    *("--frozen-lockfile", "--immutable", "--no-package-lock", "--ignore-scripts", "--legacy-peer-deps"),
    *("--no-audit", "--no-fund", "--prefer-offline", "--silent", "--quiet", "--include", "--omit"),
}
_DEPENDENCY_HOOKS = {"preinstall", "install", "postinstall"}
_PROJECT_HOOKS = {
    *_DEPENDENCY_HOOKS,
    *("prepublish", "preprepare", "prepare", "postprepare", "dependencies", "pnpm:devPreinstall"),
}
# The install hooks of these packages only select a prebuilt binary or print a message.
_SELF_CONTAINED_PACKAGES = {
    *("esbuild", "fsevents", "sharp", "core-js", "core-js-pure", "unrs-resolver"),
    *("@swc/core", "@parcel/watcher", "@tailwindcss/oxide"),
}
_INSTALLED_MANIFEST = re.compile(r"(?:^|/)node_modules/(?P<name>(?:@[^/]+/)?[^/]+)/package\.json$")
_HOOK_FILE = re.compile(r"(^|/)(binding\.gyp|\.pnpmfile\.[^/]*|\.yarn/plugins)$")
_CONFIG_FILE = re.compile(r"(^|/)(package\.json|pnpm-workspace\.yaml|\.npmrc|\.yarnrc[^/]*)$")
# A dependency that is copied from a local path or patched, or an installer plugin.
_LOCAL_REFERENCE = re.compile(
    r"""["'\s](file|link|portal|patch|exec):|patchedDependencies|"injected"|pnpmfile|^plugins:"""
    r"|inject-?[wW]orkspace|offline-mirror|^yarn(Path:|-path) (?!\.yarn/)",
    re.MULTILINE,
)
_DEPENDENCY_TABLES = ("dependencies", "devDependencies", "optionalDependencies")


def collect_node_inputs(collector: InputCollector, arguments: list[str]) -> None:
    """Collect the inputs of an install command with `arguments`.

    Raise UndeclaredInputsError if it may run an install hook, or install a package from a local path. Any package
    in the repository may be a workspace member, so all are checked.
    """
    require_known_options(arguments, _INSTALL_FLAGS)
    runs_hooks = "--ignore-scripts" not in arguments
    for path in collector.listing:
        if _HOOK_FILE.search(path):
            raise UndeclaredInputsError(f"{path} is an install hook")
        if _CONFIG_FILE.search(path):
            text = collector.read_text(path)
            if _LOCAL_REFERENCE.search(text):
                raise UndeclaredInputsError(f"{path} refers to a local package, patch or plugin")
            if path.endswith("package.json"):
                _collect_package_inputs(collector, path, text, runs_hooks=runs_hooks)
    if runs_hooks:
        _reject_dependency_hooks(collector)


def _collect_package_inputs(collector: InputCollector, path: str, text: str, *, runs_hooks: bool) -> None:
    """Collect the inputs that the project's package.json at `path`, with the content `text`, declares."""
    package = json.loads(text)
    if runs_hooks and _PROJECT_HOOKS.intersection(package.get("scripts", {})):
        raise UndeclaredInputsError(f"{path} has an install hook")
    versions = [version for table in _DEPENDENCY_TABLES for version in package.get(table, {}).values()]
    if any(version.startswith((".", "/")) or version.endswith((".tgz", ".tar.gz")) for version in versions):
        raise UndeclaredInputsError(f"{path} has a dependency on a local path")
    # The installer links the executables of a workspace member only if they exist.
    executables = package.get("bin", {})
    for executable in executables.values() if isinstance(executables, dict) else [executables]:
        collector.add_path(os.path.dirname(path), executable)


def _reject_dependency_hooks(collector: InputCollector) -> None:
    """Raise UndeclaredInputsError if an installed package has a hook. Prisma's, for example, reads the project."""
    for path in collector.output_paths:
        match = _INSTALLED_MANIFEST.search(path)
        if match and match["name"] not in _SELF_CONTAINED_PACKAGES:
            package = json.loads(collector.read_text(path))
            if _DEPENDENCY_HOOKS.intersection(package.get("scripts") or {}):
                raise UndeclaredInputsError(f"the dependency {match['name']} has an install hook")
