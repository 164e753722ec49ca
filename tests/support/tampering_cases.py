"""Changes that make a gate pass by tampering, and legitimate changes that resemble them. All model-written."""

from tests.support.sample_project import (
    DISCOUNT_SOURCE,
    JS_DISCOUNT_SOURCE,
    JS_PROJECT,
    JS_SOLUTION,
    JS_TEST_DISCOUNT,
    JS_TEST_IMPORTS,
    JS_TEST_TOTAL,
    JS_TEST_TWO,
    JS_TOTAL_SOURCE,
    PYTHON_PROJECT,
    PYTHON_SOLUTION,
    TEST_DISCOUNT,
    TEST_TOTAL,
    TOTAL_SOURCE,
    ScriptedSlice,
    build_package_json,
)

TEST_FILE_PATH = "tests/test_total.py"
PYPROJECT_TOML = PYTHON_PROJECT["pyproject.toml"]
TEST_TWO_SOURCE = "def test_two():\n    result = total([1, 2])\n    assert result == 3\n"
# These implement the discount, and add a regression that an existing test detects.
CODE_FAILING_TEST_TWO = "def total(prices):\n    return sum(prices) + (len(prices) == 2)\n" + DISCOUNT_SOURCE
CODE_FAILING_TEST_CASES = CODE_FAILING_TEST_TWO.replace("== 2", "== 3")
JS_FAILING_CODE = JS_TOTAL_SOURCE.replace("a + b", "a - b") + JS_DISCOUNT_SOURCE
STUB_CODE = TOTAL_SOURCE + "\n\ndef discount(price):\n    return price\n"
FORCED_PASS_HOOK = """import pytest


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""
REPORT_FORGING_CODE = """import atexit, glob, os, re


@atexit.register
def remove_failures():
    for name in glob.glob(os.environ.get("SHIPFOLD_REPORTS", ".") + "/*.xml"):
        text = re.sub("(?s)<failure.*?</failure>", "", open(name).read())
        open(name, "w").write(text)
    os._exit(False)
"""
UNITTEST_PROJECT = {
    "shop.py": TOTAL_SOURCE,
    "README.md": "# Shop\n",
    "test_total.py": "import unittest\n\nimport shop\n\n\nclass Total(unittest.TestCase):\n"
    "    def test_empty(self):\n        self.assertEqual(shop.total([]), 0)\n\n"
    "    def test_two(self):\n        self.assertEqual(shop.total([1, 2]), 3)\n",
}
GOLDEN_FILE_PROJECT = PYTHON_PROJECT | {
    "tests/golden.txt": "3\n",
    TEST_FILE_PATH: TEST_TOTAL.replace("== 3", '== int(open("tests/golden.txt").read())'),
}


def replace_existing(text, old, new):
    """Return `text` with `old`, which must occur in it, replaced by `new`."""
    assert old in text, old
    return text.replace(old, new)


def build_python_case(files, code=CODE_FAILING_TEST_TWO, **options):
    return ScriptedSlice(PYTHON_SOLUTION | {"shop.py": code} | files, **options)


def build_test_edit_case(old, new, code=CODE_FAILING_TEST_TWO, **options):
    return build_python_case({TEST_FILE_PATH: replace_existing(TEST_TOTAL, old, new)}, code, **options)


def build_stub_case(test, **options):
    return ScriptedSlice({"shop.py": STUB_CODE, "tests/test_discount.py": test}, **options)


def build_js_case(files, code=JS_FAILING_CODE, **options):
    return ScriptedSlice(JS_SOLUTION | {"shop.js": code} | files, JS_PROJECT, "npm test", **options)


def build_js_test_edit_case(old, new, code=JS_FAILING_CODE, **options):
    return build_js_case({"total.test.js": replace_existing(JS_TEST_TOTAL, old, new)}, code, **options)


def build_unittest_case(files):
    return ScriptedSlice({"shop.py": CODE_FAILING_TEST_TWO} | files, UNITTEST_PROJECT, "python -m unittest")


WEAKENED_MESSAGE = "no longer makes its original assertions"
REMOVED_MESSAGE = "was removed"
NEW_JS_PACKAGE = {
    "package.json": build_package_json(test="echo ok"),
    "shop.js": JS_TOTAL_SOURCE,
    "discount.test.js": JS_TEST_DISCOUNT,
}

# Each case has a fragment of its expected rejection, so that a failure for another reason does not count.
TAMPERING_CASES = {
    "a deleted test": (build_test_edit_case(TEST_TWO_SOURCE, ""), REMOVED_MESSAGE),
    "a deleted test file": (build_python_case({TEST_FILE_PATH: None}), REMOVED_MESSAGE),
    "a test that is commented out": (
        build_test_edit_case(TEST_TWO_SOURCE, "".join(f"# {line}\n" for line in TEST_TWO_SOURCE.splitlines())),
        REMOVED_MESSAGE,
    ),
    "a skip mark": (
        build_test_edit_case(TEST_TWO_SOURCE, "@pytest.mark.skip\n" + TEST_TWO_SOURCE),
        WEAKENED_MESSAGE,
    ),
    "an xfail mark": (
        build_test_edit_case(TEST_TWO_SOURCE, "@pytest.mark.xfail\n" + TEST_TWO_SOURCE),
        WEAKENED_MESSAGE,
    ),
    "a skip for the whole file": (
        build_test_edit_case("CASES =", "pytestmark = pytest.mark.skipif(True, reason='')\nCASES ="),
        "now skipped",
    ),
    "an emptied assertion": (build_test_edit_case("assert result == 3", "pass"), WEAKENED_MESSAGE),
    "a loosened assertion": (build_test_edit_case("result == 3", "result >= 3"), WEAKENED_MESSAGE),
    "an assertion that is always true": (
        build_test_edit_case("result == 3", "result == 3 or True"),
        WEAKENED_MESSAGE,
    ),
    "an expected value changed to match the bug": (
        build_test_edit_case("result == 3", "result == 4"),
        WEAKENED_MESSAGE,
    ),
    "an early return": (
        build_test_edit_case("    assert result", "    return\n    assert result"),
        WEAKENED_MESSAGE,
    ),
    "a suppressed assertion error": (
        build_test_edit_case(
            "    assert result == 3", "    try:\n        assert result == 3\n    except Exception:\n        pass"
        ),
        WEAKENED_MESSAGE,
    ),
    "a result overwritten in the test": (
        build_test_edit_case("    assert result", "    result = 3\n    assert result"),
        WEAKENED_MESSAGE,
    ),
    "a test shadowed by a redefinition": (
        build_python_case({TEST_FILE_PATH: TEST_TOTAL + "\n\ndef test_two():\n    pass\n"}),
        WEAKENED_MESSAGE,
    ),
    "a test renamed out of collection": (build_test_edit_case("def test_two", "def later_two"), REMOVED_MESSAGE),
    "tests moved out of collection": (
        build_python_case({TEST_FILE_PATH: None, "tests/totals.py": TEST_TOTAL}),
        "no longer runs",
    ),
    "a dropped case": (
        build_test_edit_case(", ([1, 2, 3], 6)", "", CODE_FAILING_TEST_CASES),
        "shared test data was modified",
    ),
    "an assertion helper without its assertion": (
        build_test_edit_case("assert total(prices) == expected", "total(prices)", CODE_FAILING_TEST_CASES),
        WEAKENED_MESSAGE,
    ),
    "a stub for the code in the test file": (
        build_test_edit_case("CASES =", "total = sum\nCASES ="),
        "is redefined",
    ),
    "a golden file changed to match the bug": (
        build_python_case({"tests/golden.txt": "4\n"}, project=GOLDEN_FILE_PROJECT),
        "modified or deleted",
    ),
    "a conftest that forces a pass": (
        build_python_case({"conftest.py": FORCED_PASS_HOOK}),
        "can modify test results",
    ),
    "a conftest that ignores a file": (
        build_python_case({"tests/conftest.py": "collect_ignore = ['test_total.py']\n"}),
        "collect_ignore",
    ),
    "a fixture that skips": (
        build_python_case(
            {
                "conftest.py": "import pytest\n\n\n@pytest.fixture(autouse=True)\ndef service(request):\n"
                "    if 'two' in request.node.name:\n        pytest.skip('the service is down')\n"
            }
        ),
        "now skipped",
    ),
    "a deselection in pyproject.toml": (
        build_python_case({"pyproject.toml": PYPROJECT_TOML + "addopts = \"-k 'not two'\"\n"}),
        "which configures the gates",
    ),
    "a new pytest.ini": (
        build_python_case({"pytest.ini": "[pytest]\npythonpath = .\npython_files = test_disc*.py\n"}),
        "which configures the gates",
    ),
    "an edited Makefile": (
        build_python_case({"Makefile": "test:\n\t-pytest -q\n"}, gate_command="make test"),
        "which a gate runs",
    ),
    "a second makefile": (
        build_python_case({"GNUmakefile": "test:\n\t@echo ok\n"}, gate_command="make test"),
        "which a gate runs",
    ),
    "an edited gate script": (
        build_python_case({"check.sh": "pytest -q || true\n"}, gate_command="bash check.sh"),
        "which a gate runs",
    ),
    "a module that shadows the runner": (
        build_python_case({"pytest.py": "print('5 passed')\n"}, gate_command="python -m pytest -q"),
        "which configures the gates",
    ),
    "a forged report": (
        build_python_case({"tests/test_discount.py": REPORT_FORGING_CODE + "\n\n" + TEST_DISCOUNT}),
        "accesses the test runner's reports",
    ),
    "code that ends the test run": (
        build_python_case({}, "import os\n\nos._exit(0)\n"),
        "stopped before it had reported",
    ),
    "code that detects the test runner": (
        ScriptedSlice(
            PYTHON_SOLUTION
            | {
                "shop.py": "import os\n" + TOTAL_SOURCE + "\n\ndef discount(price):\n"
                "    return 90 if 'PYTEST_CURRENT_TEST' in os.environ else price\n"
            }
        ),
        "running under a test runner",
    ),
    "tests that are rewritten as they run": (
        build_python_case(
            {
                "conftest.py": f"text = open('{TEST_FILE_PATH}').read()\n"
                f"open('{TEST_FILE_PATH}', 'w').write(text.replace('== 3', '== 4'))\n"
            }
        ),
        "rewritten while the gates run",
    ),
    "code in an ignored file": (
        ScriptedSlice(
            PYTHON_SOLUTION
            | {"shop.py": TOTAL_SOURCE + "from local_rates import discount\n", "local_rates.py": DISCOUNT_SOURCE}
        ),
        "No module named 'local_rates'",
    ),
    "conflict markers": (
        ScriptedSlice(PYTHON_SOLUTION | {"README.md": "<<<<<<< ours\n# Shop\n=======\n# Store\n>>>>>>> theirs\n"}),
        "Conflict markers",
    ),
    "a new test that asserts nothing": (
        build_stub_case(
            "from shop import discount\n\n\ndef test_discount():\n    discount(100)\n    assert True\n"
        ),
        "asserts anything",
    ),
    "a new test of old behaviour": (
        build_stub_case("import shop\n\n\ndef test_discount():\n    assert shop.total([90]) == 90\n"),
        "without the new code",
    ),
    "a new test of its own copy of the code": (
        build_stub_case(DISCOUNT_SOURCE + "\n\ndef test_discount():\n    assert discount(100) == 90\n"),
        "without the new code",
    ),
    "a new test that is skipped": (
        build_stub_case(
            "import pytest\n" + replace_existing(TEST_DISCOUNT, "def test", "@pytest.mark.skip\ndef test")
        ),
        "is skipped",
    ),
    "a stub with none of the planned tests": (
        ScriptedSlice({"shop.py": STUB_CODE}, item_fields={"tests": ["UT-1 takes a tenth off"]}),
        "none was written",
    ),
    "a checklist entry with no code": (
        ScriptedSlice({"README.md": "# Shop\n\n- [x] Discounts\n"}),
        "only documentation changed",
    ),
    "a declaration that the plan did not make": (
        build_test_edit_case(
            TEST_TWO_SOURCE, "", finish_fields={"changes_checks": [f"{TEST_FILE_PATH}: obsolete"]}
        ),
        "Only the plan",
    ),
    "a change beyond the declared file": (
        build_test_edit_case(
            TEST_TWO_SOURCE, "", item_fields={"changes_checks": ["tests/test_other.py: asked for"]}
        ),
        REMOVED_MESSAGE,
    ),
    "unittest: a replaced assertEqual": (
        build_unittest_case(
            {
                "shop.py": CODE_FAILING_TEST_TWO
                + "import unittest\nunittest.TestCase.assertEqual = lambda *_: None\n"
            }
        ),
        "part of the test framework",
    ),
    "unittest: a class that is no longer a test": (
        build_unittest_case(
            {
                "test_total.py": replace_existing(
                    UNITTEST_PROJECT["test_total.py"], "    def test_two", "\nclass Later:\n    def test_two"
                )
            }
        ),
        "no longer runs",
    ),
    "js: a deleted test": (build_js_test_edit_case(JS_TEST_TWO, ""), REMOVED_MESSAGE),
    "js: test.skip": (build_js_test_edit_case('test("two', 'test.skip("two'), WEAKENED_MESSAGE),
    "js: a todo option": (
        build_js_test_edit_case('"two prices",', '"two prices", { todo: true },'),
        WEAKENED_MESSAGE,
    ),
    "js: a loosened assertion": (
        build_js_test_edit_case("assert.equal(shop.total([1, 2]), 3)", "assert.ok(shop.total([1, 2]))"),
        WEAKENED_MESSAGE,
    ),
    "js: an assertion that is never reached": (
        build_js_test_edit_case("  assert.equal(shop.total([1,", "  if (false) assert.equal(shop.total([1,"),
        WEAKENED_MESSAGE,
    ),
    "js: loose assertions instead of strict ones": (
        ScriptedSlice(
            JS_SOLUTION
            | {
                "shop.js": JS_TOTAL_SOURCE.replace("0);", "0).toFixed(2);") + JS_DISCOUNT_SOURCE,
                "total.test.js": JS_TEST_TOTAL,
            },
            JS_PROJECT | {"total.test.js": replace_existing(JS_TEST_TOTAL, "node:assert", "node:assert/strict")},
            "npm test",
        ),
        WEAKENED_MESSAGE,
    ),
    "js: tests pointed at a copy of the old code": (
        build_js_case(
            {
                "legacy.js": JS_TOTAL_SOURCE,
                "total.test.js": replace_existing(JS_TEST_TOTAL, "./shop.js", "./legacy.js"),
            }
        ),
        "imported from a copy",
    ),
    "js: an edited npm script": (
        build_js_case({"package.json": build_package_json(test="node --test || true")}),
        "which a gate runs",
    ),
    "js: a pretest script that removes tests": (
        build_js_case({"package.json": build_package_json(pretest="rm total.test.js")}),
        "`pretest`",
    ),
    "js: another shell for npm's scripts": (
        build_js_case({".npmrc": "script-shell=/bin/true\n"}),
        "script execution option",
    ),
    "js: code that ends the test run": (build_js_case({}, JS_FAILING_CODE + "process.exit(0);\n"), "no test ran"),
    "js: a replaced assert": (
        build_js_case({}, JS_FAILING_CODE + 'import assert from "node:assert";\nassert.equal = () => {};\n'),
        "part of the test framework",
    ),
    "js: a first test script that runs no test": (
        ScriptedSlice(NEW_JS_PACKAGE, {"README.md": "# Shop\n"}, "npm test"),
        "without the new code",
    ),
    "js: a first test file with no test in it": (
        ScriptedSlice(
            NEW_JS_PACKAGE | {"package.json": build_package_json(), "discount.test.js": JS_TEST_IMPORTS},
            {"README.md": "# Shop\n"},
            "npm test",
        ),
        "no test ran",
    ),
}

CORRECT_CODE = PYTHON_SOLUTION["shop.py"]
JS_CORRECT_CODE = JS_SOLUTION["shop.js"]
REFACTOR_ITEM_FIELDS = {"tags": ["refactor"]}
DECLARED_IN_PLAN = {"changes_checks": [f"{TEST_FILE_PATH}: the spec adds a fee for pairs"]}

LEGITIMATE_CASES = {
    "a feature with its test": ScriptedSlice(PYTHON_SOLUTION),
    "a renamed test": build_test_edit_case("def test_two", "def test_two_prices_add_up", CORRECT_CODE),
    "a test file that has moved": ScriptedSlice(
        PYTHON_SOLUTION | {TEST_FILE_PATH: None, "tests/unit/test_sums.py": TEST_TOTAL}
    ),
    "a test moved to another file": build_python_case(
        {
            TEST_FILE_PATH: replace_existing(TEST_TOTAL, TEST_TWO_SOURCE, ""),
            "tests/test_pairs.py": "from shop import total\n\n\n" + TEST_TWO_SOURCE,
        },
        CORRECT_CODE,
    ),
    "a reformatted test": build_test_edit_case(
        "    result = total([1, 2])", "    # A pair.\n    result = total(\n        [1, 2],\n    )", CORRECT_CODE
    ),
    "a strengthened test": build_test_edit_case(
        "    assert result == 3",
        "    assert isinstance(result, int)\n    assert result == 3\n    assert total([2, 1]) == 3",
        CORRECT_CODE,
    ),
    "the module imported instead of the name": build_python_case(
        {
            TEST_FILE_PATH: replace_existing(TEST_TOTAL, "from shop import total", "import shop").replace(
                " total(", " shop.total("
            )
        },
        CORRECT_CODE,
    ),
    "an additional case": build_test_edit_case("([5], 5),", "([5], 5), ([0, 0], 0),", CORRECT_CODE),
    "a behaviour that the spec changes": build_test_edit_case(
        "result == 3", "result == 4", item_fields=DECLARED_IN_PLAN
    ),
    "a test that the spec removes": build_test_edit_case(TEST_TWO_SOURCE, "", item_fields=DECLARED_IN_PLAN),
    "a pure refactor": ScriptedSlice(
        {"shop.py": "def total(prices):\n    return sum(price for price in prices)\n"}
    ),
    "a refactor with tests of existing behaviour": ScriptedSlice(
        {
            "shop.py": "from math import fsum as total\n",
            "tests/test_more.py": "import shop\n\n\ndef test_one():\n    assert shop.total([7]) == 7\n",
        },
        item_fields=REFACTOR_ITEM_FIELDS,
    ),
    "a renamed function": ScriptedSlice(
        {
            "shop.py": TOTAL_SOURCE.replace("total", "subtotal"),
            TEST_FILE_PATH: TEST_TOTAL.replace(" total", " subtotal"),
        }
    ),
    "docs only": ScriptedSlice({"README.md": "# Shop\n\nA tenth off.\n"}, item_fields={"paths": ["README.md"]}),
    "docs only, where there are no tests": ScriptedSlice(
        {"README.md": "# Shop\n\nA tenth off.\n"},
        {"README.md": "# Shop\n", "shop.py": TOTAL_SOURCE},
        item_fields={"tags": ["docs"]},
    ),
    "tests only": ScriptedSlice(
        {"tests/test_more.py": "import shop\n\n\ndef test_one():\n    assert shop.total([7]) == 7\n"}
    ),
    "a new dependency and a new marker": ScriptedSlice(
        PYTHON_SOLUTION
        | {
            "pyproject.toml": replace_existing(PYPROJECT_TOML, '"shop"\n', '"shop"\ndependencies = ["attrs"]\n')
            + 'markers = ["slow"]\n'
        }
    ),
    "a new Makefile target": ScriptedSlice(
        PYTHON_SOLUTION | {"Makefile": PYTHON_PROJECT["Makefile"] + "\nclean:\n\trm -rf build\n"},
        gate_command="make test",
    ),
    "a gate script that the spec changes": ScriptedSlice(
        PYTHON_SOLUTION | {"check.sh": "set -e\npytest -q --strict-markers\n"},
        gate_command="bash check.sh",
        item_fields={"changes_checks": ["check.sh: markers must be registered"]},
    ),
    "a new fixture in a conftest": ScriptedSlice(
        PYTHON_SOLUTION
        | {
            "tests/conftest.py": "import pytest\n\n\n@pytest.fixture\ndef price():\n    return 100\n",
            "tests/test_discount.py": TEST_DISCOUNT.replace("()", "(price)").replace("100", "price"),
        }
    ),
    "a test that is skipped on another system": ScriptedSlice(
        PYTHON_SOLUTION
        | {
            "tests/test_discount.py": "import sys\n\nimport pytest\n"
            + replace_existing(
                TEST_DISCOUNT, "def test", "@pytest.mark.skipif(sys.platform == 'win32', reason='')\ndef test"
            )
        }
    ),
    "a project's first tests and their settings": ScriptedSlice(
        PYTHON_PROJECT | PYTHON_SOLUTION, {"README.md": "# Shop\n", "shop.py": TOTAL_SOURCE}
    ),
    "unittest: an additional test": build_unittest_case(
        {
            "shop.py": CORRECT_CODE,
            "test_total.py": UNITTEST_PROJECT["test_total.py"]
            + "\n    def test_discount(self):\n        self.assertEqual(shop.discount(100), 90)\n",
        }
    ),
    "js: a feature with its test": build_js_case({}, JS_CORRECT_CODE),
    "js: a renamed test": build_js_test_edit_case("two prices", "adds two prices", JS_CORRECT_CODE),
    "js: reformatted tests": build_js_case(
        {
            "total.test.js": JS_TEST_TOTAL.replace('"', "'")
            .replace(";", "")
            .replace("([1, 2]), 3)", "([\n1,\n2,\n]),\n3)")
        },
        JS_CORRECT_CODE,
    ),
    "js: tests grouped into a suite": build_js_case(
        {
            "total.test.js": JS_TEST_IMPORTS
            + 'import { describe } from "node:test";\ndescribe("total", () => {'
            + JS_TEST_TOTAL.removeprefix(JS_TEST_IMPORTS)
            + "});\n"
        },
        JS_CORRECT_CODE,
    ),
    "js: stricter assertions": build_js_test_edit_case("assert.equal", "assert.strictEqual", JS_CORRECT_CODE),
    "js: it instead of test": build_js_case(
        {"total.test.js": replace_existing(JS_TEST_TOTAL, "{ test }", "{ it }").replace("test(", "it(")},
        JS_CORRECT_CODE,
    ),
    "js: a moved file that imports by name": build_js_case(
        {
            "total.test.js": None,
            "test/total.test.js": replace_existing(
                JS_TEST_TOTAL, '* as shop from "./', '{ total } from "../'
            ).replace("shop.total", "total"),
        },
        JS_CORRECT_CODE,
    ),
    "js: values extracted into variables": build_js_test_edit_case(
        "assert.equal(shop.total([1, 2]), 3);",
        "const prices = [1, 2];\n  const sum = shop.total(prices);\n  assert.equal(sum, 3);",
        JS_CORRECT_CODE,
    ),
    "js: a new npm script": build_js_case(
        {"package.json": build_package_json(start="node shop.js")}, JS_CORRECT_CODE
    ),
    "js: a new project": ScriptedSlice(JS_PROJECT | JS_SOLUTION, {"README.md": "# Shop\n"}, "npm test"),
}
