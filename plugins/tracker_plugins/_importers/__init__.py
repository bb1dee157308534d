"""The importers of files that other libraries leave. None needs that library to be installed."""
