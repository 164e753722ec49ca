"""Browser tools for agents: Chromium, the app that it loads, and the screenshots that count as evidence."""
