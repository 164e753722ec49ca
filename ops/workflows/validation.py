"""Validates a workflow before it runs. Each error message names the stage and the correction."""

import re
from collections import Counter
from collections.abc import Iterator
from difflib import get_close_matches

from jinja2 import TemplateSyntaxError, meta, nodes

from shipfold.events.errors import InvalidInputError
from shipfold.events.stage_options import OPTIONS_BY_KIND
from shipfold.events.workflow import (
    PARTIAL_DELIVERY_STAGE,
    PUBLISH_STAGE,
    STAGE_RECORD_TYPE,
    Stage,
    StageRecord,
    Workflow,
)
from shipfold.ops.workflows.options import validate_options
from shipfold.projections.scheduler.expressions import CONTEXT_VARIABLE_NAMES, get_jinja_environment
from shipfold.projections.scheduler.template_context.result_types import RESULT_FIELDS
from shipfold.projections.state.workflow_index import WorkflowIndex, iterate_stage_tree

_RESERVED_STAGE_NAMES = (
    *CONTEXT_VARIABLE_NAMES,
    *(PARTIAL_DELIVERY_STAGE.name, PUBLISH_STAGE.name, "halt", "ask", "trunk"),
)
# Each choice becomes an argument of the `finish` tool, which already has these.
_RESERVED_CHOICE_NAMES = (
    *("summary", "text", "items", "criteria", "gates", "questions", "decisions", "answers"),
    *("evidence", "closed", "findings", "mutants"),
)


def validate_workflow(workflow: Workflow, source: str) -> None:
    """Raise InvalidInputError, prefixed with `source`, for the first error in `workflow`."""
    stages = [descendant for stage in workflow.stages for descendant in iterate_stage_tree(stage)]
    name_counts = Counter([*(stage.name for stage in stages), *_RESERVED_STAGE_NAMES])
    for name, count in name_counts.items():
        if count > 1:
            raise InvalidInputError(f"{source}: stage {name}: the name is reserved or already used; rename it")
    for record in workflow.stage_records:
        _validate_option_keys(record, source)

    validator = _StageValidator(workflow)
    for stage in stages:
        if message := next(validator.iterate_errors(stage), None):
            raise InvalidInputError(f"{source}: stage {stage.name}: {message}")

    for name in workflow.allowed_values:
        if name not in workflow.options:
            raise InvalidInputError(f"{source}: `allowed` names the unknown option {name}; add it to [options]")
    try:
        validate_options(workflow, workflow.options)
    except InvalidInputError as error:
        raise InvalidInputError(f"{source}: {error}") from error
    if not any(stage.destination == "branch" for stage in workflow.stages):
        raise InvalidInputError(
            f'{source}: no stage delivers the branch; add a top-level stage with kind = "deliver"'
        )


def _validate_option_keys(record: StageRecord, source: str) -> None:
    """Raise InvalidInputError if `record` or a descendant sets an option that belongs to another kind."""
    defaults = STAGE_RECORD_TYPE(record.name)
    kinds_by_key: dict[str, list[str]] = {}
    for kind, options_type in OPTIONS_BY_KIND.items():
        for key in options_type.__struct_encode_fields__:
            kinds_by_key.setdefault(key, []).append(kind)
    for key, kinds in kinds_by_key.items():
        if record.kind not in kinds and getattr(record, key) != getattr(defaults, key):
            raise InvalidInputError(
                f"{source}: stage {record.name}: `{key}` requires a stage of kind {' or '.join(kinds)}; "
                "remove it, or change `kind`"
            )
    for child in record.stages:
        _validate_option_keys(child, source)


class _StageValidator:
    """Checks the stages of one workflow. Each `_check_` method yields error messages."""

    def __init__(self, workflow: Workflow) -> None:
        self._workflow = workflow
        self._index = WorkflowIndex(workflow)

    def iterate_errors(self, stage: Stage) -> Iterator[str]:
        yield from self._check_structure(stage)
        yield from self._check_options(stage)
        yield from self._check_references(stage)
        yield from self._check_reachability(stage)
        yield from self._check_loops(stage)
        for key, template in _list_templates(stage):
            yield from self._check_template(key, template)
        yield from self._check_work_is_delivered(stage)

    def _list_sibling_names(self, stage: Stage) -> list[str]:
        parents = self._index.parents[stage.name]
        siblings = parents[-1].stages if parents else self._workflow.stages
        return [sibling.name for sibling in siblings]

    def _check_structure(self, stage: Stage) -> Iterator[str]:
        is_nested = bool(self._index.parents[stage.name])
        if (stage.kind == "group") != bool(stage.stages):
            yield "a stage must have either a `kind` or child stages"
        if stage.stages and stage.on_fail:
            yield "a group cannot have `on_fail`; set it on the child stages"
        if stage.kind == "deliver" and (stage.destination in ("partial", "out") or stage.each):
            yield "a deliver stage cannot have `each`, and `to` cannot be `partial` or `out`"
        if stage.destination == "production":
            earlier_names = self._index.list_earlier_stage_names(stage.name)
            if not any(self._index.stages[name].destination == "branch" for name in earlier_names):
                yield "only verified work is deployed to production; move this stage after the branch delivery"
        if stage.is_merge and not is_nested:
            yield "a top-level stage has nothing to merge; move it into the group whose work it merges"
        if stage.destination == "branch" and is_nested:
            yield "the branch is delivered once; move this stage to the top level"

    def _check_options(self, stage: Stage) -> Iterator[str]:
        if stage.write_options.template and stage.prompt:
            yield "`text` and `prompt` are mutually exclusive, because `text` is rendered without a model"
        for name, values in stage.choices.items():
            if not re.fullmatch("[a-z][a-z0-9_]*", name) or name in _RESERVED_CHOICE_NAMES or not values:
                yield f"the choice {name} requires a lower-case name that is not reserved, and at least one value"

    def _check_references(self, stage: Stage) -> Iterator[str]:
        stages = self._index.stages
        earlier_names = self._index.list_earlier_stage_names(stage.name)
        for name in stage.needs or ():
            if name not in earlier_names or name not in self._list_sibling_names(stage):
                yield f"it can never start: `needs` must name earlier stages of the same group, got {name}"
            elif stages[name].kind == "diagnose":
                yield f"it can never start: `needs` names {name}, which only runs after a failure"

        input_names = list(stage.reads or ())
        if stage.judge_options.subject_stage:
            input_names.append(stage.judge_options.subject_stage)
        for name in input_names:
            if name not in stages:
                yield f"unknown stage {name} in `reads` or `of`"
            elif stage.kind == "judge" and (name == stage.name or stages[name].kind == "build"):
                yield f"a judge cannot read its own result or a build report; remove {name} from `reads` or `of`"

    def _check_reachability(self, stage: Stage) -> Iterator[str]:
        if stage.when.strip().lower() == "false":
            yield "it is unreachable: change its `when`, or drop it"
        if stage.standby or stage.kind == "diagnose":
            stages = self._index.stages.values()
            if not any(stage.name in (other.on_fail, other.at_cap, *other.routes) for other in stages):
                yield "it is unreachable: name it in another stage's `on_fail`, `at_cap` or `routes`, or drop it"

    def _check_loops(self, stage: Stage) -> Iterator[str]:
        stages = self._index.stages
        # A failure can be routed to a stage of the same group or of an enclosing group.
        routable_names: set[str] = set()
        for enclosing_stage in (*self._index.parents[stage.name], stage):
            routable_names.update(self._list_sibling_names(enclosing_stage))
        earlier_names = {*self._index.list_earlier_stage_names(stage.name), stage.name}
        diagnose_names = {name for name in routable_names if stages[name].kind == "diagnose"}
        forward_targets = diagnose_names - earlier_names
        backward_targets = (routable_names & earlier_names) - diagnose_names

        for name in {stage.on_fail, stage.at_cap, *stage.routes} - {"", "halt", "ask", *stages}:
            yield f"unknown stage {name} in `on_fail`, `at_cap` or `routes`"
        if stage.on_fail and (stage.on_fail not in backward_targets | forward_targets or stage.kind == "diagnose"):
            yield (
                "`on_fail` must name this stage, an earlier stage or a later diagnose stage, "
                f"in the same or an enclosing group, got {stage.on_fail}"
            )
        if stage.at_cap not in {"halt", "ask", *forward_targets}:
            yield f'`at_cap` must be "halt", "ask" or a later stage of kind "diagnose", got {stage.at_cap}'
        for name in set(stage.routes) - backward_targets:
            yield f"`routes` must name earlier stages in the same or an enclosing group, got {name}"
        if stage.kind == "diagnose" and not stage.routes:
            yield "a diagnose stage requires `routes`: the stages to which it can route a failure"
        if stage.rounds is None and (stage.on_fail in backward_targets or stage.kind == "diagnose"):
            yield "its loop has no cap: add `rounds = 3`, or another number"

    def _check_template(self, key: str, template: str) -> Iterator[str]:
        try:
            syntax_tree = get_jinja_environment().parse(template)
            variable_names = meta.find_undeclared_variables(syntax_tree)
        except TemplateSyntaxError as error:
            yield f"`{key}` has a syntax error: {error.message}"
            return
        for node in syntax_tree.find_all(nodes.Getattr):
            if not isinstance(node.node, nodes.Name):
                continue
            name = node.node.name
            if name == "options" and node.attr not in self._workflow.options:
                yield f"`{key}` uses options.{node.attr}, which is undefined; add it to [options]"
            if name in variable_names and name in self._index.stages and node.attr not in RESULT_FIELDS:
                suggestion = get_close_matches(node.attr, RESULT_FIELDS, n=1, cutoff=0)[0]
                yield f"`{key}` uses {name}.{node.attr}, which no result has; did you mean {name}.{suggestion}?"
        for name in variable_names - {*CONTEXT_VARIABLE_NAMES, *self._index.stages}:
            yield (
                f"`{key}` uses the unknown variable {name}; "
                f"expected a stage name or one of {', '.join(CONTEXT_VARIABLE_NAMES)}"
            )

    def _check_work_is_delivered(self, stage: Stage) -> Iterator[str]:
        """Check that the last branch delivery includes every commit that `stage` creates."""
        if stage.is_merge and stage.when:
            yield "a merge cannot have `when`, because skipping it discards the group's work; set it on the group"
        deliveries = [candidate for candidate in self._workflow.stages if candidate.destination == "branch"]
        writes_files = stage.write_options.output_path or stage.write_options.required_files
        if not deliveries or not (stage.kind == "build" or stage.is_merge or writes_files):
            return
        delivery = deliveries[-1]
        top_level_stage = (*self._index.parents[stage.name], stage)[0]
        if delivery not in self._index.list_downstream_stages(top_level_stage.name, self._workflow.stages):
            yield f"its commits would not be delivered; move it before {delivery.name}, which must depend on it"


def _list_templates(stage: Stage) -> list[tuple[str, str]]:
    """Return the key and the source of each template of `stage`, with expressions converted to templates."""
    expressions = {
        "when": stage.when,
        "each": stage.each,
        "passes": stage.passes,
        "questions": stage.ask_options.questions,
        "rounds": stage.rounds,
        "browser": stage.browser,
    }
    templates = []
    for key, expression in expressions.items():
        if expression and isinstance(expression, str):
            templates.append((key, "{{ " + expression + " }}"))
    write_options = stage.write_options
    templates += [
        ("prompt", stage.prompt),
        ("keep", write_options.output_path),
        ("text", write_options.template),
        ("adopt", write_options.adopt_path),
        ("announce", stage.announce),
        *(("files", path) for path in write_options.required_files),
    ]
    return [(key, template) for key, template in templates if template]
