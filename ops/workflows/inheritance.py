"""Applies a workflow file's stages to the workflow that it `extends`. Both are still TOML tables."""

from collections.abc import Iterator
from typing import Any

from shipfold.events.errors import InvalidInputError

type StageTables = dict[str, Any]  # Stage tables by name. A group's table also has the group's own keys.


def get_child_tables(table: StageTables) -> StageTables:
    """Return the entries of `table` that are stages."""
    return {key: value for key, value in table.items() if isinstance(value, dict) and key != "choices"}


def get_stage_keys(table: StageTables) -> dict[str, Any]:
    """Return the entries of `table` that are not child stages."""
    children = get_child_tables(table)
    return {key: value for key, value in table.items() if key not in children}


def apply_overrides(root: StageTables, overrides: StageTables, dropped_names: list[str], source: str) -> None:
    """Remove `dropped_names` from `root`, then merge `overrides` into it. `source` is used in error messages."""
    for name in dropped_names:
        _drop_stage(root, name, source)
    for name, override in overrides.items():
        _apply_override(root, root, name, override, source)


def _iterate_stages(group: StageTables) -> Iterator[tuple[str, StageTables]]:
    """Yield the name and the parent table of each stage below `group`."""
    for name, table in get_child_tables(group).items():
        yield name, group
        yield from _iterate_stages(table)


def _get_parent_table(root: StageTables, name: str, location: str) -> StageTables:
    parents = dict(_iterate_stages(root))
    if name not in parents:
        raise InvalidInputError(f"{location}: unknown stage {name}; expected one of {', '.join(parents)}")
    return parents[name]


def _drop_stage(root: StageTables, name: str, source: str) -> None:
    """Remove the stage `name`. Its dependents inherit its dependencies."""
    group = _get_parent_table(root, name, f"{source}: `drop`")
    siblings = [
        key for key, table in get_child_tables(group).items() if key == name or table.get("kind") != "diagnose"
    ]
    index = siblings.index(name)
    dropped_table = group.pop(name)
    dependencies = dropped_table.get("needs", siblings[:index][-1:])
    if "needs" in dropped_table and index + 1 < len(siblings):
        # Make the next stage's implicit dependency explicit, so that the loop below replaces it.
        group[siblings[index + 1]].setdefault("needs", [name])

    removed_names = {name, *dict(_iterate_stages(dropped_table))}
    for stage_name, parent in _iterate_stages(root):
        table = parent[stage_name]
        if name in table.get("needs", ()):
            remaining = [dependency for dependency in table["needs"] if dependency != name]
            table["needs"] = list(dict.fromkeys([*remaining, *dependencies]))
        if "reads" in table:
            table["reads"] = [input_name for input_name in table["reads"] if input_name not in removed_names]


def _apply_override(root: StageTables, group: StageTables, name: str, override: StageTables, source: str) -> None:
    """Merge `override` into the stage `name`, or add it as a new stage, by default at the end of `group`.

    Stage names are unique, so an existing stage is found at any depth.
    """
    location = f"{source}: stage {name}"
    parents = dict(_iterate_stages(root))
    values = get_stage_keys(override)
    after = values.pop("after", "")
    before = values.pop("before", "")

    if name in parents:
        if after or before:
            raise InvalidInputError(
                f"{location}: `after` and `before` cannot move an existing stage; `drop` it and define it again"
            )
        group = parents[name]
    elif bool(after) != bool(before):
        group = _get_parent_table(root, after or before, location)
        _insert_stage(group, name, after or before, is_after=bool(after), declares_needs="needs" in values)
    elif after or group is root:
        raise InvalidInputError(
            f"{location}: a new stage requires either `after` or `before`; "
            f"the existing stages are {', '.join(parents)}"
        )

    table = group.setdefault(name, {})
    if "prompt" in values:
        table.pop("also", None)
    elif "also" in values:
        values["also"] = f"{table.get('also', '')}\n\n{values['also']}"
    table |= values
    for child_name, child_override in get_child_tables(override).items():
        _apply_override(root, table, child_name, child_override, source)


def _insert_stage(group: StageTables, name: str, anchor: str, *, is_after: bool, declares_needs: bool) -> None:
    """Insert an empty table `name` before or after the stage `anchor`.

    Stages that depend on the new stage's predecessor also depend on the new stage, so none can start before it.
    """
    entries = list(group.items())
    index = list(group).index(anchor)
    if is_after:
        index += 1
    later_tables = list(get_child_tables(dict(entries[index:])).values())
    earlier_tables = get_child_tables(dict(entries[:index]))
    earlier_names = [key for key, table in earlier_tables.items() if table.get("kind") != "diagnose"]

    new_table: StageTables = {}
    if not is_after and "needs" in group[anchor]:
        if not declares_needs:
            new_table["needs"] = group[anchor]["needs"]
        group[anchor]["needs"] = [*group[anchor]["needs"], name]
    elif later_tables and declares_needs:
        later_tables[0].setdefault("needs", [*earlier_names[-1:], name])
    if is_after:
        for table in later_tables:
            if anchor in table.get("needs", ()) and name not in table["needs"]:
                table["needs"] = [*table["needs"], name]

    group.clear()
    group.update([*entries[:index], (name, new_table), *entries[index:]])
