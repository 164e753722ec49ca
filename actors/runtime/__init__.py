"""The actor loop, and the context of a claimed task."""
