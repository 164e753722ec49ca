"""Determines which project files a setup depends on, and computes the key under which it is cached."""
