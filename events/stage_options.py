"""The options of each stage kind. `name=` gives the key in workflow files and stored events."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct, field

StageKind = Literal["group", "write", "plan", "build", "check", "judge", "diagnose", "ask", "deliver"]
CheckScope = Literal["baseline", "scoped", "full"]
Destination = Literal["trunk", "branch", "preview", "production", "partial", "out"]
Choices = dict[str, tuple[str, ...]]  # The allowed values of each enumerated field that the agent must return.


class StageOptions(Struct, frozen=True, kw_only=True):
    """Base class of the options of one stage kind."""

    kind: ClassVar[StageKind]


class GroupOptions(StageOptions, frozen=True):
    """A stage that only contains other stages."""

    kind = "group"


class PlannerOptions(StageOptions, frozen=True, kw_only=True):
    """Options common to `write` and `plan` stages."""

    choices: Choices = field(default_factory=dict)
    # Whether the stage proposes criteria, if the spec has none.
    proposes_criteria: bool = field(default=False, name="criteria")
    # Whether it proposes gates, if the project has none. None means the value of `proposes_criteria`.
    proposes_gates: bool | None = field(default=None, name="gates")


class WriteOptions(PlannerOptions, frozen=True, kw_only=True):
    """A stage that produces a document."""

    kind = "write"

    # A template of the path at which the document is committed.
    output_path: str = field(default="", name="keep")
    # A template of the document. If it is set, no model is called.
    template: str = field(default="", name="text")
    # A template of the path of an existing file that is used as the document, if its status is "approved".
    adopt_path: str = field(default="", name="adopt")
    # Templates of the paths that the agent must write, rendered for each `id` in its batch.
    required_files: tuple[str, ...] = field(default=(), name="files")
    # The minimum length of the document, or of each required file.
    min_words: Annotated[int, Meta(ge=0)] = field(default=0, name="words")
    required_sections: tuple[str, ...] = field(default=(), name="sections")
    # Whether statements are marked as unsourced unless they cite a page that the agent fetched.
    requires_sources: bool = field(default=False, name="sourced")
    # Whether the stage runs the detected gates on the base commit, and replaces them if they do not work.
    repairs_gates: bool = False


class PlanOptions(PlannerOptions, frozen=True, kw_only=True):
    """A stage that divides work into items."""

    kind = "plan"

    # Whether the plan must address each change that the latest postmortem lists.
    answers_postmortem: bool = field(default=False, name="answers")
    # Whether every criterion must be assigned to an item.
    covers_all_criteria: bool = field(default=False, name="owns")
    # Whether each item must declare its scope and the ids of its tests.
    requires_item_tests: bool = field(default=False, name="contract")


class BuildOptions(StageOptions, frozen=True, kw_only=True):
    """A stage that edits the project's files."""

    kind = "build"

    # Whether the stage is responsible for no criterion, as scaffolding is.
    skips_criteria: bool = field(default=False, name="groundwork")
    # Whether a failing test must be written before the code that makes it pass.
    test_first: bool = False
    # The knowledge base directory. Only this stage may write to it.
    knowledge_directory: str = field(default="", name="knowledge")


class CheckOptions(StageOptions, frozen=True, kw_only=True):
    """A stage that runs the gates."""

    kind = "check"

    scope: CheckScope = field(default="full", name="check")


class JudgeOptions(StageOptions, frozen=True, kw_only=True):
    """A stage in which a model reviews another stage's work."""

    kind = "judge"

    choices: Choices = field(default_factory=dict)
    role: Literal["verifier", "reviewer"] = "reviewer"
    # The stage whose document, plan or findings are reviewed. Empty means that the code is reviewed.
    subject_stage: str = field(default="", name="of")
    verifies_criteria: bool = field(default=False, name="criteria")
    # Whether it gives a verdict on each test that the plan item declares.
    verifies_item_tests: bool = field(default=False, name="contract")
    # Whether it verifies that each dependency which new tests mock also has a live test.
    verifies_live_tests: bool = field(default=False, name="live_tests")
    # The directory of QA scenarios. The judge executes those that the change affects.
    scenario_directory: str = field(default="", name="walks")
    # Whether only Blocker findings fail the stage. Open Major findings are then deferred.
    is_lenient: bool = field(default=False, name="lenient")
    # Whether the judge uses the running product and receives no diff.
    is_black_box: bool = field(default=False, name="as_user")
    max_mutants: Annotated[int, Meta(ge=0, le=10)] = field(default=0, name="mutants")


class DiagnoseOptions(StageOptions, frozen=True):
    """A postmortem stage, which runs only after a failure."""

    kind = "diagnose"


class AskOptions(StageOptions, frozen=True, kw_only=True):
    """A stage that waits for user input."""

    kind = "ask"

    # An expression that yields the questions. If it is empty, the stage requests approval.
    questions: str = ""


class DeliverOptions(StageOptions, frozen=True, kw_only=True):
    """A stage that merges, delivers, deploys or publishes commits."""

    kind = "deliver"

    destination: Destination = field(default="branch", name="to")


OPTIONS_BY_KIND: dict[StageKind, type[StageOptions]] = {
    options_type.kind: options_type
    for options_type in (
        GroupOptions,
        WriteOptions,
        PlanOptions,
        BuildOptions,
        CheckOptions,
        JudgeOptions,
        DiagnoseOptions,
        AskOptions,
        DeliverOptions,
    )
}
