"""Starts the MCP servers of a task, and wraps their tools for the turn loop."""

import base64
import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import msgspec
from mcp import types

from shipfold.actors.agent.mcp.catalog import CatalogEntry, build_catalog, check_tool_counts
from shipfold.actors.agent.mcp.connection import McpConnection, McpServerError, open_connections
from shipfold.actors.agent.mcp.process import ServerEnvironment
from shipfold.actors.agent.mcp.schema import convert_input_schema
from shipfold.actors.agent.tool_schema import build_function_schema
from shipfold.actors.agent.tools.base import Tool, ToolOutput
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.sandbox.command import truncate_middle
from shipfold.actors.secrets.free_text import redact_json
from shipfold.actors.workspace.workspace import Workspace
from shipfold.events.errors import HaltError, InvalidInputError
from shipfold.events.journal import EffectCompleted
from shipfold.events.limits import MAX_MCP_IMAGE_BYTES, MAX_MCP_IMAGES, MAX_READ_CHARACTERS

_CATALOG_EFFECT = "mcp tools"  # Stored in journals. Its detail is the name of the catalog's blob.
_MAX_DESCRIPTION_CHARACTERS = 4000
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


@asynccontextmanager
async def open_mcp_tools(context: TaskContext, workspace: Workspace) -> AsyncIterator[list[Tool]]:
    """Start the servers of the task's role, and yield their tools. Raises HaltError if one does not start.

    Until the run has called a model, the servers of the other roles are checked too.
    """
    role = context.stage.assigned_role
    is_before_spend = not context.run.spend.call_count and not context.transcript.turn_count
    servers = {
        name: server
        for name, server in context.host_settings.mcp.items()
        if role in server.roles or (server.roles and is_before_spend)
    }
    async with AsyncExitStack() as stack:
        if any(server.command for server in servers.values()):
            stack.enter_context(workspace.track_command())
        try:
            connections = await stack.enter_async_context(
                open_connections(servers, _build_environment(context, workspace), context.redactor)
            )
            check_tool_counts(connections.values())
        except McpServerError as error:
            advice = "Correct its settings, or disable it with --set 'mcp.NAME.roles=[]'"
            raise HaltError(f"{error}\n{advice}") from error
        for name, server in servers.items():
            if role not in server.roles:
                await connections.pop(name).close_session()
        catalog = await _load_catalog(context, list(connections.values()))
        yield [_build_tool(context, entry, connections.get(entry.server_name)) for entry in catalog]


def _build_environment(context: TaskContext, workspace: Workspace) -> ServerEnvironment:
    return ServerEnvironment(
        sandbox_settings=context.host_settings.sandbox,
        shipfold_home=context.host.home,
        work_tree=workspace.root,
        user_checkout=workspace.paths.user_checkout,
        state_directory=context.run_directory.resolve() / "mcp",
        cache_directory=workspace.shared_cache_directory,
        lock_descriptor=workspace.pool_entry.lock_descriptor,
        git_paths=(context.store.git_directory / "objects",),
    )


async def _load_catalog(context: TaskContext, connections: list[McpConnection]) -> list[CatalogEntry]:
    """Return the tools that the task started with, whatever the servers list after a restart."""
    if blob_name := context.transcript.completed_effects.get(_CATALOG_EFFECT):
        return msgspec.json.decode(await context.bus.blobs.read_blob(blob_name), type=list[CatalogEntry])
    if context.transcript.turn_count:
        return []
    catalog = [
        msgspec.structs.replace(
            entry,
            description=context.redactor.redact_text(entry.description),
            input_schema=redact_json(context.redactor, entry.input_schema),
        )
        for entry in build_catalog(connections, context.stage.assigned_role)
    ]
    if catalog:
        blob_name = await context.bus.blobs.store_blob(msgspec.json.encode(catalog))
        await context.append_journal_event(EffectCompleted(_CATALOG_EFFECT, blob_name))
    return catalog


def _build_tool(context: TaskContext, entry: CatalogEntry, connection: McpConnection | None) -> Tool:
    parameters = convert_input_schema(entry.input_schema)

    async def call_tool(arguments: dict[str, Any]) -> ToolOutput:
        if connection is None or all(tool.name != entry.original_name for tool in connection.tools):
            raise InvalidInputError(f"{entry.name} is no longer available.")
        try:
            result = await connection.call_tool(entry.original_name, parameters.restore_value(arguments))
        except McpServerError as error:
            raise InvalidInputError(truncate_middle(str(error))) from error
        output = await _convert_result(context, result)
        if result.is_error:
            raise InvalidInputError(output.text)
        return output

    description = truncate_middle(entry.description, _MAX_DESCRIPTION_CHARACTERS)
    return Tool(
        entry.name,
        dict[str, Any],
        call_tool,
        "reads" if entry.is_read_only else "acts",
        schema=build_function_schema(entry.name, description, parameters.schema),
        is_repeatable=entry.is_read_only or entry.is_idempotent,
    )


async def _convert_result(context: TaskContext, result: types.CallToolResult) -> ToolOutput:
    """Return the text of `result`, redacted and then truncated, and its PNG images as blobs."""
    texts = []
    images: list[str] = []
    for block in result.content:
        match block:
            case types.TextContent(text=text):
                texts.append(text)
            case types.EmbeddedResource(resource=types.TextResourceContents(uri=uri, text=text)):
                texts.append(f"[resource {uri}]\n{text}")
            case types.ResourceLink():
                texts.append(f"[resource {block.uri}: {block.description or block.name}]")
            case types.ImageContent() if len(images) < MAX_MCP_IMAGES and (image := _decode_png(block.data)):
                images.append(await context.bus.blobs.store_blob(image))
            case _:
                texts.append(f"[omitted {block.type} content, whose format or size is not supported]")
    has_text = any(isinstance(block, types.TextContent) for block in result.content)
    if result.structured_content is not None and not has_text:
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    redacted_text = context.redactor.redact_text("\n".join(texts))
    return ToolOutput(truncate_middle(redacted_text, MAX_READ_CHARACTERS), tuple(images))


def _decode_png(encoded_image: str) -> bytes | None:
    """Return the bytes of the base64 text `encoded_image`, or None unless it is a PNG within the size limit."""
    with suppress(ValueError):
        image = base64.b64decode(encoded_image)
        if image.startswith(_PNG_SIGNATURE) and len(image) <= MAX_MCP_IMAGE_BYTES:
            return image
    return None
