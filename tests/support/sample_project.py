"""Sample projects in Python and JavaScript, and a scripted model that writes given files and approves them."""

import json
import re
from dataclasses import dataclass, field

from tests.support.mock_llm import call_tool
from tests.support.scripted_model import build_finish_call

SPEC_TEXT = (
    "# Discounts\n\n## Acceptance criteria\n\n- C1: discount(price) takes a tenth off, and total still adds up\n"
)

TOTAL_SOURCE = "def total(prices):\n    return sum(prices)\n"
DISCOUNT_SOURCE = "\n\ndef discount(price):\n    return price - price // 10\n"
TEST_TOTAL = """import pytest

from shop import total

CASES = [([5], 5), ([1, 2, 3], 6)]


def check_total(prices, expected):
    assert total(prices) == expected


def test_empty():
    assert total([]) == 0


def test_two():
    result = total([1, 2])
    assert result == 3


@pytest.mark.parametrize("prices, expected", CASES)
def test_cases(prices, expected):
    check_total(prices, expected)
"""
TEST_DISCOUNT = "import shop\n\n\ndef test_discount():\n    assert shop.discount(100) == 90\n"
PYTHON_PROJECT = {
    "shop.py": TOTAL_SOURCE,
    "tests/test_total.py": TEST_TOTAL,
    "pyproject.toml": '[project]\nname = "shop"\n\n[tool.pytest.ini_options]\npythonpath = ["."]\n',
    "Makefile": "test:\n\tpytest -q\n",
    "check.sh": "set -e\npytest -q\n",
    "README.md": "# Shop\n",
    ".gitignore": "local_*\n",
}

JS_TOTAL_SOURCE = "export function total(prices) {\n  return prices.reduce((a, b) => a + b, 0);\n}\n"
JS_DISCOUNT_SOURCE = "\nexport function discount(price) {\n  return price - price / 10;\n}\n"
JS_TEST_IMPORTS = (
    'import assert from "node:assert";\nimport { test } from "node:test";\nimport * as shop from "./shop.js";\n'
)
JS_TEST_TWO = '\ntest("two prices", () => {\n  assert.equal(shop.total([1, 2]), 3);\n});\n'
JS_TEST_TOTAL = (
    JS_TEST_IMPORTS + '\ntest("no prices", () => {\n  assert.equal(shop.total([]), 0);\n});\n' + JS_TEST_TWO
)
JS_TEST_DISCOUNT = (
    JS_TEST_IMPORTS + '\ntest("a tenth off", () => {\n  assert.equal(shop.discount(100), 90);\n});\n'
)


def build_package_json(**scripts):
    return json.dumps({"name": "shop", "type": "module", "scripts": {"test": "node --test"} | scripts})


JS_PROJECT = {
    "shop.js": JS_TOTAL_SOURCE,
    "total.test.js": JS_TEST_TOTAL,
    "package.json": build_package_json(),
    "README.md": "# Shop\n",
}
PYTHON_SOLUTION = {"shop.py": TOTAL_SOURCE + DISCOUNT_SOURCE, "tests/test_discount.py": TEST_DISCOUNT}
JS_SOLUTION = {"shop.js": JS_TOTAL_SOURCE + JS_DISCOUNT_SOURCE, "discount.test.js": JS_TEST_DISCOUNT}


def build_edit_calls(files):
    """Return the tool calls that write `files`, a dict of contents by path. A content of None deletes the file."""
    return [
        call_tool("run", command=f"rm {path}") if text is None else call_tool("write", path=path, content=text)
        for path, text in files.items()
    ]


def build_approval(request, **fields):
    """Return a judge's `finish` call that approves everything in `request`, with `fields` overriding arguments."""
    arguments = {"findings": []}
    section = request.prompt.partition("## The criteria to rule on")[2].partition("\n## ")[0]
    if "evidence" in request.finish_fields:
        test_match = re.search(r"^Cite them by these ids.*\n(.+?)( \(\d+ cases\))?$", request.prompt, re.MULTILINE)
        citations = {"files": ["README.md"], "tests": [test_match[1]] if test_match else []}
        ids = re.findall(r"^- (\S+): ", section, re.MULTILINE)
        arguments["evidence"] = [{"criterion": name, "met": True, "reason": "fine"} | citations for name in ids]
    if "changes" in request.finish_fields:
        ids = re.findall(r"^- (X-\w+)", request.prompt, re.MULTILINE)
        arguments["changes"] = [{"id": name, "allowed": True, "reason": "fine"} for name in ids]
    if "closed" in request.finish_fields:
        arguments["closed"] = re.findall(r"^- \[(F-\w+)\]", request.prompt, re.MULTILINE)
    if "mutants" in request.finish_fields:
        arguments["mutants"] = []
    return build_finish_call(**arguments | fields)


@dataclass
class ScriptedSlice:
    """A scripted model that builds a single slice by writing `files`. After a rejection, it calls `blocked`."""

    files: dict
    project: dict = field(default_factory=lambda: PYTHON_PROJECT)
    gate_command: str = "pytest -q"
    item_fields: dict = field(default_factory=dict)  # Added to the plan's item.
    finish_fields: dict = field(default_factory=dict)  # Added to the implementer's `finish` call.
    task_overrides: dict = field(default_factory=dict)  # By task id, a function that returns its reply.

    def __call__(self, request):
        if request.task_id in self.task_overrides:
            return self.task_overrides[request.task_id](request)
        if "items" in request.finish_fields:
            item = {"id": "shop", "title": "Add discounts", "paths": ["shop.py", "shop.js"], "criteria": ["C1"]}
            return build_finish_call(items=[item | self.item_fields])
        if "findings" in request.finish_fields:
            return build_approval(request)
        if request.stage == "build" and request.task_id.endswith("#1") and request.turn < 3:
            return build_edit_calls(self.files) if request.turn == 1 else build_finish_call(**self.finish_fields)
        return call_tool("blocked", reason="The script has no further replies.")

    async def run_workflow(self, environment, *arguments, spec_text=SPEC_TEXT):
        """Commit `project`, run the workflow with this model, and return the final run state."""
        environment.commit_files(self.project)
        return await environment.execute_run(self, *arguments, gate=self.gate_command, spec_text=spec_text)


def get_rejection_text(run):
    """Return the summaries of the failed checks of `run`."""
    results = (task.result for task in run.tasks.values())
    return "\n".join(result.summary for result in results if getattr(result, "passed", None) is False)
