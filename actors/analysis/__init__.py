"""Pure functions that analyze source files, documents, plans and test results. They perform no I/O."""
