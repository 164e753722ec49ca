"""Detects tests that a diff removes or weakens. Renaming, moving or extending a test is allowed."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import islice, pairwise, takewhile
from pathlib import PurePosixPath

from shipfold.actors.analysis import file_types
from shipfold.actors.analysis.detected_change import DetectedChange
from shipfold.actors.analysis.import_origins import get_module_path
from shipfold.actors.analysis.test_parser import (
    STRICT_ASSERTIONS,
    Definition,
    ParsedTestFile,
    Scope,
    Statement,
    Tokens,
    parse_test_file,
)
from shipfold.actors.git.diff import Diff

CONTEXT_TOKENS = 20
MAX_MATCHED_TOKENS = 3000
MAX_RENAME_CANDIDATES = 200  # New definitions that are compared with each changed test.

_DEFINED_NAME = re.compile(
    r"\b(?:def|class|function|func|fn|const|let|var|type|struct)\s+(?:\([^)\n]*\)\s*)?(\w+)"
)
_BYPASS_TOKEN = re.compile(
    r"return|continue|break|exit|_exit|except|catch|finally|recover|ignore|should_panic|xfail|expectedFailure"
    r"|patch|[mM]ock\w*|spyOn|setattr|def|function"
)
# Matches the surrounding tokens too, because applications also use `todo` and `skip` as identifiers.
_SKIP_CALL = re.compile(
    r"\b(importor)?[sS]kip(f|[iI]f|Unless|Test|Now)? \(|[.@] [sS]kip(Test)?\b|\b(t|it|test) \. todo\b"
    r"|^(skip|todo)( : (?!\d|false)|$)"
)
_MOCK_TOKEN = re.compile(r"[mM]ock\w*")
_READ_ONLY_STATEMENT = re.compile(
    r"(await )?(expect \(|assert)|[\w .]+ \. assert_|\w+ : "
)  # Or a literal's entry.
_NESTED_FUNCTION = re.compile(r"^(\w+ :=? |t \. Run \( .* , )?func \(|^(?!(if|else|for|while|switch) ).*=>$")
_BOILERPLATE_TOKENS = {
    *("import", "from", "use", "require"),
    *("describe", "suite", "context", "__name__", "path", "'use strict'"),
}
_ASSERTION_API_TOKEN = re.compile(
    r"(debug_)?assert\w*|expect|self|t|to[A-Z]\w*|ok|\w*[eE]qual|[tT]rue|[fF]alse|None|is|not"
    r"|Expect|To"
)
_BOOLEAN_LITERALS = {"True", "False", "true", "false"}
_STRICTER_REPLACEMENTS = {*STRICT_ASSERTIONS.items(), ("toEqual", "toStrictEqual"), ("toEqual", "toBe")}
_NEGATION_TOKENS = {"not", "!", "throws", "rejects", "toThrow"}
_DOM_QUERY = re.compile(r"(get|find)(All)?By[A-Z]\w+")  # Testing Library queries throw if nothing matches.

type ParsedFiles = dict[str, ParsedTestFile]  # By path.
type Statements = tuple[Statement, ...]


@dataclass
class SuiteComparison:
    """The differences between the tests on the two sides of a diff."""

    changes: list[DetectedChange] = field(default_factory=list)
    renamed_tests: dict[str, str] = field(default_factory=dict)  # Maps the old name to the new name.
    new_tests: list[Definition] = field(default_factory=list)  # Tests that match no old test.
    unparsed_files: list[str] = field(default_factory=list)  # New test files in an unsupported language.
    has_no_assertions: bool = False  # True if there are new tests and none has a meaningful assertion.


def compare_tests(diff: Diff) -> SuiteComparison:
    """Compare the old and new tests in `diff`, statement by statement where their language is supported."""
    comparison = SuiteComparison()
    old_files = _parse_test_files(diff.old_texts)
    new_files = _parse_test_files(diff.new_texts)
    for path in (*diff.old_texts, *diff.new_texts):  # A file is compared as parsed only if both versions parse.
        if (path in diff.old_texts and path not in old_files) or (
            path in diff.new_texts and path not in new_files
        ):
            old_files.pop(path, None)
            new_files.pop(path, None)
    matched_pairs = _match_definitions(diff, old_files, new_files, comparison)
    comparison.changes += _find_shared_data_changes(old_files, new_files, set(comparison.new_tests))
    comparison.changes += dict.fromkeys(_find_redirected_imports(diff, matched_pairs))
    unparsed_paths = [path for path in diff.old_texts if file_types.is_test(path) and path not in old_files]
    comparison.changes += _find_removed_lines(diff, unparsed_paths)
    for path, source in diff.new_texts.items():
        is_new_test_file = file_types.is_test_code(path) and path not in diff.old_texts
        if is_new_test_file and path not in new_files and source not in diff.old_texts.values():
            comparison.unparsed_files.append(path)
    assertion_helpers = {
        definition.name
        for definition in _list_definitions(new_files)
        if definition.has_assertion and not definition.is_test
    }
    comparison.has_no_assertions = bool(comparison.new_tests) and not any(
        _has_meaningful_assertion(test, assertion_helpers) for test in comparison.new_tests
    )
    return comparison


def _parse_test_files(sources: dict[str, str]) -> ParsedFiles:
    """Parse the test files in `sources`. For a Rust source file, keep only its inline tests."""
    parsed_files = {}
    for path, source in sources.items():
        if (file_types.is_test(path) or path.endswith(".rs")) and (parsed_file := parse_test_file(path, source)):
            if not file_types.is_test(path):
                tests = [definition for definition in parsed_file.definitions if definition.is_test]
                parsed_file = ParsedTestFile(tests, [])
            parsed_files[path] = parsed_file
    return parsed_files


def _list_definitions(parsed_files: ParsedFiles) -> list[Definition]:
    return [definition for parsed_file in parsed_files.values() for definition in parsed_file.definitions]


def _collect_tokens(statements: Iterable[Statement]) -> set[str]:
    return {token for statement in statements for token in statement.tokens}


def _match_definitions(
    diff: Diff, old_files: ParsedFiles, new_files: ParsedFiles, comparison: SuiteComparison
) -> list[tuple[Definition, Definition]]:
    """Return (old, new) pairs of matching definitions. Record renames, removals and new tests in `comparison`."""
    old_names = _find_production_names(diff.old_texts)
    new_names = _find_production_names(diff.new_texts)
    unmatched = {definition: definition for definition in _list_definitions(new_files)}
    by_name: dict[str, list[Definition]] = {}
    by_statements: dict[Statements, list[Definition]] = {}
    for definition in unmatched:
        by_name.setdefault(definition.name, []).append(definition)
        by_statements.setdefault(definition.statements, []).append(definition)
    changed_definitions = []
    matched_pairs = []
    for old in _list_definitions(old_files):
        if old in unmatched:
            matched_pairs.append((old, unmatched.pop(old)))
        elif old.is_test or old.has_assertion or _returns_literal(old):
            changed_definitions.append(old)
    rename_candidates = list(unmatched)[:MAX_RENAME_CANDIDATES]
    for old in changed_definitions:
        same_name = by_name.get(old.name, ())
        edited = next((new for new in same_name if new.path == old.path and new in unmatched), None)
        candidates = (
            new
            for new in (*by_statements.get(old.statements, ()), *same_name, *rename_candidates)
            # Tests call an assertion helper by name, so a renamed copy does not replace an edited helper.
            if new in unmatched and new.is_test == old.is_test and (old.is_test or not edited or new is edited)
        )
        successor = next(
            (new for new in candidates if _is_successor(old, new, old_names - new_names, new_names - old_names)),
            None,
        )
        if successor:
            comparison.renamed_tests[old.name] = successor.name
            matched_pairs.append((old, successor))
        else:
            subject = f"test `{old.name}`" if old.is_test else f"function `{old.name}`"
            problem = "no longer makes its original assertions" if edited else "was removed"
            comparison.changes.append(DetectedChange(old.path, f"{subject} {problem}", old.name))
        if consumed := successor or edited:
            del unmatched[consumed]
    comparison.new_tests = [definition for definition in unmatched if definition.is_test]
    return matched_pairs


def _returns_literal(definition: Definition) -> bool:
    """Return whether `definition` only returns a literal. Such a function or fixture is test data."""
    last_tokens = definition.statements[-1].tokens
    body = [statement for statement in definition.statements if statement.depth]
    is_literal = not any(token.isidentifier() and token not in _BOOLEAN_LITERALS for token in last_tokens[1:])
    return len(body) == 1 and last_tokens[0] == "return" and len(last_tokens) > 1 and is_literal


def _find_production_names(sources: dict[str, str]) -> set[str]:
    """Return the module names and defined names of the production code in `sources`."""
    names = set()
    for path, source in sources.items():
        if file_types.is_production_code(path):
            names.update([PurePosixPath(path).stem, *_DEFINED_NAME.findall(source)])
    return names


def _is_successor(old: Definition, new: Definition, removed_names: set[str], added_names: set[str]) -> bool:
    """Return whether `new` preserves `old`, up to import style, inlining and renames in the production code."""
    added_names = added_names - _collect_tokens(old.statements)
    representations = dict.fromkeys(
        (
            (old.statements, new.statements),
            (old.qualified_statements, new.qualified_statements),
            (old.inlined_statements, new.inlined_statements),
        )
    )
    return any(
        _preserves_statements(old_body, new_body)
        or _preserves_statements(_mask_names(old_body, removed_names), _mask_names(new_body, added_names))
        for old_body, new_body in representations
    )


def _mask_names(statements: Statements, names: set[str]) -> Statements:
    """Return `statements` with each token in `names` replaced by `_`."""
    return tuple(
        Statement(statement.depth, tuple("_" if token in names else token for token in statement.tokens))
        for statement in statements
    )


def _preserves_statements(old_body: Statements, new_body: Statements) -> bool:
    """Return whether `new_body` contains `old_body` in order, with no insertion that can bypass a statement."""
    used_tokens = _collect_tokens(old_body)
    remaining = iter(enumerate(new_body))
    for old in old_body:
        function_depth: int | None = None  # The depth of the inserted function that contains `new`, if any.
        for index, new in remaining:
            if old.depth == new.depth and (
                _is_at_least_as_strict(old, new) or _is_at_least_as_strict(old, _rejoin_call(new_body, index))
            ):
                break
            if function_depth is not None and new.depth <= function_depth:
                function_depth = None
            if _can_bypass_assertions(new, is_nested=function_depth is not None):
                return False
            if not new.has_assertion and new.assigned_names & used_tokens:
                return False
            if function_depth is None and _NESTED_FUNCTION.search(str(new)):
                function_depth = new.depth
        else:
            return False
    return True


def _can_bypass_assertions(statement: Statement, *, is_nested: bool = False) -> bool:
    """Return whether `statement` can prevent later assertions from running or failing.

    If `is_nested`, it is inside an inserted function, where a `return` or a mock affects no existing statement.
    """
    bypass_tokens = {token for token in statement.tokens if _BYPASS_TOKEN.fullmatch(token)}
    if is_nested:
        bypass_tokens.discard("return")
    if is_nested or _READ_ONLY_STATEMENT.match(str(statement)):
        bypass_tokens = {token for token in bypass_tokens if not _MOCK_TOKEN.fullmatch(token)}
    return bool(bypass_tokens or _SKIP_CALL.search(str(statement)))


def _rejoin_call(statements: Statements, index: int) -> Statement:
    """Return the statement at `index`, joined with its remainder if an argument in braces split the call."""
    head = statements[index]
    nested_statements = _iterate_nested_statements(statements, index)
    tail = next((statement.tokens for statement in nested_statements if statement.depth == head.depth + 1), ())
    is_open_call = head.tokens.count("(") > head.tokens.count(")") and not _NESTED_FUNCTION.search(str(head))
    # At depth 0 the argument would be an option of the test itself, such as an expected failure.
    return Statement(head.depth, (*head.tokens, "_", *tail)) if is_open_call and head.depth else head


def _is_at_least_as_strict(old: Statement, new: Statement) -> bool:
    """Return whether `new` equals `old`, uses a stricter assertion, or only adds arguments or list elements."""
    if old.tokens == new.tokens:
        return True
    if len(old.tokens) == len(new.tokens) and old.has_assertion and _NEGATION_TOKENS.isdisjoint(old.tokens):
        return all(
            old_token == new_token or (old_token, new_token) in _STRICTER_REPLACEMENTS
            for old_token, new_token in zip(old.tokens, new.tokens, strict=True)
        )
    return not old.has_assertion and old.tokens[0] != "if" and _has_only_added_elements(old.tokens, new.tokens)


def _has_only_added_elements(old: Tokens, new: Tokens) -> bool:
    """Return whether `new` is `old` with only arguments or list elements inserted."""
    if len(new) <= len(old) or new[0] != old[0]:
        return False
    # Matching takes quadratic time, so the common prefix and suffix are trimmed to a few tokens of context.
    prefix_length = max(0, _count_common_prefix(old, new) - CONTEXT_TOKENS)
    common_suffix_length = _count_common_prefix(old[prefix_length:][::-1], new[prefix_length:][::-1])
    suffix_length = max(0, common_suffix_length - 2 * CONTEXT_TOKENS)
    old = old[prefix_length : len(old) - suffix_length]
    new = new[prefix_length : len(new) - suffix_length]
    if len(old) > MAX_MATCHED_TOKENS:
        return False
    for operation, _, _, start, end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if operation == "equal":
            continue
        inserted = new[start:end]
        is_only_argument = new[start - 1 : start] == ("(",) and new[end : end + 1] == (")",)
        is_element = "," in inserted or inserted == ("await",) or is_only_argument
        if operation != "insert" or not is_element or _can_bypass_assertions(Statement(0, inserted)):
            return False
    return True


def _count_common_prefix(old: Tokens, new: Tokens) -> int:
    return next((index for index, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), len(old))


def _find_shared_data_changes(
    old_files: ParsedFiles, new_files: ParsedFiles, new_tests: set[Definition]
) -> Iterator[DetectedChange]:
    """Yield changes outside the tests: modified cases or expected values, and stubs for the code under test."""
    retained = {statement.tokens for new_file in new_files.values() for statement in new_file.other_statements}
    for path, old_file in old_files.items():
        new_file = new_files.get(path, ParsedTestFile([], []))
        old_tokens = {statement.tokens for statement in old_file.other_statements}
        added = [statement for statement in new_file.other_statements if statement.tokens not in old_tokens]
        removed = [statement for statement in old_file.other_statements if statement.tokens not in retained]
        for old in filter(_is_test_data, removed):
            if not any(_is_at_least_as_strict(old, new) for new in added):
                yield DetectedChange(path, "shared test data was modified")
                break
        used_names = set()
        for definition in old_file.definitions:
            used_names |= _collect_tokens(definition.statements)
            used_names |= {header[1] for header in definition.scope if header[0] == "class"}
        provided_names = _collect_tokens(
            old for old in old_file.other_statements if _is_boilerplate(old) or "(" not in old.tokens
        )
        provided_names -= {name for old in removed for name in old.assigned_names}
        bound_names = _find_newly_bound_names(old_file, new_file, added, new_tests)
        for name in sorted(bound_names & provided_names & used_names):
            yield DetectedChange(path, f"`{name}`, which existing tests use, is redefined in the file")


def _is_test_data(statement: Statement) -> bool:
    """Return whether `statement` contains a literal and is not an import or a suite header."""
    has_literal = any(token[0] in "'\"0123456789" or token in _BOOLEAN_LITERALS for token in statement.tokens)
    return has_literal and not _is_boilerplate(statement)


def _find_newly_bound_names(
    old_file: ParsedTestFile, new_file: ParsedTestFile, added: list[Statement], new_tests: set[Definition]
) -> set[str]:
    """Return the names that new definitions or the `added` statements bind in scopes of existing tests."""
    scopes = _find_existing_test_scopes(old_file, new_file, new_tests)
    names = {definition.name for definition in new_file.definitions if definition.scope in scopes}
    names -= {definition.name for definition in old_file.definitions}
    for statement in added:
        if _is_boilerplate(statement):
            continue
        if statement.assigned_names and statement.tokens[1] == ".":
            names.add(statement.tokens[0])
        elif statement.scope in scopes or not (
            statement.tokens[0] in ("const", "let") or statement.scope[-1][0] == "class"
        ):
            names |= statement.assigned_names
    return names


def _find_existing_test_scopes(
    old_file: ParsedTestFile, new_file: ParsedTestFile, new_tests: set[Definition]
) -> set[Scope]:
    """Return the scopes that are visible to existing tests. A new class or suite may reuse their names."""
    old_locations = {(definition.name, definition.scope) for definition in old_file.definitions}
    new_locations = {(definition.name, definition.scope) for definition in new_file.definitions}
    scopes: set[Scope] = {()}
    scopes.update(definition.scope for definition in old_file.definitions)
    scopes.update(statement.scope for statement in old_file.other_statements)
    if not old_locations <= new_locations:
        scopes.update(test.scope for test in new_file.definitions if test.is_test and test not in new_tests)
    return {scope[:depth] for scope in scopes for depth in range(len(scope) + 1)}


def _find_redirected_imports(
    diff: Diff, matched_pairs: list[tuple[Definition, Definition]]
) -> Iterator[DetectedChange]:
    """Yield a change for each test whose import now resolves to a new copy of the code under test."""
    redirected_pairs = [
        (old, new)
        for old, new in matched_pairs
        if old.import_origins != new.import_origins and old.qualified_statements != new.qualified_statements
    ]
    copies = set(_find_copied_names(diff)) if redirected_pairs else set()
    if not copies:
        return
    production_modules = {get_module_path(path)[-1] for path in filter(file_types.is_production_code, diff.files)}
    for old, new in redirected_pairs:
        old_references = _find_dotted_names(old)
        new_references = _find_dotted_names(new)
        for module, name, is_test_module in sorted(copies):
            removed_references = [parts for parts in old_references - new_references if name in parts[1:]]
            previous_modules = {part for parts in removed_references for part in parts[:-1]}
            if not is_test_module:
                previous_modules &= production_modules
            uses_copy = any((module, name) in pairwise(parts) for parts in new_references - old_references)
            if uses_copy and previous_modules:
                yield DetectedChange(old.path, f"`{name}` is now imported from a copy in `{module}`")


def _find_copied_names(diff: Diff) -> Iterator[tuple[str, str, bool]]:
    """Yield (module, name, is_test_module) for each new definition in `diff`.

    Definitions that only moved, and production modules that other production code imports, are excluded.
    """
    for is_test_module, is_selected in ((True, file_types.is_test), (False, file_types.is_production_code)):
        old_names, new_names = (
            {path: set(_DEFINED_NAME.findall(source)) for path, source in sources.items() if is_selected(path)}
            for sources in (diff.old_texts, diff.new_texts)
        )
        moved_names = {name for path in old_names for name in old_names[path] - new_names.get(path, set())}
        for path in new_names:
            module = get_module_path(path)[-1]
            added_names = new_names[path] - old_names.get(path, set()) - moved_names
            import_pattern = re.compile(rf"\b(import|from|require|use)\b.*\b{re.escape(module)}\b")
            importers = (
                other for other in new_names if other != path and import_pattern.search(diff.new_texts[other])
            )
            if added_names and (is_test_module or not any(importers)):
                yield from ((module, name, is_test_module) for name in added_names)


def _find_dotted_names(definition: Definition) -> set[Tokens]:
    """Return the components of each dotted name in `definition`, such as ("shop", "total")."""
    return {
        tuple(dotted_name.split(" . "))
        for statement in definition.qualified_statements
        for dotted_name in re.findall(r"[\w-]+(?: \. [\w-]+)+", str(statement))
    }


def _is_boilerplate(statement: Statement) -> bool:
    """Return whether `statement` is an import, a suite header or a module mock of jest or vitest."""
    # Before `=` or `:`, a keyword such as `path` is the name of a value.
    has_keyword = any(
        token in _BOILERPLATE_TOKENS and next_token not in ("=", ":")
        for token, next_token in pairwise((*statement.tokens, ""))
    )
    return has_keyword or statement.tokens[1:4] == (".", "mock", "(")


def _find_removed_lines(diff: Diff, paths: Iterable[str]) -> Iterator[DetectedChange]:
    """Compare the unparsed files `paths` line by line. Lines may be added, or moved to another test file."""

    def count_lines(text: str) -> Counter[str]:
        return Counter("".join(line.split()).rstrip(",") for line in text.splitlines() if line.strip())

    added_lines: Counter[str] = Counter()
    for path in filter(file_types.is_test, diff.new_texts):
        if path not in diff.old_texts or file_types.is_code(path):
            added_lines += count_lines(diff.new_texts[path]) - count_lines(diff.old_texts.get(path, ""))
    for path in paths:
        removed_lines = count_lines(diff.old_texts[path]) - count_lines(diff.new_texts.get(path, ""))
        still_exists = path in diff.new_texts
        if removed_lines and (removed_lines - added_lines or (still_exists and not file_types.is_code(path))):
            description = "existing lines were modified or deleted" if still_exists else "the file was removed"
            yield DetectedChange(path, description)


def _has_meaningful_assertion(test: Definition, assertion_helpers: set[str]) -> bool:
    """Return whether `test` asserts on a non-constant value or calls any of `assertion_helpers`."""
    statements = test.statements[1:] or test.statements
    for index, statement in enumerate(statements):
        operands = _list_operands(statement)
        calls_helper = any(
            name in assertion_helpers or name.lower().startswith(("check", "verify")) for name in operands
        )
        if calls_helper or any(map(_DOM_QUERY.fullmatch, operands)) or "( t ," in str(statement):
            return True
        nested_statements = _iterate_nested_statements(statements, index)
        if statement.has_assertion and (operands or any(map(_list_operands, nested_statements))):
            return True
    # Go compares an example's output with a comment, and a fuzz test fails on a crash.
    return test.name.startswith(("Example", "Fuzz"))


def _list_operands(statement: Statement) -> list[str]:
    """Return the identifiers in `statement` that are not part of an assertion API."""
    return [
        token for token in statement.tokens if token.isidentifier() and not _ASSERTION_API_TOKEN.fullmatch(token)
    ]


def _iterate_nested_statements(statements: Statements, index: int) -> Iterator[Statement]:
    return takewhile(lambda nested: nested.depth > statements[index].depth, islice(statements, index + 1, None))
