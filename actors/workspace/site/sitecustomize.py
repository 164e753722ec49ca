"""Makes Python import the project from the workspace, and never from the user's checkout.

The user's venv usually has an install of their checkout, which a gate would otherwise test. This directory is on
PYTHONPATH, so every Python 3 that a command starts runs this file: it must not use newer syntax or libraries.
"""

import os
import sys


def _redirect_imports(checkout: str, work_tree: str) -> None:
    """Replace each import location in `checkout` with the corresponding one in `work_tree`."""
    preserved_directories = [work_tree, *_list_interpreter_directories(checkout)]

    def redirect_path(path: str) -> str:
        real_path = os.path.realpath(path) if os.path.isabs(path) else ""
        if not _is_within(real_path, checkout):
            return path
        if any(_is_within(real_path, directory) for directory in preserved_directories):
            return path
        return work_tree + real_path[len(checkout) :]

    sys.path[:] = map(redirect_path, sys.path)
    for site_directory in [entry for entry in sys.path if entry.endswith("-packages") and os.path.isdir(entry)]:
        for name in sorted(os.listdir(site_directory)):
            if name.endswith(".pth"):  # Python has skipped the lines whose directories the sandbox hides.
                for line in _read_text(site_directory, name).splitlines():
                    directory = redirect_path(line.rstrip())
                    if directory != line.rstrip() and directory not in sys.path:
                        sys.path.append(directory)
            elif name.endswith(".dist-info"):
                source_directory = _get_source_directory(site_directory, name)
                directory = redirect_path(source_directory)
                if directory != source_directory:
                    if os.path.isdir(os.path.join(directory, "src")):
                        directory = os.path.join(directory, "src")
                    sys.path.insert(sys.path.index(site_directory), directory)

    # The import hooks of setuptools and `editables` map module names to paths, and do not use sys.path.
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__") or name == "editables.redirector":
            finder = getattr(module, "RedirectingFinder", None)
            for mapping in (getattr(module, "MAPPING", {}), getattr(finder, "_redirections", {})):
                mapping.update({module_name: redirect_path(path) for module_name, path in mapping.items()})
            for directories in getattr(module, "NAMESPACES", {}).values():
                directories[:] = map(redirect_path, directories)


def _list_interpreter_directories(checkout: str) -> "list[str]":
    """Return the directories of this interpreter's libraries, except any that contains `checkout`."""
    directories = []
    for prefix in (sys.prefix, sys.base_prefix):
        directory = os.path.realpath(prefix)
        if directory == checkout:  # The checkout itself is a venv.
            directory = os.path.join(directory, "lib")
        if not _is_within(checkout, directory):
            directories.append(directory)
    return directories


def _get_source_directory(site_directory: str, metadata_name: str) -> str:
    """Return the directory from which `pip install .` copied a distribution, or "" for any other install."""
    origin = _read_text(site_directory, metadata_name, "direct_url.json")
    if '"dir_info"' not in origin or '"editable":true' in origin.replace(" ", ""):
        return ""
    from urllib.parse import unquote  # Imported here because most interpreter starts do not need it.

    return unquote(origin.partition('"file://')[2].partition('"')[0])


def _is_within(path: str, directory: str) -> bool:
    return (path + os.sep).startswith(directory + os.sep)


def _read_text(*segments: str) -> str:
    """Return the text of the file whose path consists of `segments`, or "" if it is unreadable."""
    try:
        with open(os.path.join(*segments), "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _import_shadowed_module() -> None:
    """Import the `sitecustomize` module that this one shadows, if there is one."""
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError:
        sys.modules[__name__] = this_module


if __name__ == "sitecustomize":
    if "SHIPFOLD_CHECKOUT" in os.environ:
        _redirect_imports(os.environ["SHIPFOLD_CHECKOUT"], os.environ["SHIPFOLD_TREE"])
    _import_shadowed_module()
