"""A script for the mock model that completes a small spec, and builders for replies that override it."""

import re
import sys
from fnmatch import fnmatchcase

from tests.support.mock_llm import call_tool

GATE = f"{sys.executable} -m unittest"


def build_spec(*names):
    """Return a spec with one criterion for each module name in `names`."""
    criteria = (f"- C{number}: {name}.name() returns {name}\n" for number, name in enumerate(names, 1))
    return "# Name things\n\n## Acceptance criteria\n\n" + "".join(criteria)


def build_module_source(name, value=None):
    return f"def name():\n    return {value or name!r}\n"


def build_test_source(name):
    return (
        f"import unittest\n\nimport {name}\n\n\nclass T(unittest.TestCase):\n"
        f"    def test_name(self):\n        self.assertEqual({name}.name(), {name!r})\n"
    )


def build_write_calls(name, value=None):
    """Return the calls that write the module `name` and its test. A `value` other than `name` fails it."""
    return [
        call_tool("write", path=f"{name}.py", content=build_module_source(name, value)),
        call_tool("write", path=f"test_{name}.py", content=build_test_source(name)),
    ]


def build_finish_call(**fields):
    return call_tool("finish", **{"summary": "done"} | fields)


def build_finding(file, title="It is wrong", severity="major"):
    return {"severity": severity, "title": title, "detail": "It fails.", "file": file, "line": 1}


class ScriptedModel:
    """Plans, builds and approves `build_spec(*names)`, with one slice for each name.

    `needs` maps a name to its dependencies. `overrides` maps task id patterns to a list of replies by turn, or to
    a function of the request. A reply of None selects the default reply.
    """

    def __init__(self, *names, needs=None, overrides=None):
        self.names = names
        self.needs = needs or {}
        self.overrides = overrides or {}

    def __call__(self, request):
        for pattern, replies in self.overrides.items():
            if fnmatchcase(request.task_id, pattern):
                reply = replies(request) if callable(replies) else replies[min(request.turn, len(replies)) - 1]
                if reply is not None:
                    return reply
        return self.build_reply(request)

    def build_reply(self, request):
        """Return the default reply. The fields of the `finish` tool identify the stage kind."""
        if "items" in request.finish_fields:
            return build_finish_call(items=self.build_plan_items())
        if "route" in request.finish_fields:
            route = request.finish_fields["route"]["enum"][0]
            return build_finish_call(causes=["a cause"], keep=[], changes=["a change"], read=[], route=route)
        if "findings" in request.finish_fields:
            return self.build_verdict(request)
        name = re.split("[/#]", request.task_id)[-2]
        return build_write_calls(name) if request.turn == 1 and name in self.names else build_finish_call()

    def build_plan_items(self):
        return [
            {
                "id": name,
                "title": f"Add {name}",
                "needs": self.needs.get(name, []),
                "paths": [f"{name}.py", f"test_{name}.py"],
                "criteria": [f"C{number}"],
            }
            for number, name in enumerate(self.names, 1)
        ]

    def build_verdict(self, request, **fields):
        """Return a `finish` call that approves the work. `fields` override its arguments."""
        arguments = {"findings": []}
        if "evidence" in request.finish_fields:
            section = request.prompt.partition("## The criteria to rule on")[2].partition("\n## ")[0]
            arguments["evidence"] = [
                {
                    "criterion": criterion,
                    "met": True,
                    "reason": "tested",
                    "files": [f"{name}.py"],
                    "tests": [f"test_{name}.T::test_name"],
                }
                for criterion, name in re.findall(r"^- (\S+): (\w+)\.name", section, re.MULTILINE)
            ]
        if "mutants" in request.finish_fields:
            arguments["mutants"] = []
        if "closed" in request.finish_fields:
            arguments["closed"] = re.findall(r"^- \[(F-\w+)\]", request.prompt, re.MULTILINE)
        return build_finish_call(**arguments | fields)
