"""The workflow that `run.started` stores: a tree of stages, with their prompts inlined.

Code uses `Stage`, which has typed options for its kind. Workflow files and stored events use `StageRecord`, in
which the options are keys of the stage itself.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Self

from msgspec import NODEFAULT, Meta, Struct, defstruct, field
from msgspec.structs import asdict, fields, replace

from shipfold.events.stage_options import (
    OPTIONS_BY_KIND,
    AskOptions,
    BuildOptions,
    CheckOptions,
    Choices,
    DeliverOptions,
    Destination,
    GroupOptions,
    JudgeOptions,
    PlannerOptions,
    PlanOptions,
    StageKind,
    StageOptions,
    WriteOptions,
)
from shipfold.events.value_objects import Role


class _CommonFields(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """The fields that a stage of any kind accepts.

    `when`, `each`, `passes`, and `rounds` or `browser` as strings, are expressions over earlier results.
    """

    description: str = field(default="", name="about")

    # Scheduling
    needs: tuple[str, ...] | None = None  # None means the preceding stage.
    when: str = ""
    each: str = ""
    standby: bool = False  # Runs only when a failure is routed to it.
    once: bool = False  # After passing, it is not rerun when a later stage fails.
    announce: str = ""  # A template of the message that the user receives when the stage passes.

    # Failure handling
    passes: str = ""
    on_fail: str = ""
    rounds: Annotated[int, Meta(ge=1)] | str | None = None
    at_cap: str = "halt"  # "halt", "ask" or the name of a diagnose stage.
    routes: tuple[str, ...] = ()  # The targets of a diagnose stage, or of a redesign if `at_cap` is "ask".

    # Agent input
    prompt: str = ""
    model: str = ""  # A model id, or a key of `Settings.models`.
    effort: str = ""
    web: bool = False  # Enables the tools that fetch and search public pages.
    reads: tuple[str, ...] | None = None  # Stages whose results are in the prompt. None means earlier documents.
    browser: bool | str = False  # Requires a judge to open the app in a browser, if the app serves pages.


class Stage(_CommonFields, frozen=True):
    """A node of the workflow tree.

    `write_options`, `judge_options` and similar properties return `options` if the stage has that kind, and
    otherwise that kind's defaults, in which every feature is disabled.
    """

    name: str
    options: StageOptions = GroupOptions()
    stages: tuple[Stage, ...] = ()

    @property
    def kind(self) -> StageKind:
        return self.options.kind

    @property
    def write_options(self) -> WriteOptions:
        return self._get_options(WriteOptions)

    @property
    def plan_options(self) -> PlanOptions:
        return self._get_options(PlanOptions)

    @property
    def build_options(self) -> BuildOptions:
        return self._get_options(BuildOptions)

    @property
    def check_options(self) -> CheckOptions:
        return self._get_options(CheckOptions)

    @property
    def judge_options(self) -> JudgeOptions:
        return self._get_options(JudgeOptions)

    @property
    def ask_options(self) -> AskOptions:
        return self._get_options(AskOptions)

    @property
    def deliver_options(self) -> DeliverOptions:
        return self._get_options(DeliverOptions)

    def _get_options[T: StageOptions](self, options_type: type[T]) -> T:
        return self.options if isinstance(self.options, options_type) else options_type()

    @property
    def assigned_role(self) -> Role:
        """The role that executes the stage's tasks."""
        match self.kind:
            case "write" | "plan":
                return "planner"
            case "build":
                return "implementer"
            case "judge":
                return self.judge_options.role
            case "diagnose":
                return "postmortem"
            case "check" | "deliver" | "group" | "ask":  # The last two are never queued.
                return "verifier"

    @property
    def choices(self) -> Choices:
        return self.options.choices if isinstance(self.options, PlannerOptions | JudgeOptions) else {}

    @property
    def proposes_criteria(self) -> bool:
        return isinstance(self.options, PlannerOptions) and self.options.proposes_criteria

    @property
    def proposes_gates(self) -> bool:
        if isinstance(self.options, PlannerOptions) and self.options.proposes_gates is not None:
            return self.options.proposes_gates
        return self.proposes_criteria

    @property
    def destination(self) -> Destination | None:
        """The destination of a deliver stage, or None for any other kind."""
        return self.options.destination if isinstance(self.options, DeliverOptions) else None

    @property
    def is_merge(self) -> bool:
        return self.destination == "trunk"

    @property
    def is_deployment(self) -> bool:
        return self.destination in ("preview", "production")


def _define_stage_record() -> type[Any]:
    """Return a struct type with the common fields and the options of every kind, under their stored keys."""
    option_fields = {}
    for options_type in OPTIONS_BY_KIND.values():
        for option in fields(options_type):
            default = (
                field(default_factory=option.default_factory) if option.default is NODEFAULT else option.default
            )
            option_fields[option.encode_name] = (option.encode_name, option.type, default)
    record_fields: list[Any] = [
        ("name", Annotated[str, Meta(pattern="^[a-z][a-z0-9_]{0,31}$")]),
        ("kind", StageKind, "group"),
        ("stages", "tuple[StageRecord, ...]", ()),
        *option_fields.values(),
    ]
    return defstruct("StageRecord", record_fields, bases=(_CommonFields,), module=__name__, frozen=True)


# A tagged union cannot replace this type: msgspec requires the tag, and a stored group has no `kind` key.
STAGE_RECORD_TYPE = _define_stage_record()
if TYPE_CHECKING:  # mypy does not accept a generated class in annotations.
    type StageRecord = Any
else:
    StageRecord = STAGE_RECORD_TYPE


def parse_stage_record(record: StageRecord) -> Stage:
    """Return the stage that `record` describes. Options that belong to other kinds are ignored."""
    values = asdict(record)
    options_type = OPTIONS_BY_KIND[record.kind]
    option_keys = zip(options_type.__struct_fields__, options_type.__struct_encode_fields__, strict=True)
    options = options_type(**{name: values[key] for name, key in option_keys})
    children = tuple(parse_stage_record(child) for child in record.stages)
    common_values = {name: values[name] for name in _CommonFields.__struct_fields__}
    return Stage(record.name, options, children, **common_values)


def build_stage_record(stage: Stage) -> StageRecord:
    """Return the stored form of `stage`."""
    values = {name: getattr(stage, name) for name in _CommonFields.__struct_fields__}
    values |= zip(stage.options.__struct_encode_fields__, asdict(stage.options).values(), strict=True)
    children = tuple(build_stage_record(child) for child in stage.stages)
    return STAGE_RECORD_TYPE(name=stage.name, kind=stage.kind, stages=children, **values)


class Workflow(Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    """A named tree of stages, and the options that their expressions read."""

    name: str
    stage_records: tuple[StageRecord, ...] = field(name="stages")
    description: str = field(default="", name="about")
    options: dict[str, Any] = field(default_factory=dict)
    allowed_values: dict[str, tuple[Any, ...]] = field(default_factory=dict, name="allowed")  # By option name.

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(parse_stage_record(record) for record in self.stage_records)

    def replace_stages(self, stages: Iterable[Stage]) -> Self:
        """Return a copy of this workflow whose top-level stages are `stages`."""
        return replace(self, stage_records=tuple(build_stage_record(stage) for stage in stages))


# Every run has these two stages, outside its workflow. The first delivers the merged work before a halt. The
# second merges, pushes or opens a pull request after delivery, as the user configured.
PARTIAL_DELIVERY_STAGE = Stage("keep_partial", DeliverOptions(destination="partial"))
PUBLISH_STAGE = Stage("ship_out", DeliverOptions(destination="out"))
