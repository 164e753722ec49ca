"""The agent that every role uses: a turn loop, its prompts and its tools."""
