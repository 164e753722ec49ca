"""Defines the `shipfold spec` command and its options."""

from collections.abc import Sequence
lazy from textwrap import indent

import click
lazy from msgspec.structs import fields

from shipfold.ops.command_options import json_option, wrap_async_command
from shipfold.ops.settings.flags import add_attach_flag
lazy from shipfold.events.value_objects import Criterion, Spec
lazy from shipfold.ops.specs.trackers import load_spec_with_issues
lazy from shipfold.ops.terminal import print_json, print_result

_MAX_ID_COLUMN_WIDTH = 12


@click.command("spec")
@click.argument("specs", nargs=-1, metavar="[SPEC]...")
@click.option("-m", "--message", "messages", multiple=True, metavar="TEXT", help="The spec, as inline text.")
@add_attach_flag
@json_option
@wrap_async_command
async def command(
    specs: tuple[str, ...], messages: tuple[str, ...], attached_paths: tuple[str, ...], as_json: bool
) -> None:
    """Print how a spec is parsed. It calls no model.

    SPEC is a file, a directory, - for standard input, or an issue's URL or '#NUMBER'.
    """
    spec = await load_spec_with_issues(specs, messages, attached_paths=attached_paths)
    file_names = [file.name for file in spec.files]
    attachment_names = [file.name for file in spec.attachments]
    if as_json:
        # `to_builtins` would omit the fields that have default values.
        data = {field.encode_name: getattr(spec, field.name) for field in fields(Spec)}
        print_json(data | {"files": file_names, "attachments": attachment_names})
        return
    print_result(spec.title)
    rows = {
        "files": file_names,
        "attached": attachment_names,
        "omitted": spec.omitted_attachments,
        "optional": spec.excluded_sections,
    }
    for label, names in rows.items():
        if names:
            print_result(f"  {label:<9} {', '.join(names)}")
    _print_criteria("Criteria", spec.criteria)
    _print_criteria("Scenarios", spec.scenarios)
    if not spec.criteria:
        print_result(
            "\nThe spec has no criteria, so the planner will write them. `run --approve-plan` shows them first."
        )


def _print_criteria(heading: str, criteria: Sequence[Criterion]) -> None:
    """Print `criteria` under `heading` with aligned ids, or nothing if there are none."""
    if not criteria:
        return
    id_width = min(_MAX_ID_COLUMN_WIDTH, max(len(criterion.id) for criterion in criteria))
    print_result(f"\n{heading} ({len(criteria)})")
    for criterion in criteria:
        text = indent(criterion.text, " " * (id_width + 4)).lstrip()
        print_result(f"  {criterion.id:<{id_width}}  {text}")
