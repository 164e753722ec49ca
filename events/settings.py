"""The settings that are stored in `run.started`. The values of host settings are never stored in the log."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from shipfold.events.limits import MAX_FILE_BYTES, MIB

PositiveFloat = Annotated[float, Meta(gt=0, le=1e12)]
PositiveInt = Annotated[int, Meta(ge=1)]
ServiceName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}\Z")]
VariableName = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z")]
# Maps the name of each host setting that a run requires to digests of its value.
HostRequirements = dict[str, tuple[str, ...]]


class Gates(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The gate commands. Each is a shell command that runs in the root of a clean checkout."""

    setup: tuple[str, ...] = ()
    fix_format: tuple[str, ...] = ()
    format: tuple[str, ...] = ()
    build: tuple[str, ...] = ()
    test: tuple[str, ...] = ()
    scoped: tuple[str, ...] = ()  # Replaces `test` while a slice is in progress.
    full_for: tuple[str, ...] = ()  # Additional path patterns whose changes require `test` instead of `scoped`.
    browser: tuple[str, ...] = ()
    serve: str = ""  # Starts the application on $PORT.
    optional: tuple[str, ...] = ()  # Each is added to `format` if it passes on the base commit.

    def describe_blank_command(self) -> str:
        """Return an error message if a command is only whitespace and comments, and otherwise ""."""
        commands_by_kind = {
            "setup": self.setup,
            "fix_format": self.fix_format,
            "format": self.format,
            "build": self.build,
            "test": self.test,
            "scoped": self.scoped,
            "browser": self.browser,
            "optional": self.optional,
        }
        for kind, commands in commands_by_kind.items():
            for command in commands:
                if not any(line.partition("#")[0].strip() for line in command.splitlines()):
                    return f"gates.{kind} is blank, so it would always pass: give a command, or [] for none"
        return ""


class Service(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A server that the project's commands require. Each gate and agent workspace runs its own instance."""

    # `command` and `ready` are required once all sources of settings are merged.
    command: str = ""  # Runs the server in the foreground, in an empty data directory.
    ready: str = ""  # Exits with status 0 once the server accepts requests.
    env: dict[VariableName, str] = field(default_factory=dict)  # For commands. `$PORT` is expanded.
    port: Annotated[int, Meta(ge=1024, le=65535)] | None = None  # `$PORT` on a private loopback interface.
    ready_seconds: PositiveFloat = 60.0


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    """The settings of one run."""

    # Maps a stage, a role, "second" or "default" to a model followed by its fallback models.
    models: dict[str, tuple[str, ...]] = field(default_factory=dict)
    effort: dict[str, str] = field(default_factory=dict)
    gates: Gates = field(default_factory=Gates)
    options: dict[str, Any] = field(default_factory=dict)  # Overrides of the workflow's options.
    budget: PositiveFloat = 20.0
    tokens: PositiveInt = 40_000_000
    hours: PositiveFloat = 24.0  # Working time, summed over all tasks.
    jobs: PositiveInt = 4
    turns: PositiveInt = 120  # Per task.
    task_minutes: PositiveFloat = 90.0
    command_seconds: PositiveFloat = 600.0
    gate_seconds: PositiveFloat = 1800.0
    file_mb: Annotated[int, Meta(ge=1, le=MAX_FILE_BYTES // MIB)] = 10  # The most that a task may add to a file.
    branch: str = "feat/{slug}"  # The name of the delivered branch.
    commit_hook: bool = True  # Whether the user's commit-msg hook runs.
    approve_plan: bool = False
    autonomous: bool = False
    tolerate_failing_base: bool = field(default=False, name="tolerate_red_base")
    allow_broken_base: bool = False  # Whether work starts although a gate fails before any test on the base.
    allow_skips_without: tuple[str, ...] = ()  # Variables or hosts whose absence may cause tests to be skipped.
    services: dict[ServiceName, Service] = field(default_factory=dict)  # Started in this order.
