"""Runs the tests on deliberately incorrect variants of a commit, to check that they detect the defect."""

from msgspec.structs import replace

from shipfold.actors.analysis import file_types
from shipfold.actors.analysis.result_formats import list_tests_with_outcome
from shipfold.actors.analysis.test_parser import parse_python
from shipfold.actors.analysis.text_file import TextFile
from shipfold.actors.gates.gate_results import MAX_NAMED_FAILURES, list_test_runs, load_outcomes
from shipfold.actors.gates.runner import get_probe_timeout, open_gate_runner
from shipfold.actors.gates.test_selection import build_scope_variables
from shipfold.actors.git.cli import decode_output
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.diff import Diff, FileVersion
from shipfold.actors.git.objects import FILE_MODE
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.errors import InvalidInputError
from shipfold.events.results import HIDDEN_TESTS_GATE_KIND, GateRun
from shipfold.events.run import GateRan
from shipfold.events.value_objects import Mutant, MutantResult, compute_digest

MAX_LISTED_KILLING_TESTS = 5


async def validate_mutant(store: CommitStore, commit: str, mutant: Mutant) -> list[str]:
    """Return the reasons why `mutant` cannot be applied to `commit`, or an empty list if it can."""
    content = None if "\n" in mutant.file else await store.read_file(commit, mutant.file)
    if content is None or file_types.is_test(mutant.file) or file_types.is_manifest(mutant.file):
        return [f"A mutant's `file` must be production code in this commit, got {mutant.file!r}."]
    text_file = TextFile.decode(mutant.file, content)
    try:
        is_unique = mutant.original_text and text_file.count_matches(mutant.original_text) == 1
        if is_unique and text_file.replace_matches(mutant.original_text, mutant.replacement_text) != content:
            return []
    except InvalidInputError as error:
        return [f"A mutant cannot be applied: {error}"]
    return [
        f"A mutant's `old` must differ from `new`, and occur exactly once in {mutant.file}: "
        f"{mutant.original_text!r}"
    ]


async def run_mutant(context: TaskContext, diff: Diff, mutant: Mutant) -> MutantResult:
    """Apply the valid `mutant` to `diff.commit` and run the tests, unless a result is already recorded."""
    store = context.store
    tree_id = await store.get_tree_id(diff.commit)
    reference_runs = list_test_runs(context.run, tree_id)
    original = await store.read_file(diff.commit, mutant.file) or b""
    mutated = TextFile.decode(mutant.file, original).replace_matches(mutant.original_text, mutant.replacement_text)
    breaks_syntax = mutant.file.endswith(".py") and _is_valid_python(original) and not _is_valid_python(mutated)
    if not reference_runs or breaks_syntax:
        return MutantResult(mutant, "broken")
    cache_key = compute_digest("mutant", tree_id, mutant.file, mutant.original_text, mutant.replacement_text)
    probe = context.run.gate_runs.get(cache_key)
    if probe is None:
        entry = await store.run_git("ls-tree", diff.commit, "--", f":(literal){mutant.file}")
        mode = decode_output(entry).partition(" ")[0]
        blob_id = decode_output(await store.run_git("hash-object", "-w", "--stdin", input=mutated))
        replacements = {mutant.file: FileVersion(mode or FILE_MODE, blob_id)}
        probe = await run_probe(context, diff, replacements, reference_runs, "mutant", cache_key)
    if probe.counts.get("unbuilt"):
        return MutantResult(mutant, "broken")
    return MutantResult(mutant, "killed" if probe.passed else "survived", probe.failing[:MAX_LISTED_KILLING_TESTS])


async def create_variant_commit(
    store: CommitStore, commit: str, replacements: dict[str, FileVersion], author: str
) -> str:
    """Create a child of `commit` in which each path in `replacements` has that version, and return its id."""
    # Removals, which have mode 0, come first, because a file may replace a directory.
    ordered_versions = sorted(replacements.items(), key=lambda pair: pair[1].mode)
    index_info = "".join(f"{version.mode} {version.blob_id}\t{path}\0" for path, version in ordered_versions)
    async with store.open_temporary_index() as run_git:
        await run_git("read-tree", commit)
        await run_git("update-index", "-z", "--index-info", input=index_info.encode())
        tree_id = decode_output(await run_git("write-tree"))
    return await store.create_commit(tree_id, commit, "Probe the tests", author)


async def run_probe(
    context: TaskContext,
    diff: Diff,
    replacements: dict[str, FileVersion],
    reference_runs: list[GateRun],
    kind: str,
    cache_key: str,
) -> GateRun:
    """Repeat `reference_runs` on `diff.commit` with `replacements` applied, until a command detects the change.

    Record and return a run with `kind` and `cache_key`. Its `passed` is true if the change was detected.
    """
    variant = await create_variant_commit(context.store, diff.commit, replacements, context.run.start_event.author)
    reference_runs = [gate_run for gate_run in reference_runs if gate_run.kind != HIDDEN_TESTS_GATE_KIND]
    reference_runs = [gate_run for gate_run in reference_runs if gate_run.kind != "scoped"] or reference_runs
    total_seconds = 0.0
    async with open_gate_runner(context, variant) as runner:
        runner.records_runs = False
        runner.test_timeout_seconds = get_probe_timeout(context.run.settings, reference_runs)
        if reference_runs[0].kind == "scoped":
            runner.extra_variables = build_scope_variables(diff)
        for reference_run in reference_runs:
            variant_run = await runner.run_gate(reference_run.kind, reference_run.command)
            total_seconds += variant_run.seconds
            old_outcomes = await load_outcomes(context.bus.blobs, [reference_run]) or {}
            new_outcomes = await load_outcomes(context.bus.blobs, [variant_run]) or {}
            passed_tests = list_tests_with_outcome(old_outcomes, "passed")
            regressed_tests = [test_id for test_id in passed_tests if new_outcomes.get(test_id) != "passed"]
            killing_tests = [test_id for test_id in regressed_tests if new_outcomes.get(test_id) == "failed"]
            has_prerequisite_failed = variant_run.kind != reference_run.kind
            has_command_regressed = not variant_run.passed and (reference_run.passed or has_prerequisite_failed)
            is_detected = bool(regressed_tests) or has_command_regressed
            if is_detected:
                break
    failed_tests = list_tests_with_outcome(new_outcomes, "failed")
    has_load_error = any("::" not in test_id and test_id not in old_outcomes for test_id in failed_tests)
    has_build_error = has_prerequisite_failed or (has_load_error and not killing_tests)
    probe = replace(
        variant_run,
        key=cache_key,
        kind=kind,
        commit=diff.commit,
        passed=is_detected,
        seconds=total_seconds,
        counts={"failed": len(killing_tests), "unbuilt": int(has_build_error)},
        failing=tuple(killing_tests[:MAX_NAMED_FAILURES]),
        test_results_blob="",
        flaky=(),
        rewritten_paths=(),
    )
    await context.append_run_event(GateRan(context.task.id, probe))
    return probe


def _is_valid_python(content: bytes) -> bool:
    return parse_python(content.decode("utf-8-sig", "replace")) is not None
