"""Files retain their encoding, byte order mark and line endings, or the change is refused."""

import subprocess
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shipfold.actors.agent.tools.builtin import BuiltinTools, EditArguments, ReadArguments, WriteArguments
from shipfold.actors.analysis.text_file import TextFile
from shipfold.actors.gates.encoding_loss import describe_corruption
from shipfold.actors.gates.mutation import validate_mutant
from shipfold.events.errors import InvalidInputError
from shipfold.events.value_objects import Mutant
from tests.support.mock_llm import call_tool
from tests.support.scripted_model import ScriptedModel, build_finish_call, build_write_calls
from tests.support.task_fixture import open_ready_workspace, open_task_context

LATIN_1 = "drink=café\nsize=1\n".encode("latin-1")
SHIFT_JIS = "name=表\nsize=1\n".encode("shift_jis")  # The second byte of 表 is a backslash.
ENCODING_BY_BOM = {b"": "utf-8", BOM_UTF8: "utf-8", BOM_UTF16_LE: "utf-16-le", BOM_UTF16_BE: "utf-16-be"}
DOCUMENT_WORKFLOW = """
[stage.notes]
kind = "write"
keep = "notes.md"
text = "{{ before }}- naïve"
[stage.list]
kind = "write"
keep = "list.txt"
text = "{{ before }}- naïve"
[stage.draft]
kind = "write"
keep = "draft.md"
[stage.one]
kind = "build"
[stage.deliver]
kind = "deliver"
"""


def commit_bytes(environment, files):
    environment.commit_files({"README.md": "# Project\n"})
    for path, data in files.items():
        (environment.repo / path).write_bytes(data)
    environment.commit_files({})


def read_delivered_file(environment, run, path):
    return subprocess.check_output(["git", "show", f"{run.delivery.branch}:{path}"], cwd=environment.repo)


async def test_tools_preserve_a_declared_encoding(environment):
    files = {
        f"{index}.txt": bom + "café\r\nsize=1\r\n".encode(encoding)
        for index, (bom, encoding) in enumerate(ENCODING_BY_BOM.items())
    }
    commit_bytes(environment, files)
    async with open_task_context(environment) as context, open_ready_workspace(context) as workspace:
        tools = BuiltinTools(context, workspace)
        for path, (bom, encoding) in zip(files, ENCODING_BY_BOM.items(), strict=True):
            assert await tools.read_file(ReadArguments(path)) == "1\tcafé\n2\tsize=1"
            await tools.edit_file(EditArguments(path, "\nsize=1", "\nGröße=2\nend"))
            assert workspace.read_file(path) == bom + "café\r\nGröße=2\r\nend\r\n".encode(encoding)
            await tools.write_file(WriteArguments(path, "café\r\nthé\n"))
            assert workspace.read_file(path) == bom + "café\r\nthé\r\n".encode(encoding)


async def test_tools_and_mutants_refuse_to_corrupt_an_unknown_encoding(environment):
    files = {"latin.c": LATIN_1, "japanese.c": SHIFT_JIS, "wide.c": "size=1\n".encode("utf-16-le")}
    commit_bytes(environment, files)
    async with open_task_context(environment) as context, open_ready_workspace(context) as workspace:
        tools = BuiltinTools(context, workspace)
        assert "not valid UTF-8" in await tools.read_file(ReadArguments("latin.c"))
        for path, data in files.items():
            with pytest.raises(InvalidInputError, match=path):
                await tools.write_file(WriteArguments(path, "size=2\n"))
            with pytest.raises(InvalidInputError, match=path):
                await tools.edit_file(EditArguments(path, "1", "é"))
            assert workspace.read_file(path) == data
            assert await validate_mutant(
                context.store, context.run.start_event.base, Mutant(path, "1", "é", "the size")
            )
        with pytest.raises(InvalidInputError, match="multibyte"):
            await tools.edit_file(EditArguments("japanese.c", "\\", "/", all=True))
        with pytest.raises(InvalidInputError, match="FFFD"):
            await tools.write_file(WriteArguments("copy.c", LATIN_1.decode(errors="replace")))
        for path in ("latin.c", "japanese.c"):
            assert not await validate_mutant(
                context.store, context.run.start_event.base, Mutant(path, "=1", "=2", "the size")
            )
            await tools.edit_file(EditArguments(path, "\nsize=1", "\nsize=2"))
            assert workspace.read_file(path) == files[path].replace(b"=1", b"=2")


def test_mixed_line_endings_are_preserved_around_change():
    file = TextFile.decode("mixed.txt", b"a\r\nb\nc\r\nd\re\r\n")
    assert file.replace_content("new\na\nb\nc\nd\ne\n") == b"new\r\na\r\nb\nc\r\nd\re\r\n"
    assert file.replace_matches("a\nb\nc", "a\nB\nc") == b"a\r\nB\nc\r\nd\re\r\n"


def test_a_byte_order_mark_copied_from_command_output_is_not_doubled():
    data = BOM_UTF8 + b"a\n"
    assert TextFile.decode("a.txt", data).replace_content(data.decode()) == data


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(list(ENCODING_BY_BOM)), st.lists(st.sampled_from(b"a\r\n\xc3\xa9\x95\\")).map(bytes))
def test_writing_displayed_text_is_lossless_or_refused(bom, body):
    file = TextFile.decode("file.txt", bom + body)
    assert file.encode_document(file.normalized_text) == bom + body
    if file.has_unknown_encoding:
        with pytest.raises(InvalidInputError):
            file.replace_content(file.display_text)
    else:
        assert file.replace_content(file.normalized_text) == bom + body


async def test_lossy_rewrite_by_command_is_rejected(environment):
    commit_bytes(environment, {"labels.txt": LATIN_1})
    lossy_command = f"cp labels.txt $TMPDIR/saved; printf '{LATIN_1.decode(errors='replace')}' > labels.txt"
    model = ScriptedModel("one")
    model.overrides = {
        "plan#1": [
            build_finish_call(
                items=[model.build_plan_items()[0] | {"paths": ["one.py", "test_one.py", "labels.txt"]}]
            )
        ],
        "build/one#1": [
            [*build_write_calls("one"), call_tool("run", command=lossy_command)],
            build_finish_call(),
            call_tool("run", command="cp $TMPDIR/saved labels.txt"),
            build_finish_call(),
        ],
    }
    run = await environment.execute_run(model)
    requests = environment.model.get_task_requests("build/one#1")
    assert "\N{REPLACEMENT CHARACTER}" not in requests[0].prompt
    assert "labels.txt was not valid UTF-8" in requests[2].last_message
    assert read_delivered_file(environment, run, "labels.txt") == LATIN_1


async def test_stored_documents_preserve_existing_bytes(environment):
    big_endian = BOM_UTF16_BE + "- café\r\n".encode("utf-16-be")
    commit_bytes(environment, {"notes.md": LATIN_1, "list.txt": big_endian, "draft.md": LATIN_1})
    (environment.directory / "documents.toml").write_text(DOCUMENT_WORKFLOW)
    drafts = [build_finish_call(text=LATIN_1.decode(errors="replace")), build_finish_call(text="café")]
    run = await environment.execute_run(
        ScriptedModel("one", overrides={"draft#1": drafts}), "--workflow", "documents.toml"
    )
    assert read_delivered_file(environment, run, "notes.md") == LATIN_1 + b"- na&#239;ve\n"
    assert read_delivered_file(environment, run, "list.txt") == big_endian + "- naïve\r\n".encode("utf-16-be")
    assert read_delivered_file(environment, run, "draft.md") == b"caf&#233;\n"


async def test_decision_log_preserves_existing_encoding(environment):
    original_content = BOM_UTF16_LE + "# Décisions\r\n".encode("utf-16-le")
    commit_bytes(environment, {"decisions.md": original_content})
    decision = dict.fromkeys(("choice", "why", "rejected", "cost_to_change", "cost_to_users"), "Größe")
    model = ScriptedModel(
        "one", overrides={"build/one#1": [build_write_calls("one"), build_finish_call(decisions=[decision])]}
    )
    run = await environment.execute_run(model, "--set", "autonomous=true")
    delivered_content = read_delivered_file(environment, run, "decisions.md")
    assert delivered_content.startswith(original_content + "\r\n## Größe\r\n".encode("utf-16-le"))


@pytest.mark.parametrize(
    ("old_data", "new_data", "expected"),
    [
        (LATIN_1, LATIN_1 + "other=thé\n".encode(), "also has UTF-8"),
        (LATIN_1, LATIN_1.replace(b"drink", "bière".encode()), "also has UTF-8"),
        (SHIFT_JIS, SHIFT_JIS + "other=裏\n".encode(), "also has UTF-8"),
        (LATIN_1, LATIN_1.decode(errors="ignore").encode(), "lost its non-ASCII bytes"),
        (LATIN_1, LATIN_1.replace(b"\xe9", b"?"), "lost its non-ASCII bytes"),
        ("a=1\n".encode("utf-16"), "a=1\n".encode("utf-16") + b"b=2\n", "is UTF-16"),
        ("a=1\n".encode("utf-16"), "a=1\n".encode("utf-16") + b"b=22\n", "is UTF-16"),
        ("other=thé\n".encode(), "other=thé\n".encode() + LATIN_1, "is UTF-8"),
    ],
)
def test_text_in_a_second_encoding_is_corruption(old_data, new_data, expected):
    assert expected in describe_corruption("labels.txt", old_data, new_data)


@pytest.mark.parametrize(
    ("old_data", "new_data"),
    [
        (LATIN_1, LATIN_1 + "other=bière\n".encode("latin-1")),
        (LATIN_1, LATIN_1.decode("latin-1").encode()),
        (LATIN_1, b"size=1\n"),
        (SHIFT_JIS, SHIFT_JIS + "other=日本語\n".encode("shift_jis")),
        ("中文\n一\n".encode("gbk"), "中文\n一\n时\n".encode("gbk")),
        ("é ü ".encode() + b"\xff\n", "é ü ".encode() + b"\xff\n" + "ñ\n".encode()),
        ("a=1\n".encode("utf-16"), "a=1\nb=中\n".encode("utf-16")),
        ("a=1\n".encode("utf-16"), b"a=1\n"),
        (b"size=1\n", LATIN_1),
    ],
)
def test_change_in_same_encoding_is_not_corruption(old_data, new_data):
    assert describe_corruption("labels.txt", old_data, new_data) == ""
