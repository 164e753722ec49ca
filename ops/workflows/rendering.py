"""Renders a workflow as text or as a Mermaid diagram."""

import re
from collections.abc import Iterator

from shipfold.events.workflow import Stage, Workflow
from shipfold.ops.workflows.options import format_option_value
from shipfold.projections.state.workflow_index import WorkflowIndex

_NODE_DELIMITERS = {"ask": ("([", "])"), "judge": ("{{", "}}"), "check": ("{{", "}}"), "deliver": ("[[", "]]")}


def render_workflow_text(workflow: Workflow) -> str:
    """Return the workflow's options, followed by an indented table of its stages."""
    lines = [f"{workflow.name}: {workflow.description}".rstrip(": "), ""]
    for name, value in workflow.options.items():
        default = ", ".join(value) if isinstance(value, dict) else format_option_value(value)
        line = f"options.{name} = {default}"
        if allowed_values := ", ".join(map(format_option_value, workflow.allowed_values.get(name, ()))):
            line += f"  (one of {allowed_values})"
        lines.append(line)
    if workflow.options:
        lines.append("")
    lines += _render_stage_rows(workflow.stages, WorkflowIndex(workflow), "")
    return "\n".join(lines)


def _render_stage_rows(stages: tuple[Stage, ...], index: WorkflowIndex, indent: str) -> Iterator[str]:
    for stage in stages:
        yield f"{indent + stage.name:<20} {_format_kind(stage):<21} {stage.description}".rstrip()
        for detail in _describe_control_flow(stage, index):
            yield f"{'':<42} {detail}"
        yield from _render_stage_rows(stage.stages, index, indent + "  ")


def _format_kind(stage: Stage) -> str:
    if stage.kind == "deliver":
        return f"deliver to {stage.destination}"
    if stage.kind == "check":
        return f"{stage.check_options.scope} check"
    if stage.write_options.template:
        return "write from template"
    return stage.kind


def _describe_control_flow(stage: Stage, index: WorkflowIndex) -> Iterator[str]:
    """Yield one line for each of the stage's conditions, dependencies and failure routes."""
    if stage.standby:
        yield "only when a failure is routed to it"
    if stage.needs is not None:
        yield f"needs {', '.join(stage.needs) or 'nothing'}"
    if stage.when:
        yield f"when {' '.join(stage.when.split())}"
    if stage.each:
        yield f"for each of {stage.each}"

    cap_description = f"rounds: {stage.rounds}, then {stage.at_cap}"
    if stage.kind == "diagnose":
        yield f"routes to {' or '.join(stage.routes)}; {cap_description}"
    elif stage.on_fail and index.stages[stage.on_fail].kind == "diagnose":
        yield f"fails to {stage.on_fail}"
    elif stage.on_fail:
        yield f"fails to {stage.on_fail}; {cap_description}"


def render_workflow_mermaid(workflow: Workflow) -> str:
    """Return a Mermaid flowchart. Solid edges are dependencies, and dotted edges are failure routes."""
    index = WorkflowIndex(workflow)
    lines = ["flowchart TD", *_render_nodes(workflow.stages, index, "    ")]
    lines += _render_failure_edges(workflow.stages)
    return "\n".join(lines)


def _render_nodes(stages: tuple[Stage, ...], index: WorkflowIndex, indent: str) -> Iterator[str]:
    for stage in stages:
        label = _format_node_label(stage)
        if stage.stages:
            yield f"{indent}subgraph s_{stage.name} [{label}]"
            yield from _render_nodes(stage.stages, index, indent + "    ")
            yield f"{indent}end"
        else:
            opening, closing = _NODE_DELIMITERS.get(stage.kind, ("[", "]"))
            yield f"{indent}s_{stage.name}{opening}{label}{closing}"
        if stage.kind != "diagnose":
            for dependency in index.dependencies[stage.name]:
                yield f"{indent}s_{dependency} --> s_{stage.name}"


def _format_node_label(stage: Stage) -> str:
    annotations = []
    if stage.each:
        first_identifier = re.search(r"[\w.]+", stage.each)
        annotations.append(f"each: {first_identifier[0] if first_identifier else ''}")
    if stage.when or stage.standby or stage.ask_options.questions:
        annotations.append("if needed")
    if annotations:
        return f'"{stage.name} ({", ".join(annotations)})"'
    return f'"{stage.name}"'


def _render_failure_edges(stages: tuple[Stage, ...]) -> Iterator[str]:
    for stage in stages:
        yield from _render_failure_edges(stage.stages)
        cap_label = _format_cap_label(stage)
        labels_by_target = dict.fromkeys(stage.routes, cap_label if stage.kind == "diagnose" else "redesign")
        if stage.on_fail:
            labels_by_target[stage.on_fail] = f"{cap_label}, then asks" if stage.at_cap == "ask" else cap_label
        if stage.at_cap not in ("halt", "ask"):
            labels_by_target[stage.at_cap] = "at cap"
        for target, label in labels_by_target.items():
            yield f'    s_{stage.name} -. "{label}" .-> s_{target}'


def _format_cap_label(stage: Stage) -> str:
    if isinstance(stage.rounds, int):
        return f"cap {stage.rounds}"
    return "capped" if stage.rounds else "fails"
