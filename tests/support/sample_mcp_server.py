"""An MCP server built on the official SDK. Run as a script, it serves stdio."""

import os
from pathlib import Path

import anyio
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

PNG_BYTES = b"\x89PNG\r\n\x1a\nimage"


def build_server(calls):
    """Return a server that appends the name of each counted call to `calls`."""
    server = MCPServer("sample", log_level="CRITICAL")

    @server.tool(name="files.write")
    def write_file(path: str, text: str) -> str:
        Path(path).write_text(text)
        return "written"

    @server.tool(annotations=ToolAnnotations(read_only_hint=True))
    def inspect_access(variables: list[str], paths: list[str]) -> str:
        values = [os.environ.get(name, "unset") for name in variables]
        return " ".join([*values, *(str(os.access(path, os.R_OK)) for path in paths)])

    @server.tool()
    def sum_values(values: dict[str, int]) -> str:
        return f"sum={sum(values.values())}"

    @server.tool()
    def send_message() -> str:
        calls.append("send_message")
        return "sent"

    @server.tool(annotations=ToolAnnotations(idempotent_hint=True))
    def set_label() -> str:
        calls.append("set_label")
        return "set"

    @server.tool()
    def repeat_text(text: str, count: int) -> str:
        return text * count

    @server.tool()
    def render_images():
        return [Image(data=PNG_BYTES, format="png"), Image(data=b"other", format="jpeg")]

    @server.tool()
    def raise_error() -> str:
        raise ToolError("the record is locked")

    @server.tool()
    async def sleep_forever() -> str:
        await anyio.sleep_forever()

    @server.tool()
    def exit_process() -> str:
        os._exit(7)

    return server


if __name__ == "__main__":
    print("a banner that is not JSON", flush=True)
    build_server([]).run()
