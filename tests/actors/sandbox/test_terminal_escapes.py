"""Escape sequences in command output, and secrets that they split."""

import tempfile
from types import SimpleNamespace

import pytest

from shipfold.actors.sandbox.terminal_escapes import strip_escape_sequences
from shipfold.actors.secrets.detection import Secret
from shipfold.actors.secrets.output import RedactedCommand
from shipfold.actors.secrets.redactor import Redactor, build_patterns

TOKEN = "h4Tn8Qw2Zx6Lb9Vc3Mk7"
COLOURED_TOKEN = "".join(f"\x1b[01;31m\x1b[K{character}\x1b[m\x1b[K" for character in TOKEN)
REDACTOR = Redactor(build_patterns(Secret("KEY", TOKEN)))


@pytest.mark.parametrize(
    "text",
    [
        "\x1b[1;31ma\x1b[0m [b]",
        "\x1b[38:2::1:2:3ma\x1b(B\x1b[m [b]",
        "\x1b[?25l\x1b[2K\x1b7a [b]\x1b8",
        "\x1b]8;;file:///a\x1b\\a\x1b]8;;\x07 [b]",
        "a [b]\x1b[38;5",
    ],
)
def test_only_the_formatted_text_remains(text):
    assert strip_escape_sequences(text) == "a [b]"


def test_secret_that_colours_split_is_found_in_a_file():
    text = f"\x1b[32ma\x1b[0m {COLOURED_TOKEN} b"
    assert REDACTOR.redact_text(text) == "\x1b[32ma\x1b[0m \x1b[01;31m\x1b[K[redacted:KEY]\x1b[m\x1b[K b"
    assert REDACTOR.find_secret_name(text.encode()) == "KEY"


def test_no_read_offset_reveals_a_sequence_or_a_secret():
    output = f"{COLOURED_TOKEN} \x1b[32mend\x1b[0m".encode()
    with tempfile.TemporaryFile(buffering=0) as log_file:
        log_file.write(output)
        command = RedactedCommand(SimpleNamespace(exit_report="0"), log_file, REDACTOR)
        texts = {command.read_output(offset) for offset in range(len(output))}
    assert texts == {"[redacted:KEY] end", " end", "end", "nd", "d", ""}
