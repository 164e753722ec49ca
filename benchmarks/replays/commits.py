"""Selects the commits to replay from a clone, and reads their messages and patches."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from shipfold.actors.analysis import file_types

MAX_CHANGED_FILES = 20
MAX_SEARCHED_COMMITS = 500


@dataclass(frozen=True)
class Commit:
    """A commit of the repository in `clone`, compared with its first parent."""

    clone: Path
    id: str

    def read_message(self):
        return query_git(self.clone, "log", "-1", "--format=%B", self.id).decode(errors="replace").strip()

    def read_patch(self):
        return query_git(self.clone, "diff-tree", "-r", "--patch", "--binary", f"{self.id}^", self.id)

    def list_written_paths(self):
        """Return the paths that the commit adds or modifies."""
        output = query_git(
            self.clone, "diff-tree", "-r", "-z", "--name-only", "--diff-filter=d", f"{self.id}^", self.id
        )
        return output.decode(errors="replace").split("\0")[:-1]


def query_git(directory, *arguments):
    """Return the output of git in `directory`. Raise ValueError with git's message if it fails."""
    process = subprocess.run(["git", "-C", directory, *arguments], capture_output=True)
    if process.returncode:
        raise ValueError(f"git {arguments[0]} failed in {directory}: {process.stderr.decode(errors='replace')}")
    return process.stdout


def select_commits(argument, commit_count):
    """Return the commit that `argument` names as `CLONE@REVISION`, or the latest `commit_count` of `CLONE`.

    Raise ValueError if `argument` is not a repository, or has no such commit.
    """
    if not Path(argument).exists() and "@" in argument:
        directory, _, revision = argument.rpartition("@")
        clone = Path(directory).resolve()
        query_git(clone, "rev-parse", "--verify", "--end-of-options", f"{revision}^")
        commit_id = query_git(clone, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        return [Commit(clone, commit_id.decode().strip())]
    clone = Path(argument).resolve()
    options = ("--min-parents=1", "--no-merges", f"--max-count={MAX_SEARCHED_COMMITS}")
    commits = []
    for commit_id in query_git(clone, "rev-list", *options, "HEAD").decode().split():
        if _is_replayable(commit := Commit(clone, commit_id)):
            commits.append(commit)
        if len(commits) == commit_count:
            break
    if not commits:
        raise ValueError(
            f"no recent commit of {argument} changes both code and tests in at most {MAX_CHANGED_FILES} files; "
            "name one as CLONE@REVISION"
        )
    return commits


def _is_replayable(commit):
    """Return whether `commit` is small, and changes both code and tests."""
    paths = commit.list_written_paths()
    code_paths = list(filter(file_types.is_production_code, paths))
    if not code_paths or len(paths) > MAX_CHANGED_FILES:
        return False
    has_rust_code = any(path.endswith(".rs") for path in code_paths)
    return file_types.has_tests(paths) or (has_rust_code and b"+    #[test]" in commit.read_patch())
