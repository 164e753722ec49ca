"""Defines the `shipfold init` command and its options."""

from pathlib import Path
lazy import json

import click

from shipfold.events.errors import InvalidInputError
from shipfold.ops.command_options import json_option, repo_option, wrap_async_command
lazy from shipfold.ops.settings import config, package_paths, project_directory, repaired_gates, service_proposals
lazy from shipfold.ops.terminal import print_json, print_result

# For each gate kind: the comment in the generated file, and an example command.
_GATE_DOCUMENTATION = {
    "setup": ("Installs the dependencies. It is skipped while its input files are unchanged.", "npm ci"),
    "format": ("Formatters and linters, in checking mode.", "ruff format --check ."),
    "optional": ("Linters and type checkers. Each is a gate only if it passes on the base commit.", "mypy ."),
    "build": ("Compilers and type checkers.", "npm run build"),
    "test": ("No work is delivered until this passes.", "pytest -q"),
}
_FILE_HEADER = """\
# shipfold's settings for this repository. Flags override them.

# budget = 20  # dollars per run

# Each gate is a bash command or a list of them, run in the sandbox from this directory of a clean checkout.
[gates]
"""
_FILE_FOOTER = """
# What commands may access outside the project and the toolchains. Run `shipfold trust` after changing it.
# [sandbox]
# read = [".env", "~/.npmrc"]
# env = ["DATABASE_URL"]
"""


@click.command("init")
@repo_option
@click.option("--force", is_flag=True, help="Overwrite an existing shipfold.toml.")
@json_option
@wrap_async_command
async def command(repo: Path, force: bool, as_json: bool) -> None:
    """Write a repository's shipfold.toml. Its setup commands, test commands and services are detected."""
    root = await project_directory.find_project_root(repo)
    directory = package_paths.find_package_directory(root, repo)
    config_path = root / directory / config.CONFIG_FILE_NAME
    gates = await project_directory.detect_project_gates(root, directory)
    gates = repaired_gates.apply_stored_repair(str(root), gates, {}).gates
    gates = package_paths.convert_gates_to_directory(gates, directory)
    entries = [_format_gate_entry(kind, gates.get(kind, [])) for kind in _GATE_DOCUMENTATION]
    proposals = await project_directory.propose_project_services(root, directory)
    service_tables = "".join(map(service_proposals.format_proposal, proposals))
    try:
        if force:
            config_path.unlink(missing_ok=True)
        with config_path.open("x", encoding="utf-8") as config_file:
            config_file.write(_FILE_HEADER + "\n".join(entries) + service_tables + _FILE_FOOTER)
    except FileExistsError as error:
        raise InvalidInputError(f"{config_path} already exists: edit it, or pass --force to replace it") from error
    except OSError as error:
        raise InvalidInputError(f"cannot write {config_path}: {error.strerror}") from error
    if as_json:
        service_names = [proposal.name for proposal in proposals if not proposal.problem]
        print_json({"file": str(config_path), "gates": gates, "services": service_names})
        return
    print_result(f"Wrote {config_path}")
    for kind in _GATE_DOCUMENTATION:
        for gate_command in gates.get(kind, ()):
            print_result(f"  {kind:<8} {gate_command}")
    for proposal in proposals:
        print_result(f"  service {service_proposals.describe_proposal(proposal)}")
    print_result("Next: shipfold doctor" if gates else "No test command was detected: set `test` in that file.")


def _format_gate_entry(kind: str, gate_commands: list[str]) -> str:
    """Return the commented TOML entry for `kind`, or a commented-out example if `gate_commands` is empty."""
    description, example = _GATE_DOCUMENTATION[kind]
    literals = [json.dumps(gate_command, ensure_ascii=False) for gate_command in gate_commands]
    if not literals:
        assignment = f'# {kind} = "{example}"'
    elif len(literals) == 1:
        assignment = f"{kind} = {literals[0]}"
    else:
        assignment = "\n".join([f"{kind} = [", *(f"  {literal}," for literal in literals), "]"])
    return f"# {description}\n{assignment}\n"
