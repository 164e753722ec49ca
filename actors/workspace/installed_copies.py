"""Finds the Python source that `pip install .` copied from the user's checkout into site-packages.

`site/sitecustomize.py` makes Python import the workspace instead, but a command that replaces or ignores
PYTHONPATH does not load it. The sandbox hides these copies, so such a command fails instead of testing them.
"""

import csv
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from shipfold.actors.sandbox.pth_files import find_site_directories


def find_installed_copies(readable_paths: Iterable[Path], checkout: Path) -> tuple[Path, ...]:
    """Return the packages and modules under `readable_paths` that were copied from `checkout`."""
    copies: set[Path] = set()
    for site_directory in {directory for path in set(readable_paths) for directory in find_site_directories(path)}:
        for origin_file in site_directory.glob("*.dist-info/direct_url.json"):
            with suppress(OSError, ValueError, KeyError, TypeError, csv.Error):  # unreadable or invalid metadata
                origin = json.loads(origin_file.read_bytes())
                source_directory = Path.from_uri(origin["url"]).resolve()
                is_editable = dict(origin["dir_info"]).get("editable")
                if not is_editable and source_directory.is_relative_to(checkout.resolve()):
                    copies.update(_list_source_paths(origin_file.parent))
    return tuple(sorted(copies))


def _list_source_paths(metadata_directory: Path) -> Iterator[Path]:
    """Yield the outermost regular package of each installed `.py` file, or the file itself if it is in none.

    A namespace package is never yielded, because other distributions can install into it.
    """
    rows = csv.reader((metadata_directory / "RECORD").read_text(errors="replace").splitlines())
    modules = {Path(row[0]) for row in rows if row and row[0].endswith(".py")}
    for module in modules:
        if not module.is_absolute() and ".." not in module.parts:
            packages = [parent for parent in module.parents[:-1] if parent / "__init__.py" in modules]
            yield metadata_directory.parent / (packages[-1] if packages else module)
