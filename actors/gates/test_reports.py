"""Injects reporters into test runners through the environment, and collects their per-test results."""

import os
import shlex
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from pathlib import Path

from shipfold.actors.analysis.result_formats import CaseResult, Outcomes, is_test_run, merge_outcome, parse_results
from shipfold.actors.gates.result_channel import JUNIT_PIPE_NAME, ResultCollector
from shipfold.actors.workspace.workspace import Workspace
from shipfold.events.errors import InvalidInputError
from shipfold.events.limits import MIB

MAX_ARTIFACT_COUNT = 200
MAX_ARTIFACT_BYTES = 16 * MIB


class ReportDirectory:
    """A temporary directory with the reporter hooks, result pipes and artifacts of a single test command."""

    def __init__(self, workspace: Workspace) -> None:
        self.warning = ""  # The reason why results were discarded, if any were.
        self._workspace = workspace
        root = Path(tempfile.mkdtemp(dir=workspace.temp_directory))
        self._runners_directory = root / "runners"
        self._reports_directory = root / "reports"
        self._evidence_directory = root / "evidence"
        shutil.copytree(Path(__file__).with_name("runners"), self._runners_directory)
        for shim in self._runners_directory.glob("*bin/*"):
            shim.chmod(0o755)
        self._reports_directory.mkdir()
        self._evidence_directory.mkdir()
        self._collector = ResultCollector(self._reports_directory)
        self._results: list[CaseResult] | None = None

    @asynccontextmanager
    async def collect_results(self) -> AsyncIterator[None]:
        """Receive the results of the command that runs, and exits, inside the block."""
        async with self._collector.collect_streams():
            yield
        streams = [stream for stream in self._collector.streams if is_test_run(stream.suffix, stream.data)]
        results = [result for stream in streams for result in parse_results(stream.suffix, bytes(stream.data))]
        results += self._read_replaced_junit_failures()
        if self._collector.error:
            results.append(CaseResult(f"({self._collector.error})", "failed"))
        if streams or results:
            prefix = f"{self._workspace.root}/"
            self._results = [result._replace(test_id=result.test_id.replace(prefix, "")) for result in results]

    def wrap_command(self, command: str) -> str:
        """Return `command` prefixed with the exports that make test runners report to this directory.

        A runner that has no hook can write JUnit XML to $SHIPFOLD_JUNIT.
        """
        variables = {
            "SHIPFOLD_JUNIT": self._reports_directory / JUNIT_PIPE_NAME,
            "SHIPFOLD_EVIDENCE": self._evidence_directory,
            "SHIPFOLD_TREE": self._workspace.root,
        }
        assignments = [f"{name}={shlex.quote(str(path))}" for name, path in variables.items()]
        activation_script = shlex.quote(str(self._runners_directory / "activate.bash"))
        return f"export {' '.join(assignments)}; source {activation_script}; {command}"

    def get_outcomes(self) -> Outcomes | None:
        """Return the outcome of each test, or None if no runner reported per-test results."""
        if self._results is None:
            return None
        outcomes: Outcomes = {}
        for result in self._results:
            merge_outcome(outcomes, result.test_id, result.outcome)
        return outcomes

    def get_skip_reasons(self) -> dict[str, str]:
        return {result.test_id: result.skip_reason for result in self._results or () if result.skip_reason}

    def read_artifacts(self) -> Iterator[tuple[str, bytes]]:
        """Yield the relative path and content of each file in $SHIPFOLD_EVIDENCE, within the artifact limits."""
        for path in _list_regular_files(self._evidence_directory)[:MAX_ARTIFACT_COUNT]:
            if path.lstat().st_size <= MAX_ARTIFACT_BYTES:
                yield str(path.relative_to(self._evidence_directory)), self._workspace.read_file(str(path))

    def _read_replaced_junit_failures(self) -> list[CaseResult]:
        """Return the failures in a regular file at $SHIPFOLD_JUNIT. Code under test can edit such a file."""
        path = self._reports_directory / JUNIT_PIPE_NAME
        if path not in _list_regular_files(self._reports_directory):
            return []
        self.warning = "the pipe at $SHIPFOLD_JUNIT was replaced by a file, so the passes in it are not counted"
        try:
            data = self._workspace.read_file(str(path))
        except InvalidInputError:
            data = b""
        return [result for result in parse_results(".xml", data) if result.outcome == "failed"]


def _list_regular_files(directory: Path) -> list[Path]:
    """Return the regular files below `directory` whose paths contain no symbolic link."""
    paths = (Path(parent, file_name) for parent, _, file_names in os.walk(directory) for file_name in file_names)
    return sorted(path for path in paths if path.resolve() == path and path.is_file())
