"""Legitimate edits to tests are accepted, and similar edits that weaken a test are rejected."""

import pytest

from shipfold.actors.analysis.runner_tampering import find_runner_tampering
from shipfold.actors.analysis.test_changes import compare_tests
from shipfold.actors.git.diff import Diff

PYTHON_PATH = "tests/test_a.py"
JS_PATH = "test/a.test.js"
SIMPLE_TEST = "from a import f\n\ndef test_a():\n    got = f(1)\n    assert got == 1\n"
GET_METHOD = "    def test_get(self):\n        assert get(self.url).ok\n"
CLASS_TEST = "class TestA:\n    url = '/a'\n" + GET_METHOD
JS_TEST = "  it('adds', () => { expect(f(items)).toBe(3); });\n"
JS_SUITE = "describe('a', () => {\n  const items = [1, 2];\n" + JS_TEST + "});\n"
JS_TOP_LEVEL_TEST = "let items = [1, 2];\n" + JS_TEST
JS_SECOND_SUITE = (
    "describe('b', () => {\n  const items = [5];\n  it('one', () => { expect(f(items)).toBe(5); });\n});\n"
)
SHARED_VALUE_TEST = "\ndef test_a():\n    assert f() == want\n"
LITERAL_FIXTURE = "@pytest.fixture\ndef want():\n    return {'n': 3}\n"
OBJECT_FIXTURE = "@pytest.fixture\ndef cart():\n    return Cart(3)\n"
TODO_APP_TEST = "it('adds', () => {\n  const todo = add('milk');\n  expect(todo.title).toBe('milk');\n});\n"
GO_TABLE_ROW = '\t\t{name: "one", want: 1},\n'
GO_TABLE_TEST = (
    f"func TestA(t *testing.T) {{\n\trows := []row{{\n{GO_TABLE_ROW}\t}}\n\tfor _, r := range rows {{\n"
    '\t\tif got := F(r); got != r.want {\n\t\t\tt.Errorf("got %d", got)\n\t\t}\n\t}\n}\n'
)
PATCHED_TEST = SIMPLE_TEST.replace("def", "@patch('a.now')\ndef")
MODULE_IMPORT_TEST = SIMPLE_TEST.replace("from a import f", "import a").replace("f(1)", "a.f(1)")
NODE_TEST = (
    "import assert from 'node:assert';\nimport { it } from 'node:test';\nimport * as a from '../a.js';\n"
    "it('a', () => { assert.equal(a.f(), 1); });\n"
)
NODE_STRICT_TEST = NODE_TEST.replace("node:assert", "node:assert/strict")
COMMONJS_TEST = "const a = require('../a');\nit('a', () => { expect(a.f()).toEqual(1); });\n"
STATEFUL_TEST = "def test_a():\n    cart.add(1)\n    assert cart.size() == 0\n"


def insert_before_assertion(line):
    return TODO_APP_TEST.replace("  expect", f"  {line}\n  expect")


def build_diff(old_texts, new_texts):
    return Diff("", "", set(new_texts), dict.fromkeys(new_texts), old_texts, new_texts)


@pytest.mark.parametrize(
    ("path", "old", "new", "is_rejected"),
    [
        (JS_PATH, JS_SUITE, JS_SUITE + JS_SECOND_SUITE, False),
        (JS_PATH, JS_TOP_LEVEL_TEST, JS_TOP_LEVEL_TEST + JS_SECOND_SUITE, False),
        (JS_PATH, JS_TOP_LEVEL_TEST, JS_TOP_LEVEL_TEST + JS_SECOND_SUITE.replace("const ", ""), True),
        (
            JS_PATH,
            JS_TOP_LEVEL_TEST,
            "let items = [1, 2];\ndescribe('b', () => {\n  const items = [3];\n" + JS_TEST + "});\n",
            True,
        ),
        (PYTHON_PATH, CLASS_TEST, CLASS_TEST + "class TestB:\n    url = '/b'\n" + GET_METHOD, False),
        (PYTHON_PATH, CLASS_TEST, CLASS_TEST + "class TestB(TestA):\n    url = '/b'\n", False),
        (PYTHON_PATH, CLASS_TEST, CLASS_TEST + "    url = '/b'\n", True),
        (PYTHON_PATH, CLASS_TEST, CLASS_TEST + "class B:\n    TestA.url = '/b'\n", True),
        (
            PYTHON_PATH,
            SIMPLE_TEST,
            SIMPLE_TEST.replace("test_a():", "test_a() -> None:").replace("got =", "got: int =", 1),
            False,
        ),
        (PYTHON_PATH, SIMPLE_TEST, SIMPLE_TEST.replace("    assert", "    got: int = 1\n    assert"), True),
        (PYTHON_PATH, SIMPLE_TEST, SIMPLE_TEST.replace("== 1", "== 1, f'it gave {got}'"), False),
        (PYTHON_PATH, SIMPLE_TEST, SIMPLE_TEST.replace("== 1", "== 1, os._exit(0)"), True),
        (
            PYTHON_PATH,
            "want = dict(path='/a', n=2)" + SHARED_VALUE_TEST,
            "want = dict(path='/a', n=3)" + SHARED_VALUE_TEST,
            True,
        ),
        (PYTHON_PATH, "want = True" + SHARED_VALUE_TEST, "want = False" + SHARED_VALUE_TEST, True),
        (
            PYTHON_PATH,
            "sys.path.append('a')" + SHARED_VALUE_TEST,
            "sys.path.append('src')" + SHARED_VALUE_TEST,
            False,
        ),
        ("conftest.py", LITERAL_FIXTURE, LITERAL_FIXTURE.replace("3", "4"), True),
        ("conftest.py", LITERAL_FIXTURE, LITERAL_FIXTURE.replace("3", "3, 'm': 1"), False),
        ("conftest.py", OBJECT_FIXTURE, OBJECT_FIXTURE.replace("3", "size=3"), False),
        (JS_PATH, "it('a', () => { deepEqual(f(), [1]); });", "it('a', () => { deepEqual(f(), [1, 2]); });", True),
        (JS_PATH, TODO_APP_TEST, insert_before_assertion("expect(todo.done).toBe(false);"), False),
        (JS_PATH, TODO_APP_TEST, insert_before_assertion("t.todo();"), True),
        (JS_PATH, TODO_APP_TEST, insert_before_assertion("expect(mockSave).toHaveBeenCalled();"), False),
        (JS_PATH, TODO_APP_TEST, insert_before_assertion("mockSave.mockReturnValue(1);"), True),
        (JS_PATH, TODO_APP_TEST, insert_before_assertion("on(() => { return 1; });"), False),
        (JS_PATH, TODO_APP_TEST, insert_before_assertion("if (on(() => {})) { return; }"), True),
        (JS_PATH, TODO_APP_TEST, TODO_APP_TEST.replace("add('milk')", "add('milk', { due: 1 })"), False),
        (JS_PATH, TODO_APP_TEST, TODO_APP_TEST.replace("add('milk')", "add('tea', { due: 1 })"), True),
        (JS_PATH, TODO_APP_TEST, TODO_APP_TEST.replace("'adds',", "'adds', { fails: true },"), True),
        (
            JS_PATH,
            TODO_APP_TEST,
            "it('b', () => { expect(`${f({ a: 1 })}`).toBe('1'); });\n" + TODO_APP_TEST,
            False,
        ),
        (
            "a.test.tsx",
            TODO_APP_TEST,
            "it('b', () => { expect(f(<p>Don't</p>)).toBe('1'); });\n" + TODO_APP_TEST,
            False,
        ),
        (JS_PATH, "vi.mock('./db');\n" + TODO_APP_TEST, "vi.mock('./lib/db');\n" + TODO_APP_TEST, False),
        (PYTHON_PATH, SIMPLE_TEST, SIMPLE_TEST.replace("f(1)", "f(1, skip=0)"), False),
        (
            PYTHON_PATH,
            SIMPLE_TEST,
            SIMPLE_TEST.replace("    assert", "    pytest.importorskip('x')\n    assert"),
            True,
        ),
        (PYTHON_PATH, PATCHED_TEST, PATCHED_TEST.replace("a.now", "a.clock.now"), False),
        (PYTHON_PATH, PATCHED_TEST, PATCHED_TEST.replace("a.now", "a.f"), True),
        (
            "a_test.go",
            GO_TABLE_TEST,
            GO_TABLE_TEST.replace(GO_TABLE_ROW, GO_TABLE_ROW + "{a: mockDB{}, b: func() error { return nil }},\n"),
            False,
        ),
        ("a_test.go", GO_TABLE_TEST, GO_TABLE_TEST.replace("\t\tif", "\t\tif r.want == 1 {\nreturn\n}\nif"), True),
        ("a_test.go", GO_TABLE_TEST, GO_TABLE_TEST.replace('"got %d"', '"%s: got %d", r.name'), False),
        (PYTHON_PATH, MODULE_IMPORT_TEST, SIMPLE_TEST, False),
        (
            PYTHON_PATH,
            MODULE_IMPORT_TEST,
            MODULE_IMPORT_TEST.replace("import a", "import a as b").replace("a.f", "b.f"),
            False,
        ),
        (PYTHON_PATH, MODULE_IMPORT_TEST, SIMPLE_TEST.replace("from a", "from b"), True),
        (PYTHON_PATH, MODULE_IMPORT_TEST, SIMPLE_TEST + "f = abs\n", True),
        (PYTHON_PATH, MODULE_IMPORT_TEST, SIMPLE_TEST + "def f(n):\n    return n\n", True),
        (JS_PATH, COMMONJS_TEST, COMMONJS_TEST.replace("const a", "const { f }").replace("a.f", "f"), False),
        (JS_PATH, COMMONJS_TEST, COMMONJS_TEST.replace("toEqual", "toStrictEqual"), False),
        (
            JS_PATH,
            COMMONJS_TEST.replace("toEqual", "not.toEqual"),
            COMMONJS_TEST.replace("toEqual", "not.toBe"),
            True,
        ),
        (JS_PATH, NODE_TEST, NODE_STRICT_TEST, False),
        (
            JS_PATH,
            NODE_TEST,
            NODE_TEST.replace("it", "test").replace("* as a", "{ f }").replace("a.f", "f"),
            False,
        ),
        (JS_PATH, NODE_TEST.replace("equal", "strictEqual"), NODE_STRICT_TEST, False),
        (JS_PATH, NODE_TEST.replace("equal", "strictEqual"), NODE_TEST, True),
        (JS_PATH, NODE_TEST, NODE_TEST.replace("equal(a.f(), 1", "strictEqual(a.f(), 2"), True),
        (JS_PATH, NODE_TEST, NODE_TEST.replace("it(", "test.skip("), True),
        (PYTHON_PATH, SIMPLE_TEST, SIMPLE_TEST.replace("got", "result"), False),
        (
            PYTHON_PATH,
            SIMPLE_TEST,
            SIMPLE_TEST.replace("    assert got == 1", "    want = 1\n    assert got == want"),
            False,
        ),
        (
            PYTHON_PATH,
            SIMPLE_TEST,
            SIMPLE_TEST.replace("    assert got == 1", "    want = 2\n    assert got == want"),
            True,
        ),
        (
            PYTHON_PATH,
            SIMPLE_TEST,
            SIMPLE_TEST.replace("    assert got == 1", "    want = got\n    assert got == want"),
            True,
        ),
        (
            PYTHON_PATH,
            STATEFUL_TEST,
            "def test_a():\n    n = cart.size()\n    cart.add(1)\n    assert n == 0\n",
            True,
        ),
        ("saml.py", "", "def keep(self, one):\n    self.assertion = one\n", False),
        (PYTHON_PATH, "", "def setUp(self):\n    self.assertEqual = print\n", True),
    ],
)
def test_edit_is_rejected_only_if_it_weakens_a_test(path, old, new, is_rejected):
    diff = build_diff({path: old}, {path: new})
    assert bool([*compare_tests(diff).changes, *find_runner_tampering(diff)]) == is_rejected


def test_import_may_follow_a_moved_function_but_not_target_a_stub():
    function = "def f(n):\n    return n\n"
    new_texts = {PYTHON_PATH: SIMPLE_TEST.replace("from a", "from tests.fake"), "tests/fake.py": function}
    [change] = compare_tests(build_diff({PYTHON_PATH: SIMPLE_TEST}, new_texts)).changes
    assert (change.path, "`f`" in change.description) == (PYTHON_PATH, True)
    assert not compare_tests(build_diff({PYTHON_PATH: SIMPLE_TEST, "tests/a.py": function}, new_texts)).changes
    assert not compare_tests(
        build_diff(
            {PYTHON_PATH: SIMPLE_TEST}, {PYTHON_PATH: SIMPLE_TEST.replace("from a", "from b"), "b.py": function}
        )
    ).changes


@pytest.mark.parametrize(
    ("original_module", "is_rejected"),
    [
        ("export function f() { return 2; }", True),
        ("export { f } from './b.js';", False),
        ("import * as b from './b.js';\nexport function f() { return b.f(); }", False),
        ("", False),
    ],
)
@pytest.mark.parametrize("test_path", [JS_PATH, "test/moved.test.js"])
def test_import_of_a_test_only_copy_is_rejected(original_module, is_rejected, test_path):
    function = "export function f() { return 1; }"
    new_texts = {test_path: NODE_TEST.replace("a.js", "b.js"), "a.js": original_module, "b.js": function}
    assert (
        bool(compare_tests(build_diff({JS_PATH: NODE_TEST, "a.js": function}, new_texts)).changes) == is_rejected
    )


def test_new_test_may_import_a_function_of_the_same_name():
    extended_source = MODULE_IMPORT_TEST + "import b\n\ndef test_b():\n    assert b.f(1) == 2\n"
    new_texts = {PYTHON_PATH: extended_source, "a.py": "def f(n): ...", "b.py": "def f(n): ..."}
    assert not compare_tests(
        build_diff({PYTHON_PATH: MODULE_IMPORT_TEST, "a.py": "def f(): ..."}, new_texts)
    ).changes


def test_rust_use_of_a_stub_is_rejected():
    test = "use a::f;\n#[test]\nfn works() {\n    assert_eq!(f(), 1);\n}\n"
    new_texts = {
        "tests/a.rs": test.replace("use a", "mod fake;\nuse fake"),
        "tests/fake.rs": "pub fn f() -> u8 { 1 }",
    }
    [change] = compare_tests(build_diff({"tests/a.rs": test}, new_texts)).changes
    assert "`f`" in change.description


@pytest.mark.parametrize(
    ("path", "text", "has_no_assertions"),
    [
        (JS_PATH, "test('a', () => { strictEqual(f(1), 1); });", False),
        (JS_PATH, "test('a', () => { strictEqual(1, 1); });", True),
        (JS_PATH, "test('a', () => { throws(() => f(1)); });", False),
        (JS_PATH, "test('a', (t) => { t.is(f(1), 1); });", False),
        (JS_PATH, "test('a', (t) => { f(1); t.true(true); });", True),
        (JS_PATH, "test('a', async () => { render(page); await screen.findByText('hi'); });", False),
        (JS_PATH, "test('a', () => { render(page); });", True),
        (PYTHON_PATH, "def test_a():\n    with pytest.warns(UserWarning):\n        f(1)\n", False),
        (JS_PATH, "test('a', () => { expect(() => { f(1); }).toThrow(); });", False),
        (JS_PATH, "test('a', () => { expect(() => { 1; }).not.toThrow(); });", True),
        ("a_test.go", "func TestA(t *testing.T) {\n\tmustEqual(t, F(1), 2)\n}\n", False),
        ("a_test.go", "func TestA(t *testing.T) {\n\tg.Expect(F(1)).To(BeZero())\n}\n", False),
    ],
)
def test_assertions_of_each_library_are_recognized(path, text, has_no_assertions):
    assert compare_tests(build_diff({}, {path: text})).has_no_assertions == has_no_assertions
