"""The built-in plugins. Enable them by entry-point name; these modules are not public API."""
