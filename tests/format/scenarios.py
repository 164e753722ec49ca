"""One scripted run for each path through the built-in workflows, used to record logs and to resume them."""

from dataclasses import dataclass, field

from tests.support.mock_llm import call_tool
from tests.support.scripted_model import build_finding, build_finish_call, build_module_source, build_write_calls
from tests.support.workflow_model import BrowsingModel, WorkflowModel, build_document_call

GATE = "python3 -m unittest"  # no absolute path, because the command is stored in the log
DECISION = {
    "choice": "Return plain strings",
    "why": "Callers print them",
    "rejected": "An enum",
    "cost_to_change": "One module",
    "cost_to_users": "None",
}
QUESTION = {"text": "Which case?", "options": ["lower", "upper"], "recommended": "lower"}


@dataclass(frozen=True)
class Scenario:
    workflow: str
    model: WorkflowModel
    files: dict = field(default_factory=dict)
    settings: tuple = ()
    spec: str = ""  # by default, one criterion for each of the model's names


def build_repair_replies():
    return [
        call_tool("write", path="one.py", content=build_module_source("one") + "# Repaired.\n"),
        build_finish_call(),
    ]


def build_short_slices_scenario():
    model = WorkflowModel("one", overrides={"size#*": lambda request: build_document_call(request, path="short")})
    return Scenario("slices", model)


def build_full_slices_scenario():
    model = WorkflowModel("one", "two", needs={"two": ["one"]})
    model.overrides = {
        "size#1": lambda request: build_document_call(request, path="full", questions=[QUESTION]),
        "size#2": lambda request: build_document_call(request, path="full", public="yes"),
        "build/one#1": [
            build_write_calls("one")[::-1],
            build_finish_call(memory="Modules are flat.", decisions=[DECISION]),
        ],
        "review/one/*#1": lambda request: model.build_verdict(
            request, findings=[build_finding("one.py", "It has no comment")]
        ),
        "build/one#2": build_repair_replies(),
    }
    return Scenario("slices", model)


def build_debate_scenario():
    return Scenario("debate", WorkflowModel("one"), settings=("models.second=openai/other",))


def build_roadmap_scenario():
    model = WorkflowModel("one")
    features = [
        item | {"criteria": [], "wishes": [item["id"]], "tags": ["core"]} for item in model.build_plan_items()
    ]
    model.overrides = {
        "roadmap#1": [build_finish_call(items=features)],
        "panel/one/security#1": [build_finish_call(findings=[build_finding("one.py", "It leaks")])],
        "skeptic/one#1": [build_finish_call(findings=[], closed=[])],
        "mend/one#1": build_repair_replies(),
    }
    files = {"docs/todo.md": "# To do\n\n- one\n- later\n"}
    return Scenario("roadmap", model, files, ('options.invariants=["No network access"]',), "Build docs/todo.md.")


def build_launch_scenario(site_url):
    screens = [{"id": "home", "title": "Home"}, {"id": "list", "title": "List"}]
    model = BrowsingModel("one", overrides={"screens#1": [build_finish_call(items=screens)]})
    settings = tuple(f"deploy.{target}.command=echo {site_url}/?{target}" for target in ("preview", "production"))
    return Scenario("launch", model, settings=settings)


def build_scenarios(site_url):
    return {
        "slices-short": build_short_slices_scenario(),
        "slices-full": build_full_slices_scenario(),
        "debate": build_debate_scenario(),
        "roadmap": build_roadmap_scenario(),
        "launch": build_launch_scenario(site_url),
    }
