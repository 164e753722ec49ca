"""The five roles that execute tasks, and the packages that they use."""
