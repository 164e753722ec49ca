"""The output of a running command, redacted across the boundaries between reads."""

import os
from dataclasses import dataclass
from typing import override

from shipfold.actors.sandbox.command import RunningCommand
from shipfold.actors.sandbox.terminal_escapes import strip_escape_sequences
from shipfold.actors.secrets.redactor import Redactor

_MAX_BYTES_PER_CHARACTER = 64  # Includes the escape sequences that set and reset two 24-bit colours.
_MIN_OVERLAP_BYTES = 2048  # Covers an escape sequence that spans two reads.


@dataclass(frozen=True)
class RedactedCommand(RunningCommand):
    redactor: Redactor

    @override
    def read_output(self, offset: int = 0) -> str:
        """Return the output from byte `offset`, without any part of a secret that spans either end."""
        max_length = max((len(pattern.text) for pattern in self.redactor.patterns), default=0)
        overlap = min(offset, _MIN_OVERLAP_BYTES + max_length * _MAX_BYTES_PER_CHARACTER)
        preceding_text = os.pread(self.log_file.fileno(), overlap, offset - overlap).decode(errors="replace")
        start_index = len(strip_escape_sequences(preceding_text).removesuffix("\N{REPLACEMENT CHARACTER}"))
        is_incomplete = not (self.process.exit_report or "").isdigit()
        text = super().read_output(offset - overlap)
        return self.redactor.redact_text(text, start=start_index, is_incomplete=is_incomplete)
