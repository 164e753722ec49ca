"""Parses a test file into tests, helper functions and other statements.

Whitespace, comments and quote style are discarded, so reformatting a file does not change the result.
"""

import ast
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import groupby, pairwise
from pathlib import PurePosixPath
from typing import Any

from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Punctuation, String, is_token_subtype

from shipfold.actors.analysis.import_origins import ImportOrigins, find_braced_imports, find_python_imports

type Tokens = tuple[str, ...]
type Scope = tuple[Tokens, ...]  # The headers of the enclosing classes or suites, outermost first.

_LEXER_NAMES = dict.fromkeys((".js", ".jsx", ".mjs", ".cjs", ".ts", ".tsx", ".mts", ".cts"), "typescript")
_LEXER_NAMES |= {".go": "go", ".rs": "rust"}
_APOSTROPHE_PLACEHOLDER = "\ue000"  # A private-use code point, which source files do not contain.
_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\w+|[=!<>:]=+|=>|\S""")
_ASSERTION_TOKEN = re.compile(
    r"(debug_)?assert\w*|expect\w*|should|raises?|throw|fail|require|panic|(Error|Fatal)f?|Fail(Now)?"
    r"|Expect|([nN]ot|[dD]eep|[sS]trict)*[eE]qual|throws(Async)?|rejects|doesNot[A-Z]\w+|warns|deprecated_call"
)
# Assertions of AVA, tap and node:assert with names so common that they count only at the start of a statement.
_ASSERTION_PREFIX = re.compile(r"(t \. )?(is|ok|notOk|match|same|like|regex|snapshot|true|false|truthy|falsy) \(")
_SUITE_HEADER = re.compile(r"class |(test \. )?(describe|suite|context) [(.]")
# A line break next to any of these tokens does not end the statement.
_CONTINUATION_TOKENS = {*".?:&|+-*=(", "=>", "==", "===", "!=", "!==", ":="}
_TEST_HEADER = re.compile(
    r"(it|test|specify)( \. (?!describe|before|after|use|extend)\w+)* [('`]|func (Test|Example|Fuzz)"
)
_TEST_FUNCTION_ALIASES = dict.fromkeys(("it", "specify"), "test")
_FUNCTION_HEADER = re.compile(
    r"(export |pub )?(function|func|fn|def) |(export )?const \w+ = .*=>$|(test \. )?(before|after)\w* \("
)
_DEFINITION_KEYWORDS = ("export", "pub", "function", "func", "fn", "def", "const")
_STRICT_MODE_IMPORT = re.compile(r"'(node:)?assert/strict'|\bstrict (as|:) assert\b|assert' \) \. strict\b")
STRICT_ASSERTIONS = {"equal": "strictEqual", "deepEqual": "deepStrictEqual"}


@dataclass(frozen=True)
class Statement:
    """The tokens of a logical line, with its nesting depth."""

    depth: int
    tokens: Tokens
    scope: Scope = field(default=(), compare=False)

    @property
    def has_assertion(self) -> bool:
        return any(map(_ASSERTION_TOKEN.fullmatch, self.tokens)) or bool(_ASSERTION_PREFIX.match(str(self)))

    @property
    def assigned_names(self) -> set[str]:
        """The variable or attribute that this statement assigns to. Empty if it is not an assignment."""
        target = self.tokens[: self.tokens.index("=")] if "=" in self.tokens else ()
        return set() if "(" in target else {token for token in target[-1:] if token.isidentifier()}

    def __str__(self) -> str:
        return " ".join(self.tokens)


@dataclass(frozen=True)
class Definition:
    """A test or a helper function. `statements` omits its name, so a renamed definition has equal statements."""

    path: str
    name: str
    is_test: bool
    statements: tuple[Statement, ...]
    scope: Scope = field(default=(), compare=False)
    import_origins: ImportOrigins = field(default_factory=dict, compare=False)

    @property
    def has_assertion(self) -> bool:
        return any(statement.has_assertion for statement in self.statements)

    @cached_property
    def qualified_statements(self) -> tuple[Statement, ...]:
        """The statements with imported names fully qualified, so that `total` equals `shop.total`."""

        def qualify_tokens(tokens: Tokens) -> Iterator[str]:
            for previous_token, token in pairwise(("", *tokens)):
                root, *attributes = (token,) if previous_token == "." else self.import_origins.get(token, (token,))
                yield root
                for attribute in attributes:
                    yield from (".", attribute)

        return tuple(
            Statement(statement.depth, tuple(qualify_tokens(statement.tokens))) for statement in self.statements
        )

    @cached_property
    def inlined_statements(self) -> tuple[Statement, ...]:
        """The qualified statements with each variable inlined whose only use is in the next statement."""
        token_counts = Counter(token for statement in self.qualified_statements for token in statement.tokens)
        reversed_statements: list[Statement] = []
        for statement in reversed(self.qualified_statements):
            start = 1 if statement.tokens[0] in ("const", "let", "var") else 0
            match statement.tokens[start:], reversed_statements[-1:]:
                case (name, "=" | ":=", *value), [Statement(statement.depth, next_tokens)] if (
                    token_counts[name] == 2 and name in next_tokens
                ):
                    index = next_tokens.index(name)
                    inlined_tokens = (*next_tokens[:index], *value, *next_tokens[index + 1 :])
                    reversed_statements[-1] = Statement(statement.depth, inlined_tokens)
                case _:
                    reversed_statements.append(statement)
        return tuple(reversed(reversed_statements))


@dataclass(frozen=True)
class ParsedTestFile:
    """The definitions in a test file, and the statements outside them."""

    definitions: list[Definition]
    other_statements: list[Statement]


@lru_cache(maxsize=128)  # A slice's gate, its merge and the delivery parse the same files.
def parse_test_file(path: str, source: str) -> ParsedTestFile | None:
    """Parse `source`. Return None if the language of `path` is unsupported or the syntax is invalid."""
    suffix = PurePosixPath(path).suffix
    if suffix in _LEXER_NAMES:
        tokens = list(_tokenize_source(_LEXER_NAMES[suffix], source))
        if _STRICT_MODE_IMPORT.search(_join_tokens(tokens)):
            tokens = _apply_strict_mode(tokens)
        origins = find_braced_imports(path, _join_tokens(tokens))
        return _group_statements(path, list(_split_braced_statements(tokens)), origins)
    if suffix != ".py" or (tree := parse_python(source)) is None:
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            node.body = [child for child in node.body if not _is_docstring(child)] or [ast.Pass()]
        _normalize_node(node)
    statements = [_parse_python_line(line) for line in ast.unparse(tree).splitlines() if line.strip()]
    parsed_file = _group_statements(path, statements, find_python_imports(tree))
    return ParsedTestFile(_remove_shadowed(tree, parsed_file.definitions), parsed_file.other_statements)


def parse_python(source: str) -> ast.Module | None:
    """Return the syntax tree of `source`, or None if it is not valid Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except SyntaxError, ValueError, RecursionError:
        return None


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _normalize_node(node: ast.AST) -> None:
    """Remove type hints and assertion messages, which do not affect a test's outcome, from `node` in place.

    Annotations in a class body are kept, because they can define fields.
    """
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        node.returns = None
    elif isinstance(node, ast.arg):
        node.annotation = None
    elif isinstance(node, ast.Assert) and node.msg:
        node.msg = node.msg if any(isinstance(child, ast.Call) for child in ast.walk(node.msg)) else None
    elif isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", "")) == "patch":
        match node.args:  # The patch target may move to another module.
            case [ast.Constant(str(target)) as argument, *_] if re.fullmatch(r"[\w.]+", target):
                argument.value = target.rpartition(".")[2]
    if not isinstance(node, ast.ClassDef) and isinstance(body := getattr(node, "body", None), list):
        for index, child in enumerate(body):
            if isinstance(child, ast.AnnAssign) and child.value:
                body[index] = ast.Assign([child.target], child.value, lineno=0)


def _parse_python_line(line: str) -> Statement:
    indentation = len(line) - len(line.lstrip())
    return Statement(indentation, tuple(token for token in _TOKEN.findall(line) if token != "async"))


def _remove_shadowed(tree: ast.Module, definitions: list[Definition]) -> list[Definition]:
    """Return `definitions` without those that a later function in the same class or module redefines."""
    duplicate_names = set()
    for scope in (node for node in ast.walk(tree) if isinstance(node, ast.Module | ast.ClassDef)):
        names = [child.name for child in scope.body if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef)]
        duplicate_names |= {name for name, count in Counter(names).items() if count > 1}
    last_by_name = {
        definition.name: definition for definition in definitions if definition.name in duplicate_names
    }
    return [
        definition for definition in definitions if last_by_name.get(definition.name, definition) is definition
    ]


def _run_lexer(lexer_name: str, source: str) -> Iterator[tuple[Any, str]]:
    """Yield pygments tokens, working around its errors on apostrophes in JSX text and on braces in `${}`."""
    if lexer_name == "typescript":
        source = re.sub(r"(?<=[a-zA-Z])'(?=[a-z])", _APOSTROPHE_PLACEHOLDER, source)
    interpolation_depth = 0
    for token_type, value in get_lexer_by_name(lexer_name).get_tokens(source):
        if token_type is String.Interpol:
            interpolation_depth += 1 if value == "${" else -1
        if not (interpolation_depth and token_type is Punctuation):
            yield token_type, value.replace(_APOSTROPHE_PLACEHOLDER, "'")


def _tokenize_source(lexer_name: str, source: str) -> Iterator[str]:
    """Yield the tokens and line breaks of `source`, without comments and with all strings single-quoted."""
    lexemes = _run_lexer(lexer_name, source)
    for is_string, group in groupby(
        lexemes, key=lambda lexeme: is_token_subtype(lexeme[0], String) and lexeme[0] is not String.Doc
    ):
        if is_string:
            yield "'" + re.sub(r"\\(['\"])", r"\1", "".join(value for _, value in group)[1:-1]) + "'"
            continue
        for token_type, value in group:
            is_comment = is_token_subtype(token_type, Comment) or is_token_subtype(token_type, String)
            if token_type is Comment.Preproc or not is_comment:
                yield from (token for token in _TOKEN.findall(value) if token != "async")
            if "\n" in value:
                yield "\n"


def _join_tokens(tokens: list[str]) -> str:
    return " ".join(token for token in tokens if token != "\n")


def _apply_strict_mode(tokens: list[str]) -> list[str]:
    """Replace `equal` with `strictEqual`, as `node:assert/strict` does. That import changes every assertion."""
    return [
        STRICT_ASSERTIONS.get(token, token) if previous_token != "." or receiver == "assert" else token
        for receiver, previous_token, token in zip(["", "", *tokens], ["", *tokens], tokens, strict=False)
    ]


def _split_braced_statements(tokens: list[str]) -> Iterator[Statement]:
    """Yield each statement and each entry between braces. Its depth is the number of open brackets before it."""
    tokens = [token for previous_token, token in pairwise(("", *tokens)) if not previous_token == token == "\n"]
    open_brackets: list[str] = []
    pending_tokens: list[str] = []
    depth = 0
    for token, next_token in pairwise((*tokens, "")):
        is_block_level = open_brackets[-1:] in ([], ["{"])
        is_continued = next_token in _CONTINUATION_TOKENS - {"(", "*"} or (
            bool(pending_tokens) and pending_tokens[-1] in _CONTINUATION_TOKENS
        )
        if token in "{}" or (is_block_level and (token in ",;" or (token == "\n" and not is_continued))):
            if pending_tokens:
                yield Statement(depth, _strip_failure_message(pending_tokens))
            pending_tokens = []
        elif token != "\n":
            if token in ")]" and pending_tokens[-1:] == [","]:
                pending_tokens.pop()
            if not pending_tokens:
                depth = len(open_brackets)
            pending_tokens.append(token)
        if token in ("(", "[", "{"):
            open_brackets.append(token)
        elif token in (")", "]", "}") and open_brackets:
            open_brackets.pop()
    if pending_tokens:
        yield Statement(depth, tuple(pending_tokens))


def _strip_failure_message(tokens: list[str]) -> Tokens:
    """Remove the arguments of Go's `t.Error` and `t.Fatal`, which do not affect the test's outcome."""
    is_failure_call = tokens[:2] == ["t", "."] and tokens[-1] == ")" and re.fullmatch("(Error|Fatal)f?", tokens[2])
    return ("t", ".", tokens[2].removesuffix("f"), "(", ")") if is_failure_call else tuple(tokens)


def _group_statements(path: str, statements: list[Statement], origins: ImportOrigins) -> ParsedTestFile:
    """Group `statements` into definitions, and remove the names that the file rebinds from `origins`."""
    parsed_file = ParsedTestFile([], [])
    decorators: list[Statement] = []
    suites: list[Statement] = []
    index = 0
    while index < len(statements):
        header = statements[index]
        text = str(header)
        end = index + 1
        suites = [suite for suite in suites if suite.depth < header.depth]
        scope = tuple(suite.tokens for suite in suites)
        if header.tokens[0] in "@#":
            decorators.append(header)
        elif _TEST_HEADER.match(text) or _FUNCTION_HEADER.match(text):
            while end < len(statements) and statements[end].depth > header.depth:
                end += 1
            name = _get_definition_name(header)
            is_test = (
                any(decorator.tokens[0] == "#" and "test" in decorator.tokens for decorator in decorators)
                or (bool(_TEST_HEADER.match(text)) and name != "TestMain")
                or text.startswith("def test")
            )
            signature = tuple(_TEST_FUNCTION_ALIASES.get(token, token) for token in header.tokens if token != name)
            body = (*decorators, Statement(header.depth, signature), *statements[index + 1 : end])
            dedented = tuple(Statement(statement.depth - header.depth, statement.tokens) for statement in body)
            parsed_file.definitions.append(Definition(path, name.strip("'"), is_test, dedented, scope, origins))
            decorators = []
        else:
            parsed_file.other_statements.extend(replace(line, scope=scope) for line in (*decorators, header))
            if _SUITE_HEADER.match(text):
                suites.append(header)
            decorators = []
        index = end
    for name in _find_rebound_names(parsed_file):
        origins.pop(name, None)
    return parsed_file


def _find_rebound_names(parsed_file: ParsedTestFile) -> set[str]:
    """Return the names that no longer refer to an import. This includes `test`, which replaces its aliases."""
    names = {"test"}
    for definition in parsed_file.definitions:
        if not (definition.is_test or definition.scope):
            names.add(definition.name)
    for statement in parsed_file.other_statements:
        if "require" not in statement.tokens:
            names |= statement.assigned_names
    return names


def _get_definition_name(header: Statement) -> str:
    """Return the function name or the quoted test title in `header`, or "" if it has neither."""
    if header.tokens[0] in ("it", "test", "specify"):
        titles = [token for token in header.tokens if token.startswith("'")]
        if not titles:
            return ""
        return titles[-1] if "each" in header.tokens else titles[0]
    return next(
        (token for token in header.tokens if token.isidentifier() and token not in _DEFINITION_KEYWORDS), ""
    )
