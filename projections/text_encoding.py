"""Detects the text encoding of a user's file."""

from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE


def detect_encoding(data: bytes) -> str:
    """Return the codec for the byte order mark of `data`, or UTF-8 if it has none.

    Notepad and PowerShell write such marks. The content is never inspected.
    """
    if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig" if data.startswith(BOM_UTF8) else "utf-8"
