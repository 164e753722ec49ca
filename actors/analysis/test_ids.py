"""Parses test ids, which have the form `module::name` or `file::suite > name`."""

import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath


def strip_test_parameters(test_id: str) -> str:
    """Return the id that all cases of a test share: `a::test_add[1-2]` becomes `a::test_add`, as does `/case`."""
    return re.sub(r"^(\S*?::\w+)(\[.*\]|/\S+)$", r"\1", test_id, flags=re.DOTALL)


def list_distinct_tests(test_ids: Iterable[str]) -> list[str]:
    """Return `test_ids` without parameters and without duplicates, in their original order."""
    return list(dict.fromkeys(map(strip_test_parameters, test_ids)))


def get_test_name(test_id: str) -> str:
    """Return the last component of `test_id`, without its module and suites."""
    return re.split("::| > ", test_id)[-1]


def find_test_file(test_id: str, paths: Iterable[str], sources: Mapping[str, str]) -> str:
    """Return the path in `paths` that defines `test_id`, or "" if none matches.

    A Go or Rust test id can lack a file name, so `sources`, the contents by path, is searched for its function.
    """
    location, _, test_name = strip_test_parameters(test_id).partition("::")
    best_path = ""
    best_match_count = 0
    for path in paths:
        if path == location or path.endswith(f"/{location}") or f"func {test_name}(" in sources.get(path, ""):
            return path
        if path.endswith(".rs") and _is_rust_unit_test(location, test_name, path, sources.get(path, "")):
            return path
        class_path = location.partition("$")[0].replace(".", "/")
        if f"/{path}".endswith((f"/{class_path}.java", f"/{class_path}.kt")):
            return path
        if path.endswith(".py"):
            parts = PurePosixPath(path).with_suffix("").parts
            module_names = (".".join(parts[start:]) for start in range(len(parts)))
            match_count = sum(f".{module_name}." in f".{location}." for module_name in module_names)
            if match_count > best_match_count:
                best_path = path
                best_match_count = match_count
    return best_path


def _is_rust_unit_test(crate: str, test_name: str, path: str, source: str) -> bool:
    """Return whether `source` defines the function of `test_name`, and `path` is one of that name's modules."""
    *modules, function_name = test_name.split("::")
    if crate.endswith(".rs") or f"fn {function_name}(" not in source:
        return False
    module_path = PurePosixPath(path.removesuffix("/mod.rs"))
    return module_path.stem in (*modules, crate, "lib", "main")
