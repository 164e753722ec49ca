"""The evidence manifest: the artifacts that demonstrate each scenario of the definition of done."""

import re
from typing import Literal

from msgspec import Struct

from shipfold.events.results import GateRun
from shipfold.projections.reports.evidence import get_final_gate_runs
from shipfold.projections.state.run import RunState


class Artifact(Struct, frozen=True):
    """A reference to one piece of evidence."""

    kind: Literal["test", "screenshot", "output", "file"]
    name: str
    blob: str = ""  # Empty for a file, which is stored in the commit.


class ManifestEntry(Struct):
    """The verdict and the artifacts of one scenario."""

    id: str
    text: str
    met: bool
    commit: str  # The commit on which it was judged.
    artifacts: list[Artifact]


def build_evidence_manifest(run: RunState) -> list[ManifestEntry]:
    """Return one entry for each scenario of the spec."""
    gate_runs = get_final_gate_runs(run)
    test_blobs = (gate.test_results_blob or gate.output_blob for gate in gate_runs if gate.kind == "test")
    test_blob = next(test_blobs, "")
    entries = []
    for scenario in run.start_event.spec.scenarios:
        entry = ManifestEntry(
            scenario.id, scenario.text, False, "", _list_output_artifacts(gate_runs, scenario.id)
        )
        if verdict := run.review.verdicts.get(scenario.id):
            evidence = verdict.evidence
            entry.met = evidence.met
            entry.commit = verdict.commit
            entry.artifacts += [Artifact("test", test_id, test_blob) for test_id in evidence.tests]
            entry.artifacts += [Artifact("screenshot", blob[:12], blob) for blob in evidence.screenshots]
            entry.artifacts += [Artifact("file", path) for path in evidence.files]
        entries.append(entry)
    return entries


def _list_output_artifacts(gate_runs: list[GateRun], scenario_id: str) -> list[Artifact]:
    """Return the gate artifacts with a path segment that starts with `scenario_id`. S1 does not match S10."""
    pattern = re.compile(rf"(^|/){re.escape(scenario_id)}(?!\d|\.\d|[^\W_])", re.IGNORECASE)
    return [
        Artifact("output", path, blob)
        for gate_run in gate_runs
        for path, blob in gate_run.artifacts.items()
        if pattern.search(path)
    ]
