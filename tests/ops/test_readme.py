"""The README's commands work, and the manual's links and reference pages are complete."""

import re
import subprocess
from pathlib import Path

from shipfold.events.project import ProjectRequested
from shipfold.ops.settings import config

ROOT = Path(__file__).parents[2]
INSTALL_AND_RUN_PATTERN = re.compile(
    r"^python3 -m venv \.venv && \.venv/bin/pip install .+? && \.venv/bin/(.+)$", re.MULTILINE
)


def test_readme_demo_command_delivers_and_test_command_matches_ci(tmp_path, monkeypatch):
    """The installation that precedes each command is skipped, because CI performs it."""
    demo_command, test_command = INSTALL_AND_RUN_PATTERN.findall((ROOT / "README.md").read_text())
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert "delivered: Split a bill" in subprocess.check_output(demo_command, shell=True, text=True)
    assert f'.venv/bin/{test_command} "$@"\n' in (ROOT / "scripts/check").read_text()
    assert (ROOT / ".ci/run").read_text().endswith("\nscripts/check\n")


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text().lower())
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_manual_links_resolve_and_readme_links_every_page():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    linked_pages = set()
    for page in pages:
        prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
            file = page.parent / (target or page.name)
            assert file.exists() and (not anchor or anchor in list_anchors(file)), (
                f"{page.name}: {target}#{anchor}"
            )
            if page.name == "README.md":
                linked_pages.add(ROOT / target)
    assert set(pages[1:]) <= linked_pages


def test_every_setting_is_documented():
    settings = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in config.SETTING_KEYS if not re.search(rf"`\[?{key}[`.\]]", settings)] == []


def test_every_request_field_is_documented():
    page = (ROOT / "docs/requests.md").read_text()
    assert [name for name in ProjectRequested.__struct_fields__ if f"`{name}`" not in page] == []
