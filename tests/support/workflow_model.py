"""Scripted models that can complete any built-in workflow, and helpers for tests of those workflows."""

import re

from msgspec.structs import replace

from tests.support.environment import run_git
from tests.support.mock_llm import call_tool
from tests.support.scripted_model import GATE, ScriptedModel, build_finish_call, build_write_calls

# These are lazy because `tests.format.record_release` uses the models with an earlier release.
lazy from shipfold.events.results import AnswerResult
lazy from shipfold.events.run import RunResumed


def build_valid_document_text(request):
    """Return a document with the sections and the word count that the prompt of `request` requires."""
    titles_match = re.search(r"each with something under it: (.*)\.", request.prompt)
    length_match = re.search(r"at least (\d+) words", request.prompt)
    titles = titles_match[1].split(", ") if titles_match else ["Notes"]
    word_count = int(length_match[1]) if length_match else 3
    return "\n\n".join(f"## {title}\n\n{'word ' * word_count}" for title in titles)


def get_default_choices(request):
    """Return the first value of each enumerated argument of the `finish` tool."""
    return {name: schema["enum"][0] for name, schema in request.finish_fields.items() if "enum" in schema}


def build_document_call(request, **fields):
    """Return a `finish` call with a valid document. `fields` override its arguments."""
    return build_finish_call(
        **{"text": build_valid_document_text(request)} | get_default_choices(request) | fields
    )


class WorkflowModel(ScriptedModel):
    """Extends ScriptedModel with documents, proposed criteria and gates, choices, and test-first builds."""

    def build_plan_items(self):
        return [
            item | {"out_of_scope": "More.", "tests": [f"UT-1 {item['id']}.name()"]}
            for item in super().build_plan_items()
        ]

    def build_reply(self, request):
        item_ids = re.split("[/#]", request.task_id)[1:-1]
        module_names = item_ids or self.names
        if "text" in request.finish_fields:
            return self._build_document_reply(request, module_names)
        if "items" in request.finish_fields:
            return self._build_plan_reply(request, module_names)
        if "findings" in request.finish_fields:
            return self.build_verdict(request, **get_default_choices(request))
        if request.stage in ("build", "change") and request.turn == 1:
            write_code, write_test = build_write_calls(module_names[0])
            return [write_test, write_code]
        return super().build_reply(request)

    def _build_document_reply(self, request, module_names):
        file_list = request.prompt.partition("Write these files")[2]
        required_paths = re.findall(r"^- (docs/design/\S+)$", file_list, re.MULTILINE)
        if required_paths and request.turn == 1:
            html = f"<body>{request.task_id}</body>"
            markdown = build_valid_document_text(request)
            return [
                call_tool("write", path=path, content=html if ".html" in path else markdown)
                for path in required_paths
            ]
        return build_document_call(request, **_build_proposal(request, module_names))

    def _build_plan_reply(self, request, module_names):
        fields = _build_proposal(request, module_names)
        if "answers" in request.finish_fields:
            fields["answers"] = ["It is planned for."]
        items = self.build_plan_items()
        if "## The criteria" not in request.prompt:
            items = [item | {"criteria": []} for item in items]
        return build_finish_call(items=items, **fields)


class BrowsingModel(WorkflowModel):
    """Takes a screenshot before each verdict that requires the browser."""

    def build_verdict(self, request, **fields):
        if request.turn == 1 and "browser tools" in request.prompt:
            return [call_tool("browser_open"), call_tool("browser_screenshot")]
        return super().build_verdict(request, **fields)


def _build_proposal(request, module_names):
    """Return the `gates` and `criteria` arguments, where the `finish` tool has them."""
    fields = {}
    if "gates" in request.finish_fields:
        fields["gates"] = {"test": [GATE]}
    if "criteria" in request.finish_fields:
        fields["criteria"] = [
            {"id": f"C{number}", "text": f"{name}.name() works"} for number, name in enumerate(module_names, 1)
        ]
    return fields


def read_delivered_file(environment, run, path):
    return run_git(environment.repo, "show", f"{run.delivery.branch}:{path}")


def list_delivered_subjects(environment, run):
    """Return the subjects of the delivered commits, oldest first."""
    commit_range = f"{run.start_event.base}..{run.delivery.branch}"
    return run_git(environment.repo, "log", "--reverse", "--format=%s", commit_range).split("\n")


def build_result_with_choices(harness, **choices):
    """Return a function that produces a task's passing result, with `choices` overriding its defaults."""

    def build_result(task):
        result = harness.make_passing_result(task)
        return replace(result, choices=result.choices | choices)

    return build_result


def answer_question(harness, *answers, approved=True):
    """Answer the first open input request, as `shipfold answer` does, and resume the run if it is waiting."""
    harness.finish_task(harness.run.input_requests[0].task_id, AnswerResult(approved, answers))
    return harness.append_event(RunResumed("default")) if harness.run.state == "waiting" else harness


def count_stage_tasks(harness, stage_name):
    """Return the number of tasks of `stage_name`, excluding input requests at its cap."""
    return sum(task.stage.name == stage_name and not task.is_cap_request for task in harness.run.tasks.values())
