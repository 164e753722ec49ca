"""Workflows and scripted models for runs that stop to ask the user."""

from pathlib import Path

from shipfold.events.run import UserInputReceived
from tests.support.scripted_model import ScriptedModel, build_finish_call

COLOR_QUESTION = {"text": "Which color?", "options": ["red", "blue"], "recommended": "red"}
NAME_QUESTION = {"text": "What name?"}
RETRIES_QUESTION = {"text": "How many retries?", "options": ["3", "5", "10"], "recommended": "3"}

_QUESTION_STAGES = """
[stage.plan]
kind = "plan"
announce = "Planned {{ plan.items[0].id }}"
[stage.clarify]
kind = "ask"
questions = "questions"
"""
_BUILD_STAGES = """
[stage.a]
kind = "build"
[stage.deliver]
kind = "deliver"
"""
APPROVAL_STAGE = '[stage.confirm]\nkind = "ask"\n'


def write_question_workflow(before_plan="", before_build=""):
    """Write a workflow that asks the plan's questions, with extra TOML stages. Return the flags that select it."""
    Path("questions.toml").write_text(before_plan + _QUESTION_STAGES + before_build + _BUILD_STAGES)
    return "--workflow", "questions.toml"


def create_questioning_model(*questions):
    """Return a scripted model whose plan contains `questions`."""
    model = ScriptedModel("a")
    model.overrides["plan*"] = [build_finish_call(items=model.build_plan_items(), questions=questions)]
    return model


async def start_waiting_run(environment, *questions):
    """Return a run that waits for answers to `questions`, and stops for an approval once it has them."""
    workflow_flags = write_question_workflow(before_build=APPROVAL_STAGE)
    return await environment.execute_run(create_questioning_model(*questions), *workflow_flags)


async def read_recorded_answers(environment, run_id):
    events = await environment.read_events(run_id)
    return [event.answer.answers for event in events if isinstance(event, UserInputReceived)]
