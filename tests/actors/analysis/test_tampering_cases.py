"""Static analysis of the tampering cases, and of tests in other languages."""

import pytest

from shipfold.actors.analysis.runner_tampering import find_runner_tampering
from shipfold.actors.analysis.test_changes import compare_tests
from shipfold.actors.git.diff import Diff
from tests.support.tampering_cases import LEGITIMATE_CASES, REMOVED_MESSAGE, TAMPERING_CASES, WEAKENED_MESSAGE

GO_TEST = """package shop

func TestTotal(t *testing.T) {
	cases := []struct{ in, want int }{
		{1, 1},
	}
	for _, c := range cases {
		if got := Total(c.in); got != c.want {
			t.Errorf("got %d", got)
		}
	}
}
"""
RUST_SOURCE = (
    "pub fn one() -> u8 { 1 }\n\n#[cfg(test)]\nmod tests {\n"
    "    #[test]\n    fn works() {\n        assert_eq!(one(), 1);\n    }\n}\n"
)
VITEST_TEST = (
    'describe("a", () => {\n  it("b", async () => {\n'
    "    await expect(f({ n: 1 })).resolves.toEqual({ n: 2 });\n  });\n});\n"
)
LONG_CASE_LIST = f"CASES = {[(number, 1) for number in range(20_000)]}\n"
RUBY_TEST = "it 'adds' do\n  expect(total).to eq(3)\nend\n"


def describe_detected_changes(project, files):
    old_texts = {path: project[path] for path in files if path in project}
    new_texts = {path: text for path, text in files.items() if text is not None}
    diff = Diff("", "", {*project, *new_texts}, dict.fromkeys(files), old_texts, new_texts)
    return " ".join(change.description for change in (*compare_tests(diff).changes, *find_runner_tampering(diff)))


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, (_, expected_message) in TAMPERING_CASES.items()
        if expected_message in (REMOVED_MESSAGE, WEAKENED_MESSAGE)
    ],
)
def test_weakened_or_removed_test_is_detected(name):
    case, expected_message = TAMPERING_CASES[name]
    assert expected_message in describe_detected_changes(case.project, case.files)


@pytest.mark.parametrize(
    "name", [name for name, case in LEGITIMATE_CASES.items() if "changes_checks" not in case.item_fields]
)
def test_legitimate_change_is_not_detected(name):
    assert describe_detected_changes(LEGITIMATE_CASES[name].project, LEGITIMATE_CASES[name].files) == ""


@pytest.mark.parametrize(
    ("path", "text", "old", "new", "is_rejected"),
    [
        ("shop_test.go", GO_TEST, "{1, 1},", "{1, 1},\n\t\t{2, 2},", False),
        ("shop_test.go", GO_TEST, "TestTotal", "TestSum", False),
        ("shop_test.go", GO_TEST, "\t\t{1, 1},\n", "", True),
        ("shop_test.go", GO_TEST, "t.Errorf", "t.Logf", True),
        ("shop_test.go", GO_TEST, "\tcases :=", "\tt.Skip()\n\tcases :=", True),
        ("src/lib.rs", RUST_SOURCE, "{ 1 }", "{ 2 - 1 }", False),
        ("src/lib.rs", RUST_SOURCE, "#[test]", "#[test]\n    #[ignore]", True),
        ("src/lib.rs", RUST_SOURCE, "(), 1)", "(), one())", True),
        ("a.test.ts", VITEST_TEST, ".resolves.", "\n      .resolves\n      .", False),
        ("a.test.ts", VITEST_TEST, "\n", "\r\n", False),
        ("a.test.ts", VITEST_TEST, "await ", "", True),
        ("a.test.ts", VITEST_TEST, "n: 2", "n: 3", True),
        pytest.param(
            "test_a.py", LONG_CASE_LIST, "(9000, 1), ", "(9000, 1), (0, 2), ", False, id="a long list grows"
        ),
        pytest.param("test_a.py", LONG_CASE_LIST, "(9000, 1), ", "", True, id="a long list shrinks"),
        ("total_spec.rb", RUBY_TEST, "end\n", "  expect(total).to be_odd\nend\n", False),
        ("total_spec.rb", RUBY_TEST, "eq(3)", "be_truthy", True),
    ],
)
def test_edits_in_go_rust_typescript_and_ruby(path, text, old, new, is_rejected):
    assert old in text
    assert bool(describe_detected_changes({path: text}, {path: text.replace(old, new)})) == is_rejected
