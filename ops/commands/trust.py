"""Defines the `shipfold trust` command and its options."""

from pathlib import Path

import click

from shipfold.ops.command_options import json_option, repo_option, wrap_async_command
lazy from shipfold.ops.settings import config, mcp_file, project_directory, trust
lazy from shipfold.ops.terminal import print_json, print_progress, print_result


@click.command("trust")
@repo_option
@click.option("--revoke", is_flag=True, help="Revoke the trust instead.")
@json_option
@wrap_async_command
async def command(repo: Path, revoke: bool, as_json: bool) -> None:
    """Trust a repository's shipfold.toml and .mcp.json. This accepts their current host settings."""
    repository_root = await project_directory.find_project_root(repo)
    root = project_directory.find_settings_directory(repository_root, repo)
    project_layer = {} if revoke else project_directory.load_project_layer(root)
    privileged_settings = trust.get_privileged_settings(project_layer)
    if privileged_settings:
        trust.grant_trust(str(root), project_layer)
    else:
        trust.revoke_trust(str(root))
    mcp_layer, notices = mcp_file.McpFileSettings({}) if revoke else mcp_file.read_mcp_file(repository_root)
    trust.set_file_trust(str(repository_root), mcp_file.MCP_FILE_NAME, mcp_layer)
    privileged_settings = config.merge_layers(mcp_layer, privileged_settings)
    for notice in notices:
        print_progress(notice)
    if as_json:
        print_json({"repo": str(root), "trusted": privileged_settings})
    elif privileged_settings:
        print_result(f"Trusted for {root}, until any of these settings changes:")
        for line in trust.format_settings(privileged_settings):
            print_result(f"  {line}")
    elif revoke:
        print_result(f"{root} is no longer trusted.")
    else:
        print_result(f"{root} has no settings that require trust.")
