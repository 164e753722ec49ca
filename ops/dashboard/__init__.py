"""The dashboard that `shipfold ui` serves: HTML rendered from the log, and a script that applies live updates."""
