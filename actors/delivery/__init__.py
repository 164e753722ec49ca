"""Merges, final branches, pushes, pull requests and deploys."""
