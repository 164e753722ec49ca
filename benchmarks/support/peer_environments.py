"""Virtual environments for the libraries that benchmarks compare against, cached in the user's cache directory."""

import subprocess
import sys

import platformdirs

CACHE_DIRECTORY = platformdirs.user_cache_path("shipfold-benchmarks")


def ensure_virtualenv(*requirements):
    """Return the interpreter of a virtual environment that has `requirements`, creating it if necessary."""
    directory = CACHE_DIRECTORY / "-".join(requirements).replace("==", "-")
    python = directory / "bin/python"
    marker_path = directory / "ready"
    if not marker_path.exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", directory], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *requirements], check=True, stdout=sys.stderr)
        marker_path.touch()
    return python
