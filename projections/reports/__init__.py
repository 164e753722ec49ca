"""Read models for the CLI, the dashboard and the evidence report."""
