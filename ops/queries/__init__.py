"""Read-only queries over the log. No module in this package appends events or prints."""
