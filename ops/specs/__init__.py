"""Loads a spec from files, directories or issues, and extracts its criteria."""
