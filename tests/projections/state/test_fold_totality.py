"""Any history that the scheduler emits for a valid workflow folds and projects without raising."""

import msgspec
from hypothesis import HealthCheck, given, settings, strategies
from msgspec.structs import replace

from shipfold.events import codec
from shipfold.events.errors import InvalidInputError
from shipfold.events.results import (
    AnswerResult,
    BlockedResult,
    DiagnosisResult,
    DocumentResult,
    JudgeResult,
    PlanResult,
    PublicationResult,
)
from shipfold.events.run import (
    HaltRequested,
    RunCancelled,
    RunEvent,
    RunForked,
    RunResumed,
    RunSteered,
    TaskFinished,
    UserInputReceived,
)
from shipfold.events.value_objects import Finding, Question, Spend
from shipfold.events.workflow import STAGE_RECORD_TYPE, Workflow
from shipfold.ops.views import progress
from shipfold.ops.workflows import validation
from shipfold.projections.reports import markdown
from shipfold.projections.reports.stage_statistics import summarize_stages
from shipfold.projections.reports.status import get_status
from shipfold.projections.reports.timeline import build_timeline
from shipfold.projections.scheduler.cap_requests import list_pending_input_requests
from shipfold.projections.scheduler.decide import build_stop_event
from shipfold.projections.state.fold import fold_run_events
from shipfold.projections.traces.run_trace import RunTrace
from shipfold.projections.traces.spans import Span
from tests.support.decider import DeciderHarness, make_failed_check, make_item

MAX_ACTIONS = 60
# Each of these passes validation, and raises or has an unexpected type when it is evaluated.
FAULTY_EXPRESSIONS = ("1 // 0", "title > 1", "result.choices.grade + 1", "title()", "title | int | list", "none")
EXPRESSIONS = {
    "when": ("options.enabled", "findings", "not merged", "history | length < 3"),
    "each": ("['x', 'y']", "models", "criteria", "findings", "[]", "['x', 'x']", "7", "[[]]", "{'k': 1}"),
    "passes": ("true", "false", "result.choices.grade == 'A'", "options.enabled", "history | length > 2"),
    "questions": ("questions", "['Which?']", "[]", "3"),
    "rounds": ("2", "0", "-1", "'many'", "1.5"),
    "announce": ("{{ title }}", "{{ 1 // 0 }}"),
}


def choose_expression(random, key):
    return random.choice(FAULTY_EXPRESSIONS if random.random() < 0.15 else EXPRESSIONS[key])


def generate_stages(random, names, earlier_names, depth):
    """Return sibling stages. `names` collects every stage name; `earlier_names` are valid `on_fail` targets."""
    stages = []
    targets = list(earlier_names)
    postmortem = f"postmortem{len(names)}" if random.random() < 0.3 else ""
    for _ in range(random.randint(1, 3)):
        name = f"s{len(names)}"
        names.append(name)
        targets.append(name)
        kinds = ["write", "plan", "build", "check", "judge", "judge", "ask", "deliver"] + ["group"] * (2 - depth)
        fields = {"kind": random.choice(kinds)}
        for key, probability in (("when", 0.15), ("announce", 0.1), ("each", 0.25), ("passes", 0.4)):
            if random.random() < probability:
                fields[key] = choose_expression(random, key)
        if fields["kind"] == "group":
            fields["stages"] = generate_stages(random, names, targets, depth + 1)
        elif random.random() < 0.6:
            fields["on_fail"] = random.choice([*targets, postmortem or name])
            fields["rounds"] = random.choice([1, 2, 3, choose_expression(random, "rounds")])
            fields["at_cap"] = random.choice(["halt", "ask", postmortem or "ask"])
        if fields["kind"] == "deliver":
            fields |= {"to": "trunk" if depth else "preview", "each": "", "when": ""}
        if fields["kind"] == "ask" and random.random() < 0.5:
            fields["questions"] = choose_expression(random, "questions")
        if fields["kind"] == "judge":
            fields["lenient"] = random.random() < 0.3
        if stages and random.random() < 0.15:
            fields["needs"] = ()
        stages.append(STAGE_RECORD_TYPE(name, once=random.random() < 0.2, **fields))
    if any(postmortem in (stage.on_fail, stage.at_cap) for stage in stages if postmortem):
        routes = (random.choice(targets),)
        stages.append(
            STAGE_RECORD_TYPE(
                postmortem, "diagnose", routes=routes, rounds=2, at_cap=random.choice(["halt", "ask"])
            )
        )
    return tuple(stages)


def generate_workflow(random):
    """Return a random workflow that passes validation."""
    while True:
        stages = (*generate_stages(random, [], [], 0), STAGE_RECORD_TYPE("deliver", "deliver"))
        if random.random() < 0.2:
            stages += (STAGE_RECORD_TYPE("release", "deliver", to="production"),)
        workflow = Workflow("generated", stages, options={"enabled": True})
        try:
            validation.validate_workflow(workflow, "generated")
        except InvalidInputError:
            continue
        return workflow


class RandomRun(DeciderHarness):
    """A run of a random workflow, with random task results and user actions."""

    def __init__(self, random):
        self.random = random
        autonomous = random.random() < 0.1
        workflow = generate_workflow(random)
        items = (make_item("a"), make_item("b", "a"))
        super().__init__(workflow, *items, autonomous=autonomous, publishes=random.random() < 0.2)

    def generate_result(self, task):
        random = self.random
        choices = {"grade": random.choice("AF")}
        if task.stage.destination == "out":
            return PublicationResult(error=random.choice(["", "the push was rejected"]))
        if random.random() < 0.1:
            return BlockedResult(summary="blocked")
        is_failure = random.random() < 0.35
        questions = (Question(f"Question of {task.id}?"),) if is_failure else ()
        match task.stage.kind:
            case "write":
                return DocumentResult("text", choices=choices, questions=questions)
            case "plan":
                return PlanResult(self.items, choices=choices, questions=questions)
            case "judge" if is_failure:
                finding = Finding("major", f"Defect of {task.id}", "It fails.", "a.py", 1)
                return JudgeResult(random.choice(["fix", "rework", "ship"]), "c", (finding,), choices=choices)
            case "check" | "deliver" if is_failure and task.stage.destination != "partial":
                return make_failed_check()
            case "diagnose":
                return DiagnosisResult(random.choice(task.stage.routes), ("cause",))
        return self.make_passing_result(task)

    def answer_question(self, request):
        if request.task_id not in self.run.open_tasks:
            self.append_event(request)
        answers = tuple(self.random.choice(question.options or ("text",)) for question in request.questions)
        approved = bool(answers) or self.random.random() < 0.7
        self.append_event(UserInputReceived(request.task_id, AnswerResult(approved, answers)))

    def apply_random_action(self):
        """Append one event that a worker or a user could append now, and then the scheduler's events."""
        run = self.run
        random = self.random
        active_requests = [request for request in run.task_requests if run.is_task_active(request)]
        if list_pending_input_requests(run) and random.random() < 0.7:
            self.answer_question(random.choice(list_pending_input_requests(run)))
        elif run.state != "running" or random.random() < 0.03:
            new_settings = replace(run.settings, options={"enabled": random.random() < 0.5})
            self.append_event(
                RunResumed("pool", random.choice([0, 0, 2]), random.choice([None, None, new_settings]))
            )
        elif random.random() < 0.08:
            halt = HaltRequested("interrupted") if not run.halt else RunSteered("continue")
            self.append_event(random.choice([halt, build_stop_event(run, RunCancelled), RunForked("source", "0")]))
        else:
            assert active_requests, "the run is running, but no task is active"
            task = run.open_tasks[random.choice(active_requests).task_id]
            self.append_event(TaskFinished(task.id, self.generate_result(task), Spend(usd=0.01, call_count=1)))


def check_projections(run):
    assert run.fold_error == ""
    assert msgspec.json.decode(msgspec.json.encode(get_status(run)))["state"] == run.state
    assert run.start_event.spec.title in markdown.render_markdown_report(run)
    bars = [bar for row in build_timeline(run).rows for bar in row.bars]
    assert len(bars) == len(run.tasks)
    assert {task.id for summary in summarize_stages(run) for task in summary.tasks} == set(run.tasks)


@settings(
    derandomize=True, deadline=None, database=None, max_examples=300, suppress_health_check=list(HealthCheck)
)
@given(strategies.randoms(use_true_random=True))
def test_scheduled_history_folds_and_projects_without_error(random):
    simulation = RandomRun(random)
    for _ in range(MAX_ACTIONS):
        if simulation.run.is_finished:
            break
        simulation.apply_random_action()
        assert simulation.run.fold_error == ""

    events = [codec.decode_event(codec.encode_event(event), RunEvent) for event in simulation.events]
    trace = RunTrace()
    signals = []
    checkpoints = {*random.sample(range(len(events)), min(len(events), 5)), len(events) - 1}
    for index, event in enumerate(events):
        signals += trace.apply_event(event)
        progress.format_progress_line(trace.run, event)
        if index in checkpoints:
            check_projections(trace.run)
    spans = [
        signal for signal in signals + trace.end_open_spans(trace.run.update_time) if isinstance(signal, Span)
    ]
    assert len({span.id for span in spans}) == len(spans)
    assert get_status(fold_run_events(events)) == get_status(simulation.run)


def test_second_merge_stage_in_group_halts_with_cause():
    merge_stages = "".join(
        f'[stage.work.{name}]\nkind = "deliver"\nto = "trunk"\n' for name in ("first", "second")
    )
    run = DeciderHarness(f'{merge_stages}[stage.deliver]\nkind = "deliver"\n').run_until().run
    assert run.state == "halted" and "second has nothing to merge" in run.stop_event.reason
