"""Finds the containers that a repository's CI workflow or compose file starts, and their clients' variables."""

import re
from dataclasses import dataclass
from typing import Any

from shipfold.ops.settings.ci_workflows import (
    CiJob,
    FileReader,
    get_list,
    get_string,
    get_table,
    load_ci_jobs,
    parse_yaml_mapping,
)

_COMPOSE_FILE = re.compile(
    r"((\.devcontainer|docker|tests?)/)?(docker-)?compose([.-](tests?|ci|dev|development|local))?\.ya?ml"
)
_PORT_EXPRESSION = re.compile(r"\$\{\{\s*job\.services\.[^}]*ports[^}]*\}\}")
_ENV_EXPRESSION = re.compile(r"\$\{\{\s*env\.(\w+)\s*\}\}")
_PASSWORD_REFERENCE = re.compile(r"(?<=:)\$(\w+|\{[^@]*\})(?=@)")  # In a URL.
_SHELL_REFERENCE = re.compile(r"\$\{(\w+)(?::?-([^}]*))?\}|\$(?!PORT\b)(\w+)")


@dataclass(frozen=True)
class ServiceContainer:
    """A container that is started from an image."""

    name: str  # Also its host name for other containers.
    image: str
    source_path: str
    variables: dict[str, str]
    port_mappings: list[str]  # Such as "5433:5432".
    client_variables: dict[str, str]  # Of the CI job, or of the other containers of the compose file.


async def find_service_containers(paths: list[str], read_file: FileReader) -> list[list[ServiceContainer]]:
    """Return the containers of each CI job that has any, or else those of one compose file.

    Jobs that are named for tests come first, and so does such a compose file.
    """
    jobs = [job for job in await load_ci_jobs(paths, read_file) if job.checks_changes]
    jobs.sort(key=lambda job: "test" not in f"{job.workflow_path} {job.name}".lower())
    if container_groups := [containers for job in jobs if (containers := _list_job_containers(job))]:
        return container_groups
    compose_paths = filter(_COMPOSE_FILE.fullmatch, paths)
    for path in sorted(compose_paths, key=lambda path: ("test" not in path, path.count("/"), len(path))):
        if containers := _list_compose_containers(path, parse_yaml_mapping(await read_file(path))):
            return [containers]
    return []


def _list_job_containers(job: CiJob) -> list[ServiceContainer]:
    client_variables = job.variables | _read_variables(get_table(job.definition, "container"), "env")
    for step in get_list(job.definition, "steps"):
        client_variables |= _read_variables(step, "env")
    client_variables = _expand_variables(client_variables, client_variables)
    containers = []
    for name, entry in get_table(job.definition, "services").items():  # GitHub Actions
        image = entry if isinstance(entry, str) else get_string(entry, "image")
        variables = _expand_variables(_read_variables(entry, "env"), job.variables)
        containers.append(
            ServiceContainer(name, image, job.workflow_path, variables, _list_ports(entry), client_variables)
        )
    for entry in get_list(job.definition, "services"):  # GitLab CI passes the job's variables to its services.
        image = entry if isinstance(entry, str) else get_string(entry, "name")
        name = get_string(entry, "alias") or image.partition(":")[0].replace("/", "-")
        variables = client_variables | _read_variables(entry, "variables")
        containers.append(ServiceContainer(name, image, job.workflow_path, variables, [], client_variables))
    return containers


def _list_compose_containers(path: str, document: dict[str, Any]) -> list[ServiceContainer]:
    entries = {
        name: get_table(entry, "<<") | get_table(entry) for name, entry in get_table(document, "services").items()
    }
    variables_by_name = {
        name: _expand_variables(_read_variables(entry, "environment"), {}) for name, entry in entries.items()
    }
    containers = []
    for name, entry in entries.items():
        if "build" in entry or not (image := get_string(entry, "image")):
            continue
        client_variables: dict[str, str] = {}
        for client_name, client in entries.items():
            if "build" in client:  # The project's own container.
                client_variables = variables_by_name[client_name] | client_variables
        containers.append(
            ServiceContainer(name, image, path, variables_by_name[name], _list_ports(entry), client_variables)
        )
    return containers


def _list_ports(entry: Any) -> list[str]:
    ports = [port for port in get_list(entry, "ports") if isinstance(port, str)]
    return [_SHELL_REFERENCE.sub(lambda match: match[2] or "", port) for port in ports]


def _read_variables(entry: Any, key: str) -> dict[str, str]:
    """Return the variables at `key` of `entry`, which are a mapping or a list of `NAME=VALUE`."""
    table = get_table(entry, key, "<<") | get_table(entry, key)
    variables = {name: value for name, value in table.items() if isinstance(value, str)}
    for assignment in get_list(entry, key):
        if isinstance(assignment, str) and "=" in assignment:
            name, _, value = assignment.partition("=")
            variables[name] = value
    return variables


def _expand_variables(variables: dict[str, str], scope: dict[str, str]) -> dict[str, str]:
    """Return `variables` with references replaced from `scope`. One with an unknown reference is omitted."""
    expanded_variables = {}
    for name, source in variables.items():
        value = _PORT_EXPRESSION.sub("$PORT", source)
        value = _ENV_EXPRESSION.sub(lambda match: scope.get(match[1], match[0]), value)
        value = _SHELL_REFERENCE.sub(
            lambda match: scope.get(match[1] or match[3], match[0] if match[2] is None else match[2]), value
        )
        value = _PASSWORD_REFERENCE.sub("unused", value)  # A proposed server accepts any password.
        if name.isascii() and name.isidentifier() and "$" not in value.replace("$PORT", ""):
            expanded_variables[name] = value
    return expanded_variables
