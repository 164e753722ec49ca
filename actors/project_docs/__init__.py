"""Reads and validates the documents that a project keeps for agents: instructions, knowledge and QA scenarios."""
