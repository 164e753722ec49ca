"""Defines the `shipfold workflow` command and its options."""

from pathlib import Path

import click
lazy from msgspec import to_builtins

from shipfold.events.errors import InvalidInputError
from shipfold.ops.command_options import json_option
lazy from shipfold.events.workflow import Stage, Workflow
lazy from shipfold.ops.terminal import print_json, print_result
lazy from shipfold.ops.workflows import loader, rendering
lazy from shipfold.projections.state.workflow_index import iterate_stage_tree


@click.group("workflow")
def command() -> None:
    """List, show and check workflows."""


@command.command("list")
@json_option
def list_workflows(as_json: bool) -> None:
    """List the built-in workflows."""
    workflows = [loader.load_workflow(name) for name in loader.list_builtin_workflows()]
    if as_json:
        print_json([_summarize_workflow(workflow) for workflow in workflows])
        return
    for workflow in workflows:
        suffix = " (default)" if workflow.name == loader.DEFAULT_WORKFLOW else ""
        print_result(f"{workflow.name:<8} {workflow.description}{suffix}")


@command.command("show")
@click.argument("name", metavar="NAME|FILE")
@click.option("--mermaid", "as_mermaid", is_flag=True, help="Print a Mermaid diagram.")
@click.option("--prompt", "stage_name", metavar="STAGE", help="Print one stage's prompt.")
@json_option
def show_workflow(name: str, as_mermaid: bool, stage_name: str | None, as_json: bool) -> None:
    """Show a workflow's options, stages and loops."""
    workflow = loader.load_workflow(name, Path.cwd())
    if stage_name:
        prompts = {stage.name: stage.prompt or stage.write_options.template for stage in _list_stages(workflow)}
        if stage_name not in prompts:
            raise InvalidInputError(f"{name} has no stage {stage_name}; its stages are {', '.join(prompts)}")
        if as_json:
            print_json({"stage": stage_name, "prompt": prompts[stage_name]})
        else:
            print_result(prompts[stage_name])
    elif as_json:
        print_json(to_builtins(workflow) | {"mermaid": rendering.render_workflow_mermaid(workflow)})
    elif as_mermaid:
        print_result(rendering.render_workflow_mermaid(workflow))
    else:
        print_result(rendering.render_workflow_text(workflow))


@command.command("check")
@click.argument("name", metavar="FILE")
@json_option
def check_workflow(name: str, as_json: bool) -> None:
    """Validate a workflow file, without running it."""
    workflow = loader.load_workflow(name, Path.cwd())
    stage_names = [stage.name for stage in _list_stages(workflow)]
    if as_json:
        print_json({"name": workflow.name, "valid": True, "stages": stage_names})
    else:
        print_result(f"{name} is valid: {len(stage_names)} stages, each reachable, and every loop has a cap")


def _list_stages(workflow: Workflow) -> list[Stage]:
    """Return all stages of `workflow`, including nested ones."""
    return [stage for top_level_stage in workflow.stages for stage in iterate_stage_tree(top_level_stage)]


def _summarize_workflow(workflow: Workflow) -> dict[str, object]:
    return {
        "name": workflow.name,
        "about": workflow.description,
        "default": workflow.name == loader.DEFAULT_WORKFLOW,
        "options": workflow.options,
    }
