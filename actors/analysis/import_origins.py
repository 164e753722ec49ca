"""Resolves each name that a file imports to its fully qualified origin, for any import syntax."""

import ast
import posixpath
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

type ImportOrigins = dict[str, tuple[str, ...]]  # For example, "total" -> ("src", "shop", "total").

# These patterns match a file's tokens joined by single spaces.
_JAVASCRIPT_IMPORTS = (
    re.compile(r"\bimport (?P<names>[\w ,*{}]+?) from '(?P<module>[^']+)'"),
    re.compile(r"\b(const|let|var) (?P<names>\w+|\{[\w ,:]+\}) = require \( '(?P<module>[^']+)' \)"),
)
_RUST_USE = re.compile(r"\buse (?P<module>(\w+ : ?: )+)(?P<names>\w+( as \w+)?|\{[\w ,]+\}) ;")


def get_module_path(path: str) -> tuple[str, ...]:
    """Return the components of the module at `path`. A package's entry file maps to its directory."""
    parts = re.sub(r"\.(py|rs|[cm]?[jt]sx?)$", "", path).split("/")
    if len(parts) > 1 and parts[-1] in ("index", "__init__", "mod"):
        parts.pop()
    return tuple(parts)


def find_python_imports(tree: ast.Module) -> ImportOrigins:
    """Return the origins of the names that the top-level statements of `tree` import."""
    origins: ImportOrigins = {}
    for node in tree.body:
        if isinstance(node, ast.Import):
            origins |= {alias.asname: tuple(alias.name.split(".")) for alias in node.names if alias.asname}
            packages = [alias.name.partition(".")[0] for alias in node.names if not alias.asname]
            origins |= {package: (package,) for package in packages}
        elif isinstance(node, ast.ImportFrom):
            module_path = node.module.split(".") if node.module else []
            origins |= {alias.asname or alias.name: (*module_path, alias.name) for alias in node.names}
    return origins


def find_braced_imports(path: str, token_text: str) -> ImportOrigins:
    """Return the origins of the names imported by `token_text`, the space-joined tokens of the file `path`."""
    origins: ImportOrigins = {}
    for pattern in _JAVASCRIPT_IMPORTS:
        for match in pattern.finditer(token_text):
            target = match["module"].removeprefix("node:").replace("assert/strict", "assert")
            if target.startswith("."):
                target = posixpath.normpath(PurePosixPath(path).parent / target)
            module_path = get_module_path(target)
            namespace_imports, _, named_imports = match["names"].partition("{")
            origins |= {local_name: module_path for _, local_name in _parse_import_list(namespace_imports)}
            origins |= {local_name: (*module_path, name) for name, local_name in _parse_import_list(named_imports)}
    for match in _RUST_USE.finditer(token_text):
        module_path = tuple(re.findall(r"\w+", match["module"]))
        origins |= {local_name: (*module_path, name) for name, local_name in _parse_import_list(match["names"])}
    return origins


def _parse_import_list(import_list: str) -> Iterator[tuple[str, str]]:
    """Yield the exported name and the local name of each entry in the comma-separated `import_list`."""
    for entry in import_list.split(","):
        if identifiers := re.findall(r"\w+", entry):
            yield identifiers[0], identifiers[-1]
