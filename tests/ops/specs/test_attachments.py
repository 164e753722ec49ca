"""Selection of the files that are attached to a spec."""

from pathlib import Path

import pytest

from shipfold.events.errors import InvalidInputError
from shipfold.ops.specs.sources import load_spec
from shipfold.ops.views import progress
from tests.support.environment import run_git
from tests.support.task_fixture import open_task_context

SPEC = """# Import
Use tracked.csv, [rows][1], <img src="mock up.png"> and notes.csv. `[code](quoted.csv)` is no link.
Leave [credentials.json](credentials.json), [this](client.yaml) and server.pem alone.

[1]: ./linked.csv
"""


@pytest.fixture
def spec_path(tmp_path):
    run_git(tmp_path, "init", "-q")
    for name in (
        "tracked.csv",
        "linked.csv",
        "mock up.png",
        "notes.csv",
        "quoted.csv",
        "credentials.json",
        "server.pem",
    ):
        Path(name).write_text("text")
    Path("client.yaml").write_text("client_secret: q7Zp2Lx9Vb4Nk8Rt3Wm6Yc1H\n")
    run_git(tmp_path, "add", "tracked.csv", "server.pem")
    Path("import.md").write_text(SPEC)
    return "import.md"


def test_only_tracked_or_linked_files_without_credentials_are_attached(spec_path):
    spec = load_spec([spec_path])
    assert [file.name for file in spec.attachments] == ["linked.csv", "mock up.png", "tracked.csv"]
    assert spec.omitted_attachments == (
        "client.yaml (credentials)",
        "credentials.json (credentials)",
        "notes.csv (untracked; link it or pass --attach)",
        "quoted.csv (untracked; link it or pass --attach)",
        "server.pem (credentials)",
    )


def test_credentials_on_the_command_line_are_refused(spec_path):
    with pytest.raises(InvalidInputError, match=r"--attach client\.yaml: it contains credentials"):
        load_spec([spec_path], attached_paths=["client.yaml"])
    with pytest.raises(InvalidInputError, match="not a regular file"):
        load_spec([spec_path], attached_paths=["missing.csv"])
    Path("secrets.txt").write_text("password=w0rd-4-app\n")
    with pytest.raises(InvalidInputError, match=r"secrets\.txt contains credentials"):
        load_spec([spec_path, "secrets.txt"])
    Path("reset-password.txt").write_text("Password: must have eight characters\n")
    assert load_spec(["reset-password.txt"]).files


@pytest.mark.parametrize("content", ["live:\n  password: Autumn1999!\n", "mysql://app:w0rd-4-app@db/app\n"])
def test_linked_file_with_a_chosen_password_is_attached_only_explicitly(content):
    Path("database.yml").write_text(content)
    Path("design-token.json").write_text('{"accent": "#0055ff"}')
    Path("schema.yml").write_text("password: string\ntoken: Identifies the session.\n")
    Path("login.md").write_text("[a](database.yml), [b](design-token.json), [c](schema.yml)")
    spec = load_spec(["login.md"])
    assert [file.name for file in spec.attachments] == ["design-token.json", "schema.yml"]
    assert spec.omitted_attachments == ("database.yml (contains a password; pass --attach if it is test data)",)
    assert load_spec(["login.md"], attached_paths=["database.yml"]).attachments[0].text == content


async def test_run_header_lists_attachments(environment):
    environment.commit_files({"README": ""})
    for name in ("cases.csv", "notes.csv"):
        Path(name).write_text("text")
    Path("more.md").write_text("See cases.csv and notes.csv.")
    async with open_task_context(environment, "more.md", "--attach", "cases.csv") as context:
        header = progress.format_run_header(context.run)
    assert header[2:4] == ["  attached cases.csv", "  omitted  notes.csv (untracked; link it or pass --attach)"]
