"""Renders the evidence report as a self-contained HTML file, with screenshots, gate output and the diff."""

from base64 import b64encode
from collections.abc import Iterable
from contextlib import suppress

from markdown_it import MarkdownIt

from shipfold.bus.blobs import BlobStore
from shipfold.bus.connection import Bus
from shipfold.events.errors import StoreCorruptedError
from shipfold.events.run import TRUNK
from shipfold.ops.queries.diffs import get_branch_diffs
from shipfold.ops.views import templates
from shipfold.projections.reports import evidence
from shipfold.projections.reports.markdown import render_markdown_report
from shipfold.projections.state.run import RunState

CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
PNG_SIGNATURE = b"\x89PNG\r\n"
MAX_GATE_OUTPUT_CHARACTERS = 50_000  # Longer output is truncated at the start.
_DELETED_BLOB_PLACEHOLDER = "(no longer stored)"


async def render_html_report(bus: Bus, run: RunState) -> str:
    """Return the HTML report of `run`. A blob that `shipfold gc` has deleted is replaced by a placeholder."""
    gate_runs = evidence.get_final_gate_runs(run)
    blob_names = [gate_run.output_blob for gate_run in gate_runs]
    for criterion in evidence.list_criterion_results(run):
        if criterion.evidence:
            blob_names += criterion.evidence.screenshots
    blobs = await _read_existing_blobs(bus.blobs, blob_names)
    diff = ""
    with suppress(StoreCorruptedError):
        diff = (await get_branch_diffs(bus, run, include_snapshots=False))[TRUNK]

    def format_screenshot(blob_name: str) -> str:
        data = blobs.get(blob_name, b"")
        if not data.startswith(PNG_SIGNATURE):
            return _DELETED_BLOB_PLACEHOLDER
        return f"![Screenshot](data:image/png;base64,{b64encode(data).decode()})"

    gate_outputs = []
    for gate_run in gate_runs:
        data = blobs.get(gate_run.output_blob)
        output = _DELETED_BLOB_PLACEHOLDER if data is None else data.decode(errors="replace")
        gate_outputs.append((gate_run, output[-MAX_GATE_OUTPUT_CHARACTERS:]))
    markdown = render_markdown_report(run, format_screenshot=format_screenshot)
    body = MarkdownIt("js-default").render(markdown)  # This preset escapes raw HTML.
    template = templates.create_environment().get_template("report.html")
    return template.render(
        run=run, body=body, gate_outputs=gate_outputs, diff=diff, content_security_policy=CONTENT_SECURITY_POLICY
    )


async def _read_existing_blobs(store: BlobStore, blob_names: Iterable[str]) -> dict[str, bytes]:
    blobs = {}
    for blob_name in blob_names:
        with suppress(StoreCorruptedError):
            blobs[blob_name] = await store.read_blob(blob_name)
    return blobs
