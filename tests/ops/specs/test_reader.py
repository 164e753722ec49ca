"""Extraction of a spec's title and criteria from the formats that users write."""

import os
from pathlib import Path

import pytest

from shipfold.events.errors import InvalidInputError
from shipfold.events.limits import MAX_SPEC_BYTES
from shipfold.events.value_objects import derive_criterion_id
from shipfold.ops.specs.sources import load_spec
from tests.support.environment import run_git

SAMPLE_SPECS = Path(__file__).parents[4] / "shared/specs"
CANONICAL_SPEC = "# Shop\n\nSells hats.\n\n## Acceptance criteria\n\n- A hat has a price\n- The cart adds up\n"
CANONICAL_SPEC += "\n## Notes\n\n- Be quick\n"
EXPECTED_CRITERIA = [(derive_criterion_id(text), text) for text in ("A hat has a price", "The cart adds up")]


def parse_criteria(text, name="spec.md", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return [(criterion.id, criterion.text) for criterion in load_spec([name]).criteria]


@pytest.mark.skipif(not SAMPLE_SPECS.exists(), reason="the sample specs are not available")
@pytest.mark.parametrize(
    ("directory", "criterion_count", "scenario_count", "expected_ids"),
    [
        ("whenwords", 9, 0, set()),
        ("substack", 75, 12, {"AC-2.4", "IT-6"}),
        ("spec-kit", 18, 0, {"FR-008", "SC-004", "US3.1"}),
        ("kiro", 30, 0, {"1.1", "2.1", "5.6"}),
        ("openspec", 21, 0, {"show-dependency-graph"}),
        ("bmad", 5, 0, set()),
        ("ralph", 17, 0, {f"US-004.{derive_criterion_id('Typecheck passes')}"}),
    ],
)
def test_sample_spec_statement_counts(directory, criterion_count, scenario_count, expected_ids):
    spec = load_spec([str(SAMPLE_SPECS / directory)])
    ids = {criterion.id for criterion in (*spec.criteria, *spec.scenarios)}
    assert len(spec.criteria) == criterion_count
    assert len(spec.scenarios) == scenario_count
    assert len(ids) == criterion_count + scenario_count
    assert expected_ids <= ids
    full_text = " ".join(" ".join(file.text.split()) for file in spec.files)
    assert all(
        line.lstrip("- ") in full_text for criterion in spec.criteria for line in criterion.text.splitlines()
    )


@pytest.mark.skipif(not SAMPLE_SPECS.exists(), reason="the sample specs are not available")
def test_long_spec_is_retained_and_final_sections_yield_criteria():
    spec = load_spec([str(SAMPLE_SPECS / "symphony")])
    text = (SAMPLE_SPECS / "symphony/SPEC.md").read_text()
    final_sections = " ".join(text[text.index("## 17. ") : text.index("## Appendix A")].split())
    assert [file.text for file in spec.files] == [text]
    assert len(spec.criteria) > 100
    assert len(spec.excluded_sections) == 3
    assert all(criterion.text.splitlines()[0] in final_sections for criterion in spec.criteria)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CANONICAL_SPEC.replace("\n", "\r\n"),
        *(
            CANONICAL_SPEC.replace("- ", bullet)
            for bullet in ("* ", "+ ", "• ", "•\t", "\u2013 ", "1) ", "(a) ", "- [x] ", "[ ] ")
        ),
        CANONICAL_SPEC.replace("- ", " " * 9 + "- "),
        CANONICAL_SPEC.replace("- The", "\x1b[32m- The"),
        CANONICAL_SPEC.replace("## ", "##"),
        CANONICAL_SPEC.replace("\n\n", "\n"),
        CANONICAL_SPEC.replace("## Acceptance criteria", "Acceptance Criteria\n---"),
        CANONICAL_SPEC.replace("## Acceptance criteria", "## 3. ✅ ACCEPTANCE CRITERIA:"),
        CANONICAL_SPEC.replace("## Acceptance criteria", "**Acceptance criteria**"),
        CANONICAL_SPEC.replace("## Acceptance criteria", "Done when:\n\nAll of these hold:"),
        CANONICAL_SPEC.replace("#", "").replace("\n\n", "\n"),
        CANONICAL_SPEC.replace("## Notes", "```\n## Acceptance criteria\n- In code\n```\n## Notes"),
        CANONICAL_SPEC.replace("## Notes", "### Out of scope"),
        CANONICAL_SPEC.replace("## Notes", "## Search criteria"),
        CANONICAL_SPEC.replace("## Notes", "## Requirements"),
        CANONICAL_SPEC.replace("Acceptance criteria", "Requirements"),
        CANONICAL_SPEC.replace("has a", "has\n  a"),
        "---\ntitle: Shop\ntags:\n  - hats\n---\n" + CANONICAL_SPEC[7:],
        "- Shop\n- Acceptance criteria:\n  - A hat has a price\n  - The cart adds up\n- Be quick\n",
        "# Shop\n## Criteria\n|#|What|Status|\n|-|-|-|\n|1|A hat has a price|done|\n|2|The cart adds up||",
        '{"title": "Shop", "acceptance_criteria": ["A hat has a price", "The cart adds up"], "tags": ["x"]}',
    ],
)
def test_formatting_variants_yield_the_same_criteria(text):
    assert parse_criteria(text) == EXPECTED_CRITERIA


@pytest.mark.parametrize(
    "source_text",
    [
        "- AC-7: It works",
        "- **AC-7**: It works",
        "- **AC-7:** It works",
        "- [AC-7] It works",
        "- AC-7 It works",
        "1. `AC-7` \u2014 It works",
        "AC-7. It works",
        "### AC-7: It works",
        "| ID | What |\n|-|-|\n| AC-7 | It works |",
    ],
)
def test_declared_id_is_retained(source_text):
    assert parse_criteria(f"# Shop\n\n## Acceptance criteria\n\n{source_text}\n") == [("AC-7", "It works")]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_yields_the_same_criteria(encoding):
    assert parse_criteria("\ufeff" + CANONICAL_SPEC.replace("\n", "\r\n"), encoding=encoding) == EXPECTED_CRITERIA


@pytest.mark.parametrize("heading", ["# Shop", "# US-002: Sell hats"])
def test_derived_id_is_stable_under_surrounding_edits(heading):
    prefix = f"# Hats\n\n#{heading}\n\n### Acceptance criteria\n\n"
    original_criteria = parse_criteria(f"{prefix}- One\n- Two\n")
    edited_criteria = parse_criteria(f"{prefix}- New\n- Two\n- One\n- One\n")
    assert (edited_criteria[1:3], len(dict(edited_criteria))) == (original_criteria[::-1], 4)


def test_list_numbers_become_ids_within_a_requirement():
    text = "# Hats\n\n## Requirement 2\n\n### Acceptance criteria\n\n1. One\n2. Two\n"
    assert parse_criteria(text) == [("2.1", "One"), ("2.2", "Two")]


def test_id_like_prefix_stays_in_the_text():
    texts = [
        "UTF-8 is accepted",
        "**S3** holds the files",
        "1.5 seconds is the most that it takes",
        "`E404` is shown",
    ]
    assert [
        text for _, text in parse_criteria("## Criteria\n" + "".join(f"- {text}\n" for text in texts))
    ] == texts


def test_nested_items_and_steps_stay_with_their_criterion():
    text = "## Criteria\n- It sorts by:\n  - name\n  - price\n"
    text += "- Given a hat\n- When it sells\n- Then it goes\n- When empty, say so\n"
    assert [text for _, text in parse_criteria(text)] == [
        "It sorts by:\n- name\n- price",
        "Given a hat\nWhen it sells\nThen it goes",
        "When empty, say so",
    ]


def test_colliding_ids_lose_no_criterion():
    text = (
        "## Criteria\n- One\n- C1: Two\n- FR-1: Three\n- FR-1: Four\n- FR-1: Three\n## Notes\n- FR-1: see above\n"
    )
    assert parse_criteria(text) == [
        (derive_criterion_id("One"), "One"),
        ("C1", "Two"),
        ("FR-1", "Three"),
        ("FR-1-2", "Four"),
    ]


@pytest.mark.parametrize(
    ("source_text", "expected_text"),
    [
        *(
            (f"### {heading}\n- It works", "It works")
            for heading in ("Field mapping", "Cross references", "Covered parking", "Login is not required")
        ),
        ("### Scenario: A phone is not required\n- It works", "A phone is not required\n- It works"),
        ("| Request | Status |\n|-|-|\n| GET /gone | 404 |", "GET /gone | 404"),
        ("| Source | Destination |\n|-|-|\n| /old | /new |", "/old | /new"),
        ("Pages must load in a second.", "Pages must load in a second."),
    ],
)
def test_product_terms_are_not_mistaken_for_metadata(source_text, expected_text):
    text = f"# Shop\n\n## Acceptance criteria\n\nAll of these must hold.\n\n- A hat has a price\n\n{source_text}\n"
    assert [text for _, text in parse_criteria(text)] == ["A hat has a price", expected_text]


@pytest.mark.parametrize(
    "heading",
    [
        "References",
        "FRs covered",
        "Acceptance criteria mapping",
        "Traceability matrix",
        "Extras (not required yet)",
    ],
)
def test_cross_reference_and_excluded_sections_yield_no_criteria(heading):
    assert parse_criteria(CANONICAL_SPEC.replace("## Notes", f"### {heading}")) == EXPECTED_CRITERIA


def test_message_is_appended_without_replacing_the_title():
    Path("spec.md").write_text("# Hat shop\n\nSell hats.\n")
    spec = load_spec(["spec.md"], ["Build it in Go."])
    assert (spec.title, spec.files[-1].text) == ("Hat shop", "Build it in Go.")


def test_long_title_is_truncated_to_its_first_clause():
    message = "A tip splitter for friends at a restaurant: a calculator screen and a history screen."
    assert load_spec([], [message]).title == "A tip splitter for friends at a restaurant"


def test_unreadable_directory_is_reported(monkeypatch):
    def raise_permission_error(_):
        raise PermissionError(13, "Permission denied")

    Path("docs").mkdir()
    monkeypatch.setattr(Path, "iterdir", raise_permission_error)  # File modes do not restrict root.
    with pytest.raises(InvalidInputError, match="cannot read the directory docs: Permission denied"):
        load_spec(["docs"])


def test_task_list_and_prose_yield_no_criteria():
    assert parse_criteria("# Checklist app\n\nMake it.\n\n## Tasks\n\n- [x] T001: Begin\n- [ ] End\n") == []


def test_referenced_files_are_attached_except_hidden_ignored_and_external(tmp_path):
    run_git(tmp_path, "init", "-q")
    directory = tmp_path / "spec"
    (directory / "data").mkdir(parents=True)
    for name in ("cases.yaml", "other.yaml", ".env", "keys.json", "../above.txt"):
        (directory / name).write_text("text")
    (directory / "data/rows.csv").write_bytes(b"a\r\n")
    (directory / "look.png").write_bytes(b"\x89PNG\0")
    (directory / "link.csv").symlink_to(tmp_path / "above.txt")
    (tmp_path / ".gitignore").write_text("keys.json\n")
    run_git(tmp_path, "add", "spec/cases.yaml")
    references = (
        "`cases.yaml`, [rows](./data/rows.csv), ![](look.png), .env, keys.json, ../above.txt and link.csv."
    )
    (directory / "spec.md").write_text(f"See {references}")
    contents_by_name = {file.name: file.data or file.text for file in load_spec(["spec/spec.md"]).attachments}
    assert contents_by_name == {"cases.yaml": "text", "data/rows.csv": b"a\r\n", "look.png": b"\x89PNG\0"}


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [(b"", "empty"), (b" \r\n", "empty"), (b"\x89PNG\0", "not UTF-8"), (None, "over the limit")],
)
def test_empty_binary_or_oversized_spec_is_rejected(content, expected_error):
    Path("spec.md").write_bytes(content or b"")
    if content is None:
        os.truncate("spec.md", MAX_SPEC_BYTES + 1)
    with pytest.raises(InvalidInputError, match=expected_error):
        load_spec(["spec.md"])


def test_malformed_json_is_rejected():
    with pytest.raises(InvalidInputError, match=r"prd\.json is not valid JSON"):
        parse_criteria('{"acceptanceCriteria": ["It works",]}', "prd.json")


def test_nonexistent_path_is_not_treated_as_a_request():
    Path("spec.md").write_text(CANONICAL_SPEC)
    with pytest.raises(InvalidInputError, match=r"did you mean spec\.md"):
        load_spec(["sepc.md"])
    with pytest.raises(InvalidInputError, match="put -m before it"):
        load_spec(["make it fast " * 100])


def test_spec_command_reads_standard_input(environment):
    Path("spec.md").write_text(CANONICAL_SPEC)
    with Path("spec.md").open() as file:
        output = environment.run_cli("spec", "-", stdin=file).stdout
    assert output.startswith("Shop\n")
    assert "  ".join(EXPECTED_CRITERIA[1]) in output
    assert environment.run_cli_json("spec", "spec.md")["criteria"] == [
        {"id": name, "text": text} for name, text in EXPECTED_CRITERIA
    ]
