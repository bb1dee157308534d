"""A live run. ``open.py`` builds its parts, and docs/architecture.md says what each one owns."""
