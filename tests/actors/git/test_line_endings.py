"""Workspaces convert line endings as git does."""

import itertools

from shipfold.actors.workspace.snapshot import TreeScanner
from shipfold.actors.workspace.workspace import open_workspace
from tests.support.environment import run_git
from tests.support.task_fixture import get_command_output, open_task_context

ATTRIBUTES = """# A comment
[attr]windows text eol=crlf
*.auto text=auto
*.text text
*.eol eol=lf
*.macro windows
*.legacy crlf=input
*.binary text binary
*.unset text
*.unset !text
"with space*" text
/root-* -text
nested/ text
"""
CONTENTS = [
    b"a\r\nb\r\n",
    b"a\r\nb\n",
    b"a\rb\r\n",
    b"a\0\r\n",
    b"\x01\r\n",
    b"x" * 128 + b"\x01\r\n",
    b"a\r\n\x1a",
]
SUFFIXES = ["auto", "text", "eol", "macro", "legacy", "binary", "unset", "other"]


def test_snapshot_equals_git_add(tmp_path):
    root = tmp_path / "tree"
    (root / "nested/deep").mkdir(parents=True)
    (root / ".gitattributes").write_text(ATTRIBUTES)
    (root / "nested/.gitattributes").write_text("*.text -text\r\ndeep/** text=auto\r\n")
    prefixes = ["", "root-", "with space", "nested/", "nested/root-", "nested/deep/"]
    for prefix, suffix, (index, content) in itertools.product(prefixes, SUFFIXES, enumerate(CONTENTS)):
        (root / f"{prefix}{index}.{suffix}").write_bytes(content)
    run_git(root, "init", "-q")
    scanner = TreeScanner(root, run_git(root, "write-tree"), {}, {}, file_mb=10)
    run_git(root, "-c", "core.autocrlf=false", "-c", "core.safecrlf=false", "add", "-A")
    assert scanner.scan_tree() == run_git(root, "write-tree")


async def test_checkout_is_converted_and_only_edits_are_committed(environment):
    environment.commit_files({"legacy.txt": "a\r\n", "mixed.bat": "a\r\nb\n", "run.bat": "a\n", "run.cmd": "a\n"})
    (environment.repo / ".gitattributes").write_text("* text=auto\n*.bat text eol=crlf\n")
    run_git(environment.repo, "add", ".gitattributes")
    run_git(environment.repo, "commit", "-qm", "Attributes")
    async with open_task_context(environment) as context:
        base = context.run.start_event.base
        async with open_workspace(context, base) as workspace:
            assert workspace.read_file("run.bat") == b"a\r\n"
            await get_command_output(workspace, "touch *")
            assert await workspace.create_snapshot() == ""
            for path in ("legacy.txt", "run.bat", "new.png"):
                workspace.write_file(path, b"b\r\n")
            await workspace.create_snapshot()
            workspace.write_file(".gitattributes", b"* text=auto\n*.bat text\n*.cmd eol=crlf\n*.png binary\n")
            commit = await workspace.create_snapshot()
        blobs = [await context.store.read_file(commit, path) for path in ("legacy.txt", "run.bat", "new.png")]
        assert blobs == [b"b\r\n", b"b\n", b"b\r\n"]
        for checkout, expected in ((base, b"a\n"), (commit, b"a\r\n"), (base, b"a\n")):
            async with open_workspace(context, checkout) as workspace:
                assert workspace.read_file("run.cmd") == expected
