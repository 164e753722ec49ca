"""Recognises the output of a command that failed because this machine cannot supply a dependency."""

import re
import shutil

# A resolver conflict or a missing module is not listed, because a wrongly detected command causes those too.
_DOWNLOAD_FAILURE = re.compile(
    r"Could not resolve host|Temporary failure in name resolution|Name or service not known|dns error"
    r"|\b(ENOTFOUND|EAI_AGAIN|EBADENGINE|UnknownHostException)\b|no such host|Network is unreachable"
    r"|No matching distribution found|npm error (404|notarget)|ERR_PNPM_FETCH_\d+|Could not transfer artifact"
    r"|failed to download|requires a different Python|No interpreter found|toolchain not available"
)
_MISSING_TOOLCHAIN = re.compile(
    r"\b(uv|poetry|node|npm|pnpm|yarn|bun|go|cargo|java|mvn|gradle|ruby|bundle|make): (command )?not found"
)


def find_unavailable_dependency(output):
    """Return the first line of `output` that reports a failed download or an uninstalled toolchain, or ""."""
    for line in output.splitlines():
        toolchain_match = _MISSING_TOOLCHAIN.search(line)
        if _DOWNLOAD_FAILURE.search(line) or (toolchain_match and not shutil.which(toolchain_match[1])):
            return line.strip()
    return ""
