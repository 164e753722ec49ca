"""Git: the command, objects, the commit store of a run and the user's repository. Independent of tasks."""
