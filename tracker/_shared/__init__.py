"""Private helpers that the core shares with the built-in loops, plugins and integrations."""
