"""``tracker run``: running a script, and leading its imports to the adapters."""
