"""The branches of the task prompt that describe a failed setup."""

import pytest
from msgspec.structs import replace

from shipfold.actors.agent.prompt_builder import _get_template_environment
from shipfold.actors.project_docs.instructions import ProjectInstructions
from shipfold.events.codec import decode_event
from shipfold.events.run import RunEvent
from shipfold.events.settings import Gates
from shipfold.projections.state.fold import fold_run_events
from tests.format import archive

SETUP_ERROR = "npm error: cannot read package.json"


@pytest.mark.parametrize("has_merged", [False, True])
def test_failure_of_a_planned_setup_command_is_shown_only_after_a_merge(has_merged):
    messages = archive.select_run_messages(archive.load_archive("slices-short")["messages"])
    run = fold_run_events([decode_event(message["data"].encode(), RunEvent) for message in messages])
    run.settings = replace(run.settings, gates=Gates())
    if not has_merged:
        run.merge_tasks.clear()

    template = _get_template_environment().get_template("common.md")
    prompt = template.render(
        run=run,
        task=run.tasks["change#1"],
        spec=run.start_event.spec,
        project_instructions=ProjectInstructions(),
        memory_entries=[],
        answers=[],
        documents={},
        file_listing="",
        diff_summary="",
        setup_error=SETUP_ERROR,
    )

    assert (SETUP_ERROR in prompt) == has_merged
    assert ("its inputs do not exist yet" in prompt) != has_merged
