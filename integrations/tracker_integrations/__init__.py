"""Adapters for other training frameworks, each behind an extra of the same name."""
