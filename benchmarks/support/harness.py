"""Shared by all benchmarks: argument parsing, a temporary environment, and reporting of metrics and targets."""

import argparse
import json
import os
import sys
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

from tests.support.environment import Environment
from tests.support.mock_llm import MockLlmServer, serve_in_thread


def create_parser(description):
    """Return an argument parser that has the `--json` flag."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


@contextmanager
def open_temporary_environment():
    """Yield an Environment with a temporary home and a mock model, isolated from the user's keys and settings."""
    with (
        tempfile.TemporaryDirectory(prefix="shipfold-bench-") as directory_name,
        serve_in_thread(MockLlmServer(None)) as model,
    ):
        directory = Path(directory_name)
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.endswith(("_API_KEY", "_API_BASE", "_BASE_URL"))
            and not name.startswith(("OTEL_", "NATS_"))
        }
        env["SHIPFOLD_HOME"] = str(directory / "home")
        env["SHIPFOLD_CONFIG"] = str(directory / "user.toml")
        env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        with patch.dict(os.environ, env, clear=True), chdir(directory):
            yield Environment(directory, model)


def report_and_exit(metrics, targets, as_json):
    """Print `metrics` and `targets` (description to whether it is met). Exit with 1 if any target is missed."""
    if as_json:
        print(json.dumps(metrics | {"targets": targets}))
    else:
        for name, value in metrics.items():
            print(f"{name}: {json.dumps(value)}")
        for description, is_met in targets.items():
            print(f"{'met' if is_met else 'MISSED'}: {description}")
    sys.exit(0 if all(targets.values()) else 1)
