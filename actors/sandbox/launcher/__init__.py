"""The two programs that start the process supervisor under the Landlock backend: `namespaces` and `supervisor`.

They run in a separate interpreter, without site-packages, so they import only the standard library and,
by relative imports, one another.
"""
