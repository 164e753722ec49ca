"""Offers the tools of MCP servers to agents."""
