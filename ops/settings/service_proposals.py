"""Translates a repository's service containers into the `[services]` tables that `shipfold init` writes."""

import glob
import json
import re
import shutil
from dataclasses import dataclass

from shipfold.events.settings import Service
from shipfold.ops.settings.ci_workflows import FileReader
from shipfold.ops.settings.service_containers import ServiceContainer, find_service_containers

_DEBIAN_POSTGRES_DIRECTORIES = "/usr/lib/postgresql/*/bin"  # Debian keeps the server's programs off PATH.
_SQL_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_DATABASE_VARIABLES = ("POSTGRES_DB", "POSTGRESQL_DATABASE")
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "0.0.0.0")
_URL = re.compile(
    r"(?P<scheme>[\w+:]+)://(?P<login>(?P<user>[^:@/]*)[^@/]*@)?(?P<host>[\w.-]+)(:(?P<port>\d+|\$PORT))?"
    r"(?P<suffix>(/(?P<database>[^?]*))?(\?.*)?)"
)


@dataclass(frozen=True)
class _Engine:
    """A server for which a command can be proposed."""

    program: str
    default_port: int
    image_pattern: str
    scheme_pattern: str
    variable_pattern: str  # Matches the names of its clients' variables.


_POSTGRES = _Engine(
    "postgres",
    5432,
    r"postgres(ql)?(-(?!.*(exporter|backup))[\w-]+)?|postgis|pgvector|timescaledb(-ha)?|pgautoupgrade",
    r"postg|psql|pgsql|ecto",
    r"^PG|(^|_)(PG|POSTGRES(QL)?|DB|DATABASE)(_|$)",
)
_REDIS = _Engine("redis-server", 6379, r"redis(-stack(-server)?)?|valkey", r"redis|valkey", r"REDIS|VALKEY")


@dataclass(frozen=True)
class ServiceProposal:
    """One service that a repository's tests appear to require."""

    name: str
    container: ServiceContainer
    service: Service | None  # None if no command is known for the container's image.
    problem: str  # Why the table is commented out, or "".


async def propose_services(paths: list[str], read_file: FileReader) -> list[ServiceProposal]:
    """Return a proposal for each service container. Of several CI jobs with the same server, the first counts."""
    proposals: dict[str, ServiceProposal] = {}
    earlier_servers: set[str] = set()
    used_ports: set[int | None] = set()
    container_groups = await find_service_containers(paths, read_file)
    all_containers = [container for containers in container_groups for container in containers]
    for containers in container_groups:
        servers = set()
        for container in containers:
            engine = _find_engine(container)
            server = engine.program if engine else _get_image_name(container)
            name = re.sub(r"[^A-Za-z0-9_-]+", "-", container.name).strip("_-")[:64]
            if not name or name in proposals or server in earlier_servers:
                continue
            servers.add(server)
            if not engine:
                proposals[name] = ServiceProposal(name, container, None, "no command is known for this image")
                continue
            service = _build_service(engine, container, used_ports, all_containers)
            used_ports.add(service.port)
            problem = "" if _is_installed(engine) else f"{engine.program} is not installed"
            proposals[name] = ServiceProposal(name, container, service, problem)
        earlier_servers |= servers
    return list(proposals.values())


def format_proposal(proposal: ServiceProposal) -> str:
    """Return the TOML table of `proposal`, which is commented out if it has a problem."""
    service = proposal.service or Service()
    command = f"'''\n{service.command}'''" if "\n" in service.command else json.dumps(service.command)
    lines = [f"[services.{proposal.name}]", *f"command = {command}".splitlines()]
    lines.append(f"ready = {json.dumps(service.ready)}")
    if service.port:
        lines.append(f"port = {service.port}")
    lines += [f"env.{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in service.env.items()]
    if proposal.problem:
        lines = [f"# {line}" for line in lines]
    return "\n".join(["", f"# {describe_proposal(proposal)}", *lines, ""])


def describe_proposal(proposal: ServiceProposal) -> str:
    """Return one printable line that names the origin of `proposal`, and its problem."""
    description = f"{proposal.name}: {proposal.container.image} in {proposal.container.source_path}"
    if proposal.problem:
        description += f" (disabled: {proposal.problem})"
    return "".join(filter(str.isprintable, description))


def _get_image_name(container: ServiceContainer) -> str:
    """Return the image without its registry and tag, or the container's name if an expression selects it."""
    image = re.sub(r"\$\{\{.*?\}\}|\$\{.*?\}", "$", container.image)
    name = re.split("[:@]", image.rpartition("/")[2])[0]
    return container.name if "$" in name else name


def _find_engine(container: ServiceContainer) -> _Engine | None:
    image_name = _get_image_name(container)
    return next((engine for engine in (_POSTGRES, _REDIS) if re.fullmatch(engine.image_pattern, image_name)), None)


def _is_installed(engine: _Engine) -> bool:
    return bool(shutil.which(engine.program) or glob.glob(f"{_DEBIAN_POSTGRES_DIRECTORIES}/{engine.program}"))


def _build_service(
    engine: _Engine,
    container: ServiceContainer,
    used_ports: set[int | None],
    all_containers: list[ServiceContainer],
) -> Service:
    """Return the service for `container`. It has the databases of `all_containers` too."""
    port = engine.default_port
    for mapping in container.port_mappings:
        if match := re.search(rf"(?:^|:)([1-5]?\d{{4}}):{engine.default_port}\b", mapping):
            port = max(int(match[1]), 1024)
    env = _translate_variables(engine, container, port)
    if engine is _POSTGRES:
        user = _get_sql_name(container, ("POSTGRES_USER", "POSTGRESQL_USERNAME"), "postgres")
        # Jobs differ in the databases that they create, and any of them may have the gate's command.
        databases = {_get_sql_name(other, _DATABASE_VARIABLES, "postgres") for other in all_containers}
        databases.add(_get_sql_name(container, _DATABASE_VARIABLES, user))
        command = _build_postgres_command(user, databases, env)
        ready = "pg_isready -h 127.0.0.1 -p $PORT"
        default_env = {"PGHOST": "127.0.0.1", "PGPORT": "$PORT", "PGUSER": user}
    else:
        command = "redis-server --bind 127.0.0.1 --port $PORT --save ''"
        ready = "redis-cli -p $PORT ping"
        default_env = {"REDIS_URL": "redis://127.0.0.1:$PORT"}
    if not any("$PORT" in value for value in env.values()):
        env = default_env | env
    return Service(command, ready, env, None if port in used_ports else port)


def _translate_variables(engine: _Engine, container: ServiceContainer, port: int) -> dict[str, str]:
    """Return the client variables that refer to `container`, with its address replaced by the local one."""
    env = {}
    for name, value in container.client_variables.items():
        if not value.isprintable():
            continue
        if url := _URL.fullmatch(value):
            has_port = url["port"] in (str(port), "$PORT") or (not url["port"] and port == engine.default_port)
            is_container = url["host"] == container.name or (url["host"] in _LOOPBACK_HOSTS and has_port)
            if is_container and re.search(engine.scheme_pattern, url["scheme"]):
                env[name] = f"{url['scheme']}://{url['login'] or ''}127.0.0.1:$PORT{url['suffix']}"
        elif value == container.name and re.search("HOST|SERVER", name):
            env[name] = "127.0.0.1"
        elif re.search(engine.variable_pattern, name):
            is_port = name.endswith("PORT") and value in (str(port), str(engine.default_port))
            value = re.sub(
                rf"\b({re.escape(container.name)}|localhost|127\.0\.0\.1):{port}\b", "127.0.0.1:$PORT", value
            )
            env[name] = "$PORT" if is_port else value
    return env


def _get_sql_name(container: ServiceContainer, variable_names: tuple[str, ...], default: str) -> str:
    values = (container.variables.get(name, "") for name in variable_names)
    return next(filter(_SQL_NAME.fullmatch, values), default)


def _build_postgres_command(user: str, databases: set[str], env: dict[str, str]) -> str:
    """Return a script that creates `user`, `databases`, and the roles and databases that URLs in `env` name."""
    urls = [url for url in map(_URL.fullmatch, env.values()) if url]
    roles = {url["user"] or user for url in urls} - {user}
    databases = {*databases, *(url["database"] or "postgres" for url in urls)} - {"postgres", "template1"}
    statements = [f'CREATE ROLE "{name}" LOGIN SUPERUSER' for name in sorted(roles) if _SQL_NAME.fullmatch(name)]
    statements += [f'CREATE DATABASE "{name}"' for name in sorted(databases) if _SQL_NAME.fullmatch(name)]
    lines = [
        f"PATH=$PATH:$(printf '%s\\n' {_DEBIAN_POSTGRES_DIRECTORIES} | tail -n 1)",
        f"initdb -D data -U {user} -A trust -E UTF8 --no-locale --no-sync",
        *(f"echo '{statement}' | postgres --single -F -D data postgres" for statement in statements),
        "exec postgres -D data -F -h 127.0.0.1 -p $PORT -k ''",
    ]
    return "\n".join(lines) + "\n"
