"""A script for the mock model that implements a request by applying the commit that it came from."""

import base64
import gzip
import re
from itertools import batched

from shipfold.actors.analysis import file_types
from shipfold.actors.analysis.test_ids import get_test_name
from tests.support.mock_llm import call_tool
from tests.support.scripted_model import build_finish_call
from tests.support.workflow_model import build_document_call

CHUNK_CHARACTERS = 100_000  # Below the size limit of a command.
MAX_CITATION_ATTEMPTS = 3
PATCH_FILE = '"$TMPDIR/commit.patch"'


class ReplayModel:
    """Takes the short path, applies the patch of `commit`, declares its changes to tests, and approves it.

    On any other feedback it calls `blocked`, because the commit is its only solution. `blocked_reason` is then
    the feedback.
    """

    def __init__(self, commit):
        self.patch = commit.read_patch()
        self.paths = commit.list_written_paths()
        self.subject = commit.read_message().partition("\n")[0]
        self.declared_paths = []
        self.blocked_reason = ""

    def __call__(self, request):
        if self.blocked_reason:
            return self._report_blocked(self.blocked_reason)
        if "findings" in request.finish_fields:
            return self._build_verdict(request)
        if "changes_checks" in request.finish_fields:
            return self._build_implementer_reply(request)
        if request.stage == "size" and request.turn == 1:
            return build_document_call(request, path="short", criteria=[{"id": "C1", "text": self.subject}])
        return self._report_blocked(f"the script cannot complete {request.task_id}: {request.last_message}")

    def _report_blocked(self, reason):
        self.blocked_reason = reason
        return call_tool("blocked", reason="The commit does not solve this task.")

    def _build_implementer_reply(self, request):
        feedback = request.prompt.partition("\n## What to repair\n")[2]
        if feedback and request.turn == 1:
            refusals = feedback.partition("Refused, because")[2]
            new_paths = set(re.findall(r"^- (.+?): ", refusals, re.MULTILINE)).difference(self.declared_paths)
            if not new_paths:
                return self._report_blocked(feedback.partition("\n\n")[2])
            self.declared_paths += sorted(new_paths)
        elif request.turn == 1:
            return self._build_patch_calls()
        elif feedback or request.turn > 2 or "[exit status 0" not in request.last_message:
            return self._report_blocked(request.last_message)
        declarations = [f"{path}: the commit changes it" for path in self.declared_paths]
        return build_finish_call(summary=self.subject, changes_checks=declarations)

    def _build_patch_calls(self):
        """Return the commands that apply the patch, with its binary files, modes, symlinks and deletions."""
        encoded_patch = base64.b64encode(gzip.compress(self.patch)).decode()
        chunks = map("".join, batched(encoded_patch, CHUNK_CHARACTERS, strict=False))
        commands = [f"printf %s {chunk} >> {PATCH_FILE}" for chunk in chunks]
        commands.append(f"base64 -d < {PATCH_FILE} | gzip -d | git apply --whitespace=nowarn")
        return [call_tool("run", command=command) for command in commands]

    def _build_verdict(self, request):
        """Approve the work. Each rejected turn cites the next candidate test."""
        candidates = self._list_citable_tests(request)[:MAX_CITATION_ATTEMPTS]
        if request.turn > len(candidates):
            return self._report_blocked(request.last_message)
        citation = {"met": True, "reason": "tested", "files": self.paths, "tests": [candidates[request.turn - 1]]}
        arguments = {
            "findings": [],
            "mutants": [],
            "closed": [],
            "evidence": [
                {"criterion": criterion_id} | citation
                for criterion_id in _list_section_ids(request, "The criteria to rule on")
            ],
            "changes": [
                {"id": change_id, "allowed": True, "reason": "The commit makes this change."}
                for change_id in _list_section_ids(request, "Declared changes to the checks")
            ],
        }
        return build_finish_call(**{name: arguments[name] for name in arguments if name in request.finish_fields})

    def _list_citable_tests(self, request):
        """Return the passed tests, starting with those in the patch, or files if there are no per-test results."""
        lines = _read_section(request, "Tests that shipfold saw pass").splitlines()[2:]
        test_ids = [re.sub(r" \(\d+ cases\)$", "", line) for line in lines if line]
        test_ids.sort(key=lambda test_id: get_test_name(test_id).encode() not in self.patch)
        return test_ids or list(filter(file_types.is_test_code, self.paths)) or self.paths


def _read_section(request, title):
    """Return the section of the prompt whose heading starts with `title`, or "" if there is none."""
    return request.prompt.partition(f"\n## {title}")[2].partition("\n## ")[0]


def _list_section_ids(request, title):
    return re.findall(r"^- (\S+): ", _read_section(request, title), re.MULTILINE)
