"""Helpers that install programs in a test's home directory."""

import os


def write_executables(directory, contents_by_path):
    """Write each text of `contents_by_path` under `directory` with mode 755, creating parent directories."""
    for relative_path, text in contents_by_path.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)


def prepend_to_path(monkeypatch, *directories):
    monkeypatch.setenv("PATH", os.pathsep.join([*map(str, directories), os.environ["PATH"]]))
