"""Access to language models, independent of tasks."""
